#pragma once

#include "protocol/transport/iwarp/stream.hpp"
#include "simulator/endpoint.hpp"

namespace verbena::sim {

/// An iWARP connection between two endpoints, over a TCP that delivers pieces of any size.
class Pipe {
 public:
  struct End {
    End(Endpoint& of, wire::mpa::Negotiated negotiated, bool is_initiator);

    iwarp::Stream stream;
    Data all_written;
    Data written;   ///< And not yet taken by the peer.
    Data received;  ///< Less than a frame.
  };

  Pipe(Endpoint& initiator, Endpoint& responder, const wire::mpa::Negotiated& negotiated);

  /// Carries up to `most` bytes each way, and returns whether there were any.
  bool carry(std::size_t most);

  End near;
  End far;
  std::function<void(Data&)> tamper;  ///< Gets the next frames that are made.

 private:
  std::size_t carry(End& from, End& to, std::size_t most);

  Buffer<std::uint8_t> room_{2 * wire::mpa::Framing::kMaxFrame};
};

}  // namespace verbena::sim

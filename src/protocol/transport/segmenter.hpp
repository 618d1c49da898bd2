#pragma once

#include "protocol/transport/roles.hpp"

/// What every service does with a send request: check it, and cut it into packets.
namespace verbena {

using Attempt = tl::expected<void, Failure>;

/// Checks a request that is about to start, and runs it if it is one that sends nothing.
Attempt start_request(QpContext& qp, const SendWqe& wqe);

/// A stretch of a message.
struct Segment {
  std::uint32_t offset;
  std::uint32_t size;
};

/// Makes the packet that carries a segment of the request at `index` or, for a read, asks for it.
Attempt make_request(QpContext& qp, std::uint64_t index, Segment segment, Psn psn,
                     wire::OutPacket& out);

/// Finds the bytes of a segment of the request at `index`.
Attempt gather_segment(QpContext& qp, std::uint64_t index, Segment segment, Gather& out);

}  // namespace verbena

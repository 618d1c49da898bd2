#pragma once

#include "protocol/transport/roles.hpp"

/// What every service does with a send request: check it, and cut it into packets.
namespace verbena {

using WqeResult = tl::expected<void, CompletionError>;

/// Checks a request that is about to start, and runs it if it is one that sends nothing.
WqeResult start_request(QpContext& qp, std::uint64_t index);

/// A stretch of a message.
struct Segment {
  std::uint32_t offset;
  std::uint32_t size;
};

/// Makes the packet that carries a segment of a request or, for a read, asks for it.
WqeResult make_request(QpContext& qp, const SendWqe& wqe, Segment segment, Psn psn,
                       wire::OutPacket& out);

/// Finds the bytes of a segment of a request.
WqeResult gather_segment(QpContext& qp, const SendWqe& wqe, Segment segment, GatherList& out);

}  // namespace verbena

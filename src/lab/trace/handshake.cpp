#include "lab/trace/handshake.hpp"

namespace verbena::trace {
namespace {

bool expects_answer(wire::Mad::Kind kind) {
  using enum wire::Mad::Kind;
  return kind == req || kind == rep || kind == dreq || kind == sidr_req;
}

bool answers(wire::Mad::Kind kind, wire::Mad::Kind question) {
  using enum wire::Mad::Kind;
  if (question == sidr_req) return kind == sidr_rep;
  if (question == dreq) return kind == drep || kind == dreq;
  return kind == rej || kind == (question == req ? rep : rtu);
}

}  // namespace

Turn Handshake::enter(const Packet& packet, Side from) {
  const wire::Mad::Kind kind = packet.mad->kind();
  unsigned& attempts = attempts_[{from, kind}];
  if (attempts > 0 && packet.is_duplicated()) return Turn::duplicate;
  ++attempts;

  if (wait_ && from != waiting_side_ && !packet.is_lost() &&
      answers(kind, wait_->request->mad->kind())) {
    wait_.reset();
  }
  if (wait_) {
    wait_->quiet_since = packet.time;
    if (from == waiting_side_ && kind == wait_->request->mad->kind()) ++wait_->attempts;
  }
  if (attempts > 1) return Turn::retransmitted;
  if (expects_answer(kind)) {
    wait_ = Wait{.request = &packet, .quiet_since = packet.time};
    waiting_side_ = from;
  }
  return Turn::in_order;
}

void Handshake::enter_traffic(const Packet& packet, Side from) {
  if (wait_ && from != waiting_side_ && !packet.is_lost() &&
      wait_->request->mad->kind() == wire::Mad::Kind::rep) {
    wait_.reset();
  }
}

}  // namespace verbena::trace

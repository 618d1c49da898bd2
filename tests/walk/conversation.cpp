#include "walk/conversation.hpp"

#include "protocol/verbs/names.hpp"

namespace verbena::sim {
namespace {

Connection pick_connection(Random& random, bool is_iwarp) {
  const ibv_qp_type type =
      is_iwarp ? IBV_QPT_RC
               : one_of(random, {IBV_QPT_RC, IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND});
  return {.type = type,
          .mtu = one_of(random, {IBV_MTU_256, IBV_MTU_256, IBV_MTU_512, IBV_MTU_1024}),
          .first_psn =
              one_of(random, {between(random, 0, kMax24Bits), kMax24Bits - between(random, 0, 30)}),
          .min_rnr_timer = static_cast<std::uint8_t>(between(random, 1, 14)),
          .read_depth = one_of<std::uint8_t>(random, {1, 2, 16}),
          .queue_depth = one_of(random, {1U, 5U, 32U}),
          .buffer_size = 0,
          .has_srq = (type == IBV_QPT_RC || type == IBV_QPT_UD) && random() % 3 == 0};
}

Connection other_end_of(Connection connection) {
  if (connection.type == IBV_QPT_XRC_SEND) connection.type = IBV_QPT_XRC_RECV;
  return connection;
}

Promises promises_of(ibv_qp_type type, const LinkConditions& link, bool is_iwarp) {
  const bool is_reliable = type != IBV_QPT_UC && type != IBV_QPT_UD;
  return {.is_acknowledged = is_reliable && !is_iwarp,
          .is_ordered = is_reliable || link.loss + link.duplication + link.reordering == 0,
          .waits_for_receives = is_reliable && !is_iwarp};
}

}  // namespace

Conversation::Conversation(Network& network, Host& here, Host& there, bool is_iwarp)
    : network_{network},
      random_{network.random},
      settings_{pick_connection(random_, is_iwarp)},
      promises_{promises_of(settings_.type, network.conditions, is_iwarp)},
      first_{network, here, settings_, promises_},
      second_{network, there, other_end_of(settings_), promises_},
      service_{is_iwarp ? "iWARP" : name(settings_.type)},
      first_psn_{settings_.first_psn} {
  first_.meet(second_);
  second_.meet(first_);
  if (is_iwarp) {
    const bool has_markers = network.chance(0.3);
    pipe_.emplace(*first_.end, *second_.end,
                  wire::mpa::Negotiated{.has_crc = network.chance(0.3),
                                        .sends_markers = has_markers,
                                        .receives_markers = has_markers,
                                        .rtr = wire::mpa::kRtrWrite,
                                        .inbound_reads = settings_.read_depth,
                                        .outbound_reads = settings_.read_depth});
    return;
  }
  first_.end->connect(*second_.end);
  second_.end->connect(*first_.end);
  if (settings_.type == IBV_QPT_UD && network.chance(0.3)) second_.join_group();
}

void Conversation::step(double hardship) {
  for (Party* party : {&first_, &second_}) {
    party->poll();
    party->post_receives();
    for (unsigned burst = between(random_, 0, 4); burst > 0; --burst)
      party->post_request(network_.chance(hardship / 2));
    if (party->end && network_.chance(0.2)) tinker(*party);
    if (party->end && network_.chance(hardship)) suffer(*party);
  }
  if (pipe_) carry_stream();
}

bool Conversation::wind_down() {
  for (Party* party : {&first_, &second_}) {
    party->resume();
    party->poll();
    party->post_receives();
  }
  if (pipe_) carry_stream();
  const bool has_bytes_under_way = pipe_ && pipe_->carry(1);
  return has_bytes_under_way || first_.is_busy() || second_.is_busy();
}

/// A connection of which one end has stopped is closed, once all that was written has come.
void Conversation::carry_stream() {
  for (unsigned pieces = between(random_, 1, 8); pieces > 0; --pieces) {
    if (pipe_->carry(between(random_, 1, 2000))) continue;
    if (first_.end->qp.can_receive() && second_.end->qp.can_receive()) break;
    for (Pipe::End* end : {&pipe_->near, &pipe_->far}) end->stream.on_closed(false, "it stopped");
  }
  for (Party* party : {&first_, &second_}) party->end->qp.follow_state();
}

/// Changes that excuse no error.
void Conversation::tinker(Party& party) {
  Endpoint& end = *party.end;
  const std::uint32_t change = between(random_, 0, 3);
  if (change == 0) {
    const std::uint32_t entries = 2 * settings_.queue_depth + between(random_, 0, 64);
    auto ring = CompletionQueue::make_ring(entries, nullptr);
    require(end.cq.resize(entries, ring));
  } else if (change == 1) {
    const std::uint32_t depth = settings_.queue_depth + between(random_, 0, 3);
    ReceiveQueue::Ring ring{depth, 4, nullptr};
    require(end.srq.resize(depth, ring));
  } else if (pipe_ || end.qp.state() != IBV_QPS_RTS) {
    party.resume();
  } else if (change == 2) {
    require(end.move_to(IBV_QPS_SQD));
  } else {
    require(end.modify({.rate_limit = one_of(random_, {0U, 100'000U})}, IBV_QP_RATE_LIMIT));
  }
}

void Conversation::suffer(Party& party) {
  const std::uint32_t upheaval = between(random_, 0, pipe_ ? 2 : 5);
  if (upheaval < 2) return party.deregister_something();
  promises_.is_calm = false;
  if (upheaval == 2) return require(party.end->move_to(IBV_QPS_ERR));
  if (upheaval == 3) return party.destroy();
  if (first_.end && second_.end) upheaval == 4 ? reconnect() : migrate(party);
}

/// With PSNs well past the old ones, whose packets may still come.
void Conversation::reconnect() {
  first_psn_ += 0x1'0000;
  for (Party* party : {&first_, &second_}) party->forget_work();
  for (auto [party, peer] : {std::pair{&first_, &second_}, {&second_, &first_}}) {
    require(party->end->move_to(IBV_QPS_RESET));
    party->end->connect(
        *peer->end, [this](ibv_qp_attr& wanted) { wanted.sq_psn = wanted.rq_psn = first_psn_; });
  }
}

void Conversation::migrate(Party& party) {
  if (settings_.type == IBV_QPT_UD || first_.end->qp.state() != IBV_QPS_RTS ||
      second_.end->qp.state() != IBV_QPS_RTS) {
    return;
  }
  for (auto [each, peer] : {std::pair{&first_, &second_}, {&second_, &first_}}) {
    require(each->end->modify({.path_mig_state = IBV_MIG_ARMED,
                               .alt_ah_attr = Endpoint::path_to(*peer->end, 1),
                               .alt_port_num = Port::kNumber,
                               .alt_timeout = settings_.timeout},
                              IBV_QP_ALT_PATH | IBV_QP_PATH_MIG_STATE));
  }
  require(party.end->modify({.path_mig_state = IBV_MIG_MIGRATED}, IBV_QP_PATH_MIG_STATE));
}

void Conversation::check_ending() {
  for (Party* party : {&first_, &second_}) party->poll();
  for (const Party* party : {&first_, &second_}) party->check_delivery();
  for (Party* party : {&first_, &second_}) party->check_ending();
}

std::vector<std::string> Conversation::feats() const {
  std::vector<std::string> all;
  for (const ibv_wr_opcode opcode : first_.succeeded)
    all.push_back(text("{} {}", service_, name(opcode)));
  return all;
}

}  // namespace verbena::sim

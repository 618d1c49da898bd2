#include "simulator/endpoint.hpp"

namespace verbena::sim {
namespace {

std::uintptr_t address_of(const Data& buffer) {
  return reinterpret_cast<std::uintptr_t>(buffer.data());
}

}  // namespace

Data random_bytes(std::uint32_t size, std::uint64_t seed) {
  Data bytes(size + sizeof seed);
  for (std::uint32_t i = 0; i < size; i += sizeof seed) {
    seed = seed * 6'364'136'223'846'793'005 + 1'442'695'040'888'963'407;
    const std::uint64_t mixed = seed ^ seed >> 32;
    std::memcpy(&bytes[i], &mixed, sizeof mixed);
  }
  bytes.resize(size);
  return bytes;
}

void require(const Result<>& result) {
  if (!result) throw std::logic_error{result.error().reason};
}

Endpoint::Endpoint(Host& on, const Connection& connection)
    : host{on},
      settings{connection},
      buffer{random_bytes(settings.buffer_size, host.slot)},
      key{host.dma.keys.add_region(
          {kDomain, address_of(buffer), address_of(buffer), buffer.size(), kAllAccess})},
      cq{2 * settings.queue_depth, {}, *this},
      srq{{.domain = kDomain, .depth = settings.queue_depth, .max_sge = 4, .is_shared = true}},
      qp{{.type = settings.type,
          .port = host.port,
          .dma = host.dma,
          .notifier = host.notifier,
          .events = *this,
          .domain = kDomain,
          .capacity = {settings.queue_depth, settings.queue_depth, 4, 4, 128},
          .send_cq = &cq,
          .receive_cq = &cq,
          .srq = settings.has_srq ? &srq : nullptr,
          .xrc_srqs = settings.type == IBV_QPT_XRC_RECV ? &srqs : nullptr}} {
  cq.add_producer(host.notifier);
  host.add(qp);
}

Endpoint::~Endpoint() {
  for (auto& [group, members] : host.scheduler.groups) std::erase(members, &qp);
  host.scheduler.remove(qp);
  cq.remove_producers();
  host.dma.keys.remove(key);
}

ibv_ah_attr Endpoint::path_to(const Endpoint& peer, std::uint8_t gid_index) {
  ibv_ah_attr path{.grh = {.sgid_index = gid_index}, .is_global = 1, .port_num = Port::kNumber};
  std::ranges::copy(peer.host.port.gids[gid_index].gid.bytes, path.grh.dgid.raw);
  return path;
}

void Endpoint::aim_at(const Endpoint& peer) {
  peer_buffer_ = address_of(peer.buffer);
  peer_key_ = peer.key;
  peer_qpn_ = peer.qp.number;
  if (qp.type != IBV_QPT_UD) return;
  way_to_peer_ = std::make_unique<AddressHandle>();
  way_to_peer_->av = host.port.av_for(path_to(peer)).value();
}

void Endpoint::connect(const Endpoint& peer, const std::function<void(ibv_qp_attr&)>& alter) {
  aim_at(peer);
  ibv_qp_attr wanted{.path_mtu = settings.mtu,
                     .qkey = kQkey,
                     .rq_psn = settings.first_psn,
                     .sq_psn = settings.first_psn,
                     .dest_qp_num = peer.qp.number,
                     .qp_access_flags = kAllAccess,
                     .ah_attr = path_to(peer),
                     .max_rd_atomic = settings.read_depth,
                     .max_dest_rd_atomic = settings.read_depth,
                     .min_rnr_timer = settings.min_rnr_timer,
                     .port_num = Port::kNumber,
                     .timeout = settings.timeout,
                     .retry_cnt = settings.retry_cnt,
                     .rnr_retry = settings.rnr_retry};
  if (alter) alter(wanted);
  const auto go_to = [&](ibv_qp_state state, int if_datagram, int if_connected, int if_reliable) {
    wanted.qp_state = state;
    const int mask = IBV_QP_STATE | (qp.type == IBV_QPT_UD ? if_datagram : if_connected) |
                     (qp.is_reliable() ? if_reliable : 0);
    require(modify(wanted, static_cast<unsigned>(mask)));
  };
  constexpr int kPort = IBV_QP_PKEY_INDEX | IBV_QP_PORT;
  go_to(IBV_QPS_INIT, kPort | IBV_QP_QKEY, kPort | IBV_QP_ACCESS_FLAGS, 0);
  go_to(IBV_QPS_RTR, 0, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN,
        IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER);
  go_to(IBV_QPS_RTS, IBV_QP_SQ_PSN, IBV_QP_SQ_PSN,
        IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
}

Result<> Endpoint::modify(const ibv_qp_attr& change, unsigned mask) {
  VERBENA_TRY(next, qp.attributes.changed(change, mask, qp.type, qp.port));
  host.port.is_iwarp() ? (qp.apply(next), qp.follow_state()) : host.scheduler.modify(qp, next);
  return {};
}

ibv_sge Endpoint::sge(Range range) const {
  return {address_of(buffer) + range.offset, range.size, key};
}

ibv_send_wr Endpoint::request(ibv_wr_opcode opcode, std::uint32_t remote_offset) const {
  ibv_send_wr made{.opcode = opcode, .send_flags = IBV_SEND_SIGNALED};
  made.qp_type.xrc.remote_srqn = kSrqNumber;
  const std::uint64_t address = peer_buffer_ + remote_offset;
  if (qp.type == IBV_QPT_UD) {
    made.wr.ud = {way_to_peer_.get(), peer_qpn_, kQkey};
  } else if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
    made.wr.atomic = {.remote_addr = address, .compare_add = 1, .rkey = peer_key_};
  } else {
    made.wr.rdma = {address, peer_key_};
  }
  return made;
}

Result<> Endpoint::post(ibv_send_wr request, std::vector<ibv_sge> buffers) {
  request.sg_list = buffers.data();
  request.num_sge = static_cast<int>(buffers.size());
  if (const PostError error = qp.post_send(request); error != PostError::none)
    return qp.explain(error, request);
  qp.sends.ring_doorbell();
  qp.sends.fetch();
  host.ring_doorbell(qp);
  return {};
}

Result<> Endpoint::post_receive(std::vector<ibv_sge> buffers, std::uint64_t wr_id) {
  const ibv_recv_wr request{
      .wr_id = wr_id, .sg_list = buffers.data(), .num_sge = static_cast<int>(buffers.size())};
  ReceiveQueue& queue = *qp.receive_target(kSrqNumber).queue;
  if (!queue.post(request)) return queue.explain_error(request);
  host.scheduler.schedule(qp);
  return {};
}

std::vector<ibv_wc> Endpoint::poll() {
  std::vector<ibv_wc> polled;
  cq.poll(UINT32_MAX, [&](const Completion& completion) { polled.push_back(completion.wc); });
  return polled;
}

std::vector<ibv_wc_status> Endpoint::statuses() {
  std::vector<ibv_wc_status> all;
  for (const ibv_wc& completion : poll()) all.push_back(completion.status);
  return all;
}

void Pair::drop_once(const Endpoint& from, unsigned nth) {
  drops = [slot = from.host.slot, nth, seen = 0U](const Sighting& packet) mutable {
    return packet.sender == slot && seen++ == nth;
  };
}

std::vector<Sighting> Pair::sent_by(const Endpoint& from) const {
  std::vector<Sighting> sent;
  std::ranges::copy_if(sightings, std::back_inserter(sent),
                       [&](const Sighting& packet) { return packet.sender == from.host.slot; });
  return sent;
}

}  // namespace verbena::sim

#include "fabric/daemon/ucma/abi.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;

constexpr std::uint8_t kSelectorExactly = 2;  // The selector of a path record's field.

ib_uverbs_ah_attr address_vector(const Port& port, const AddressVector& path) {
  ib_uverbs_ah_attr vector{.grh = {.flow_label = path.flow_label,
                                   .sgid_index = port.index_of(path.source),
                                   .hop_limit = path.hop_limit,
                                   .traffic_class = path.traffic_class},
                           .dlid = path.destination_lid,
                           .is_global = static_cast<std::uint8_t>(port.kind == LinkKind::roce ||
                                                                  path.destination.is_multicast()),
                           .port_num = Port::kNumber};
  std::ranges::copy(path.destination.bytes, vector.grh.dgid);
  return vector;
}

sockaddr_in6 socket_address(const cm::Endpoint& endpoint, const DeviceBinding& device) {
  const bool needs_scope = endpoint.address.is_link_local() && device.port != nullptr;
  const os::SocketAddress address{endpoint.address, endpoint.port,
                                  needs_scope ? device.interface() : 0};
  sockaddr_in6 storage{};
  std::memcpy(&storage, address.get(), address.size());
  return storage;
}

ibv_mtu path_mtu(const CmId& id) {
  return id.connection && id.transport != Transport::ud ? static_cast<ibv_mtu>(id.request.mtu)
                                                        : id.device.port->mtu;
}

/// XRC's active end only sends, and its passive end only receives.
bool is_responder(const CmId& id) {
  return id.transport == Transport::rc || (id.transport == Transport::xrc && id.is_passive);
}
bool is_requester(const CmId& id) {
  return id.transport == Transport::rc || (id.transport == Transport::xrc && !id.is_passive);
}

ib_uverbs_qp_attr init_attributes(const CmId& id) {
  ib_uverbs_qp_attr attributes{.qp_attr_mask = IBV_QP_PKEY_INDEX | IBV_QP_PORT,
                               .port_num = Port::kNumber};
  if (id.transport == Transport::ud) {
    attributes.qp_attr_mask |= IBV_QP_QKEY;
    attributes.qkey = kUdpQkey;
    return attributes;
  }
  attributes.qp_attr_mask |= IBV_QP_ACCESS_FLAGS;
  if (id.connection) attributes.qp_access_flags = IBV_ACCESS_REMOTE_WRITE;
  if (id.connection && id.local_params.responder_resources > 0)
    attributes.qp_access_flags |= IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC;
  return attributes;
}

ib_uverbs_qp_attr rtr_attributes(const CmId& id) {
  constexpr unsigned kPath = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
  return {.qp_attr_mask =
              kPath | (is_responder(id) ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0U),
          .path_mtu = path_mtu(id),
          .rq_psn = id.local_params.receive_psn,
          .dest_qp_num = id.remote_params->qpn,
          .ah_attr = address_vector(*id.device.port, id.device.path),
          .max_dest_rd_atomic = id.local_params.responder_resources};
}

ib_uverbs_qp_attr rts_attributes(const CmId& id) {
  constexpr unsigned kRetries = IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC;
  return {.qp_attr_mask = IBV_QP_SQ_PSN |
                          (id.transport != Transport::uc ? unsigned{IBV_QP_TIMEOUT} : 0) |
                          (is_requester(id) ? kRetries : 0),
          .sq_psn = id.remote_params->receive_psn,
          .max_rd_atomic = id.local_params.initiator_depth,
          .timeout = id.ack_timeout.value_or(id.request.ack_timeout),
          .retry_cnt = id.request.retry_count,
          .rnr_retry = id.remote_params->rnr_retry_count};
}

}  // namespace

Result<cm::Endpoint> read_address(const void* socket_address) {
  const auto address = os::SocketAddress::from(static_cast<const sockaddr*>(socket_address));
  if (!address)
    return refuse(EAFNOSUPPORT, "the address is neither AF_INET nor AF_INET6; use one of those");
  return cm::Endpoint{address->gid(), address->port()};
}

Result<cm::ConnectionParams> read_conn_param(const rdma_ucm_conn_param& parameters,
                                             std::size_t max_private_data) {
  if (parameters.private_data_len > max_private_data) {
    return refuse(EINVAL, "the private data has {} bytes, but this message takes {}; send less",
                  parameters.private_data_len, max_private_data);
  }
  return cm::ConnectionParams{
      .qpn = parameters.qp_num & kMax24Bits,
      .qkey = kUdpQkey,
      .responder_resources = parameters.responder_resources,
      .initiator_depth = parameters.initiator_depth,
      .rnr_retry_count = std::min(parameters.rnr_retry_count, cm::kMaxRetryCount),
      .flow_control = parameters.flow_control != 0,
      .has_srq = parameters.srq != 0,
      .private_data = {parameters.private_data,
                       parameters.private_data + parameters.private_data_len}};
}

rdma_ucm_conn_param to_conn_param(const cm::ConnectionParams& params, std::uint8_t retry_count) {
  rdma_ucm_conn_param converted{
      .qp_num = params.qpn,
      .private_data_len = static_cast<std::uint8_t>(params.private_data.size()),
      .srq = static_cast<std::uint8_t>(params.has_srq),
      .responder_resources = params.initiator_depth,
      .initiator_depth = params.responder_resources,
      .flow_control = static_cast<std::uint8_t>(params.flow_control),
      .retry_count = retry_count,
      .rnr_retry_count = params.rnr_retry_count};
  std::ranges::copy(params.private_data, converted.private_data);
  return converted;
}

rdma_ucm_ud_param to_ud_param(const cm::ConnectionParams& params, const Port& port,
                              const AddressVector& path) {
  rdma_ucm_ud_param converted{
      .qp_num = params.qpn,
      .qkey = params.qkey,
      .ah_attr = address_vector(port, path),
      .private_data_len = static_cast<std::uint8_t>(params.private_data.size())};
  std::ranges::copy(params.private_data, converted.private_data);
  return converted;
}

rdma_ucm_query_route_resp describe_route(const CmId& id) {
  using enum CmId::State;
  rdma_ucm_query_route_resp route{.ibdev_index = UINT32_MAX};
  if (id.state == idle) return route;
  route.src_addr = socket_address(id.source, id.device);
  if (id.state != bound && id.state != listening)
    route.dst_addr = socket_address(id.destination, id.device);
  if (id.device.port == nullptr) return route;

  const AddressVector& path = id.device.path;
  route.node_guid = big_endian(id.device.port->guid);
  route.port_num = Port::kNumber;
  if (id.is_iwarp()) return route;
  route.num_paths = id.state == routed || id.state == connecting ? 1 : 0;
  route.ib_route[0] = {.dlid = big_endian(path.destination_lid),
                       .slid = big_endian(path.source_lid),
                       .flow_label = big_endian(path.flow_label),
                       .reversible = 1,
                       .mtu = path_mtu(id),
                       .pkey = big_endian(id.device.port->pkeys[0]),
                       .hop_limit = path.hop_limit,
                       .traffic_class = path.traffic_class,
                       .numb_path = 1,
                       .mtu_selector = kSelectorExactly,
                       .rate_selector = kSelectorExactly,
                       .rate = IBV_RATE_100_GBPS,
                       .packet_life_time_selector = kSelectorExactly,
                       .packet_life_time = kDefaultAckTimeout - 1};
  std::ranges::copy(path.source.bytes, route.ib_route[0].sgid);
  std::ranges::copy(path.destination.bytes, route.ib_route[0].dgid);
  return route;
}

Result<ib_uverbs_qp_attr> qp_attributes(const CmId& id, std::uint32_t state) {
  if (id.device.port == nullptr)
    return refuse(EINVAL, "the id has no device yet; resolve or bind an address first");
  if (id.is_iwarp()) {
    // The connection itself takes the queue pair to RTS.
    if (state == IBV_QPS_RTS) return ib_uverbs_qp_attr{.qp_state = state};
    return ib_uverbs_qp_attr{.qp_attr_mask = IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PORT,
                             .qp_state = state,
                             .qp_access_flags = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ,
                             .port_num = Port::kNumber};
  }
  const bool needs_peer =
      id.transport != Transport::ud && (state == IBV_QPS_RTR || state == IBV_QPS_RTS);
  if (state > IBV_QPS_ERR || (needs_peer && !id.remote_params)) {
    return refuse(
        EINVAL,
        "the attributes for state {} are not known; wait for the peer's request or response",
        state);
  }
  ib_uverbs_qp_attr attributes = !needs_peer            ? init_attributes(id)
                                 : state == IBV_QPS_RTR ? rtr_attributes(id)
                                                        : rts_attributes(id);
  attributes.qp_attr_mask |= IBV_QP_STATE;
  attributes.qp_state = state;
  return attributes;
}

}  // namespace verbena::ucma

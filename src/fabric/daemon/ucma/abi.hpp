#pragma once

#include "fabric/daemon/ucma/cm_id.hpp"

/// Conversions between our types and the structures of the kernel's ABI.
namespace verbena::ucma {

Result<cm::Endpoint> read_address(const void* socket_address);

/// A program's parameters, or EINVAL if its private data is longer than `max_private_data`.
Result<cm::ConnectionParams> read_conn_param(const rdma_ucm_conn_param& parameters,
                                             std::size_t max_private_data);

/// The peer's parameters for an event. The responder resources and initiator depth are swapped, to
/// be this end's.
rdma_ucm_conn_param to_conn_param(const cm::ConnectionParams& params, std::uint8_t retry_count);
rdma_ucm_ud_param to_ud_param(const cm::ConnectionParams& params, const Port& port,
                              const AddressVector& path);

rdma_ucm_query_route_resp describe_route(const CmId& id);

/// What to pass to ibv_modify_qp to take the id's queue pair to `state`.
Result<ib_uverbs_qp_attr> qp_attributes(const CmId& id, std::uint32_t state);

inline constexpr std::uint32_t kUdpQkey = 0x0123'4567;

/// Half a second, as current kernels ask for on RoCE.
inline constexpr std::uint8_t kDefaultAckTimeout = 17;

}  // namespace verbena::ucma

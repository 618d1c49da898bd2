#pragma once

#include "fabric/daemon/ucma/identifier.hpp"

/// Between our values and the structures of the kernel's ABI.
namespace verbena::ucma {

Result<cm::Endpoint> read_address(const void* socket_address);

/// A program's own terms, or EINVAL if its private data does not fit in `room`.
Result<cm::ConnectionParams> read_terms(const rdma_ucm_conn_param& parameters, std::size_t room);

/// The peer's terms as an event shows them: the two depths swapped, to be this end's.
rdma_ucm_conn_param show_terms(const cm::ConnectionParams& params, std::uint8_t retry_count);
rdma_ucm_ud_param show_datagram_terms(const cm::ConnectionParams& params, const Port& port,
                                      const AddressVector& path);

rdma_ucm_query_route_resp describe_route(const Identifier& id);

/// What to pass to ibv_modify_qp to take the id's queue pair to `state`.
Result<ib_uverbs_qp_attr> qp_attributes(const Identifier& id, std::uint32_t state);

inline constexpr std::uint32_t kUdpQkey = 0x0123'4567;

/// Half a second, as current kernels ask for on RoCE.
inline constexpr std::uint8_t kDefaultAckTimeout = 17;

}  // namespace verbena::ucma

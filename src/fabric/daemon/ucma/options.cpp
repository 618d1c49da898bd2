#include "fabric/daemon/ucma/options.hpp"

namespace verbena::ucma {
namespace {

using cm::Transport;
using State = CmId::State;

constexpr std::uint8_t kMaxAckTimeout = 31;

}  // namespace

Result<Transport> transport_for(const rdma_ucm_create_id& cmd) {
  if (cmd.ps == RDMA_PS_TCP) return Transport::rc;
  if (cmd.ps == RDMA_PS_UDP || cmd.ps == RDMA_PS_IPOIB) return Transport::ud;
  if (cmd.ps != RDMA_PS_IB)
    return refuse(EINVAL, "there is no port space {:#x}; use RDMA_PS_TCP or RDMA_PS_UDP", cmd.ps);
  switch (cmd.qp_type) {
    case IBV_QPT_UC:
      return Transport::uc;
    case IBV_QPT_UD:
      return Transport::ud;
    case IBV_QPT_XRC_SEND:
    case IBV_QPT_XRC_RECV:
      return Transport::xrc;
    default:
      return Transport::rc;
  }
}

Result<> set_option(CmId& id, const rdma_ucm_set_option& cmd) {
  const auto byte = static_cast<std::uint8_t>(cmd.optval);  // The library has read the value.
  const bool is_on = cmd.optval != 0;
  if (cmd.level != RDMA_OPTION_ID || cmd.optname > RDMA_OPTION_ID_ACK_TIMEOUT) {
    return refuse(EOPNOTSUPP, "there is no option {} at level {}", cmd.optname, cmd.level);
  }
  const bool is_byte =
      cmd.optname == RDMA_OPTION_ID_TOS || cmd.optname == RDMA_OPTION_ID_ACK_TIMEOUT;
  if (cmd.optlen != (is_byte ? 1 : sizeof(int)))
    return refuse(EINVAL, "this option takes {}", is_byte ? "a uint8_t" : "an int");
  switch (cmd.optname) {
    case RDMA_OPTION_ID_TOS:
      id.traffic_class = byte;
      return {};
    case RDMA_OPTION_ID_REUSEADDR:
      if (!is_on || id.state == State::listening)
        VERBENA_CHECK(expect_state(id, State::idle, "set this before binding"));
      id.reuses_address = is_on;
      return {};
    case RDMA_OPTION_ID_AFONLY:
      if (id.state != State::bound)
        VERBENA_CHECK(expect_state(id, State::idle, "set this before listening"));
      id.af_only = is_on;
      return {};
    default:
      if (id.transport == Transport::ud || byte > kMaxAckTimeout)
        return refuse(EINVAL, "an ACK timeout is 0 to 31, and for RC");
      id.ack_timeout = byte;
      return {};
  }
}

}  // namespace verbena::ucma

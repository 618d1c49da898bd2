#include "cli/demo_endpoint.hpp"

#include <dlfcn.h>
#include <sys/socket.h>

#include "protocol/verbs/names.hpp"

#undef ibv_reg_mr

/// The command does not link the verbs library: it runs with it preloaded, as programs do.
#define VERB(name) reinterpret_cast<decltype(&(name))>(dlsym(RTLD_DEFAULT, #name))

namespace verbena {
namespace {

constexpr std::uint32_t kDepth = 128;
constexpr int kAccess = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

Result<> check_call(bool has_succeeded, std::string_view what) {
  if (has_succeeded) return {};
  return os::failed_to(what);
}

}  // namespace

Result<> DemoEndpoint::create_queues() {
  if (VERB(ibv_get_device_list) == nullptr)
    return refuse(ENOENT, "the library is not loaded; use verbena demo");
  ibv_device** const devices = VERB(ibv_get_device_list)(nullptr);
  VERBENA_CHECK(check_call(devices != nullptr, "list the devices"));
  context_ = VERB(ibv_open_device)(devices[0]);
  VERB(ibv_free_device_list)(devices);
  VERBENA_CHECK(check_call(context_ != nullptr, "open the device"));

  ibv_pd* const pd = VERB(ibv_alloc_pd)(context_);
  region_ = VERB(ibv_reg_mr)(pd, buffer_.data(), buffer_.size(), kAccess);
  cq_ = VERB(ibv_create_cq)(context_, 2 * kDepth, nullptr, nullptr, 0);
  ibv_qp_init_attr init_attributes{
      .send_cq = cq_, .recv_cq = cq_, .cap = {kDepth, kDepth, 1, 1, 0}, .qp_type = IBV_QPT_RC};
  qp_ = VERB(ibv_create_qp)(pd, &init_attributes);
  return check_call(region_ != nullptr && qp_ != nullptr, "create a queue pair");
}

Result<> DemoEndpoint::connect() {
  VERBENA_CHECK(create_queues());
  ibv_port_attr port{};
  verbs_get_ctx(context_)->query_port(context_, 1, &port, sizeof port);
  Address self{.buffer = reinterpret_cast<std::uintptr_t>(buffer_.data()),
               .rkey = region_->rkey,
               .qpn = qp_->qp_num,
               .lid = port.lid};
  VERB(ibv_query_gid)(context_, 1, 0, &self.gid);
  VERBENA_CHECK(exchange(&self, &peer_, sizeof self));

  ibv_qp_attr attributes{.path_mtu = port.active_mtu,
                         .dest_qp_num = peer_.qpn,
                         .qp_access_flags = kAccess,
                         .ah_attr = {.grh = {.dgid = peer_.gid},
                                     .dlid = static_cast<std::uint16_t>(peer_.lid),
                                     .is_global = 1,
                                     .port_num = 1},
                         .max_rd_atomic = 16,
                         .max_dest_rd_atomic = 16,
                         .min_rnr_timer = 12,
                         .port_num = 1,
                         .timeout = 14,
                         .retry_cnt = 7,
                         .rnr_retry = 7};
  for (const auto& [state, mask] :
       {std::pair{IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS},
        {IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER},
        {IBV_QPS_RTS, IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                          IBV_QP_MAX_QP_RD_ATOMIC}}) {
    attributes.qp_state = state;
    VERBENA_CHECK(
        check_call(VERB(ibv_modify_qp)(qp_, &attributes, IBV_QP_STATE | mask) == 0, "connect"));
  }
  return barrier();
}

ibv_sge DemoEndpoint::make_sge(std::size_t offset, std::uint32_t size) {
  return {reinterpret_cast<std::uintptr_t>(&buffer_[offset]), size, region_->lkey};
}

Result<> DemoEndpoint::post_send(ibv_wr_opcode opcode, std::size_t offset, std::uint32_t size,
                                 bool is_signaled) {
  ibv_sge data = make_sge(offset, size);
  ibv_send_wr request{.sg_list = &data,
                      .num_sge = 1,
                      .opcode = opcode,
                      .send_flags = is_signaled ? unsigned{IBV_SEND_SIGNALED} : 0};
  request.wr.rdma = {peer_.buffer + offset, peer_.rkey};
  ibv_send_wr* bad_request = nullptr;
  return check_call(ibv_post_send(qp_, &request, &bad_request) == 0, "post a send");
}

Result<> DemoEndpoint::post_receive(std::size_t offset, std::uint32_t size) {
  ibv_sge data = make_sge(offset, size);
  ibv_recv_wr request{.sg_list = &data, .num_sge = 1};
  ibv_recv_wr* bad_request = nullptr;
  return check_call(ibv_post_recv(qp_, &request, &bad_request) == 0, "post a receive");
}

Result<> DemoEndpoint::await_completion() {
  constexpr unsigned kPollsPerPeerCheck = 1U << 16;
  ibv_wc completion{};
  for (unsigned polls = 1; ibv_poll_cq(cq_, 1, &completion) == 0; ++polls) {
    char unread = 0;
    if (polls % kPollsPerPeerCheck == 0 &&
        recv(socket_.get(), &unread, 1, MSG_PEEK | MSG_DONTWAIT) == 0) {
      return refuse(ECONNRESET, "the other process has ended");
    }
  }
  if (completion.status != IBV_WC_SUCCESS)
    return refuse(EIO, "a request ended in {}", name(completion.status));
  ++(completion.opcode == IBV_WC_RECV ? receives_completed_ : sends_completed_);
  return {};
}

Result<> DemoEndpoint::exchange(const void* ours, void* theirs, std::size_t size) {
  if (send(socket_.get(), ours, size, MSG_NOSIGNAL) < 0 ||
      std::cmp_not_equal(recv(socket_.get(), theirs, size, MSG_WAITALL), size)) {
    return refuse(ECONNRESET, "the other process has ended");
  }
  return {};
}

Result<> DemoEndpoint::barrier() {
  char token = 0;
  return exchange(&token, &token, 1);
}

}  // namespace verbena

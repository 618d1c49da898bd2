// The set-up that the examples share. It has no mistakes of its own.
#pragma once

#include <infiniband/verbs.h>

#include <cstdint>
#include <cstdio>
#include <cstdlib>

constexpr std::uint32_t kBufferSize = 4096;
constexpr int kAllAccess =
    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;

/// One end of an RC connection, with a registered buffer. Both ends live in one process.
struct End {
  explicit End(int cq_entries = 64) {
    ibv_device** const devices = ibv_get_device_list(nullptr);
    if (devices == nullptr || devices[0] == nullptr) {
      std::puts("There is no RDMA device. Run this with verbena run.");
      std::exit(2);
    }
    context = ibv_open_device(devices[0]);
    ibv_free_device_list(devices);
    pd = ibv_alloc_pd(context);
    mr = ibv_reg_mr(pd, buffer, kBufferSize, kAllAccess);
    channel = ibv_create_comp_channel(context);
    cq = ibv_create_cq(context, cq_entries, nullptr, channel, 0);
    ibv_qp_init_attr wanted{
        .send_cq = cq, .recv_cq = cq, .cap = {16, 16, 1, 1, 0}, .qp_type = IBV_QPT_RC};
    qp = ibv_create_qp(pd, &wanted);

    ibv_qp_attr init{.qp_state = IBV_QPS_INIT, .qp_access_flags = kAllAccess, .port_num = 1};
    ibv_modify_qp(qp, &init, IBV_QP_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX | IBV_QP_PORT);
    ibv_query_gid(context, 1, 0, &settings.ah_attr.grh.dgid);
  }

  void connect(std::uint32_t peer_qpn) {
    settings.dest_qp_num = peer_qpn;
    settings.qp_state = IBV_QPS_RTR;
    if (ibv_modify_qp(qp, &settings,
                      IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN |
                          IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) != 0)
      std::exit(1);
    settings.qp_state = IBV_QPS_RTS;
    ibv_modify_qp(qp, &settings,
                  IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT |
                      IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC);
  }

  /// Sends or writes the start of `mr`. A write goes to the start of `to`.
  int post(ibv_wr_opcode opcode, std::uint32_t size, const ibv_mr* to = nullptr,
           unsigned flags = IBV_SEND_SIGNALED) const {
    ibv_sge data{reinterpret_cast<std::uintptr_t>(mr->addr), size, mr->lkey};
    ibv_send_wr request{.sg_list = &data, .num_sge = 1, .opcode = opcode, .send_flags = flags};
    if (to != nullptr) request.wr.rdma = {reinterpret_cast<std::uintptr_t>(to->addr), to->rkey};
    ibv_send_wr* refused = nullptr;
    return ibv_post_send(qp, &request, &refused);
  }

  void post_receive(std::uint32_t size) const {
    ibv_sge room{reinterpret_cast<std::uintptr_t>(mr->addr), size, mr->lkey};
    ibv_recv_wr request{.sg_list = &room, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    ibv_post_recv(qp, &request, &refused);
  }

  /// Waits for a completion, says what most programs would of it, and returns an exit status.
  int wait() const {
    ibv_wc completion{};
    while (ibv_poll_cq(cq, 1, &completion) == 0) {
    }
    std::printf("status %d\n", completion.status);
    return completion.status == IBV_WC_SUCCESS ? 0 : 1;
  }

  ibv_qp_attr settings{.path_mtu = IBV_MTU_1024,
                       .ah_attr = {.is_global = 1, .port_num = 1},
                       .max_rd_atomic = 1,
                       .max_dest_rd_atomic = 1,
                       .min_rnr_timer = 12,
                       .timeout = 12,
                       .retry_cnt = 7,
                       .rnr_retry = 7};
  char buffer[kBufferSize]{};
  ibv_context* context;
  ibv_pd* pd;
  ibv_mr* mr;
  ibv_comp_channel* channel;
  ibv_cq* cq;
  ibv_qp* qp;
};

inline void connect(End& a, End& b) {
  a.connect(b.qp->qp_num);
  b.connect(a.qp->qp_num);
}

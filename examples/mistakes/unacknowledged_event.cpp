// A completion event is taken and not acknowledged, so destroying its CQ hangs.
#include <unistd.h>

#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  ibv_req_notify_cq(a.cq, 0);
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  ibv_cq* cq = nullptr;
  void* cq_context = nullptr;
  ibv_get_cq_event(a.channel, &cq, &cq_context);  // The mistake: no ibv_ack_cq_events.

  alarm(2);
  ibv_destroy_qp(a.qp);
  ibv_destroy_cq(a.cq);
}

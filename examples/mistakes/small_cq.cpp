// With --strict: a CQ has fewer entries than its queues can fill.
#include "end.hpp"

int main() {
  End a{3};  // The mistake.
  End b;
  connect(a, b);
  for (int i = 0; i < 8; ++i) a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  ibv_async_event overrun{};
  ibv_get_async_event(a.context, &overrun);
  ibv_ack_async_event(&overrun);
}

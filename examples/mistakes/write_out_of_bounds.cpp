// A write is longer than the region that it goes to.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  const ibv_mr* const half = ibv_reg_mr(b.pd, b.buffer, kBufferSize / 2, kAllAccess);
  a.post(IBV_WR_RDMA_WRITE, kBufferSize, half);  // The mistake.
  return a.wait();
}

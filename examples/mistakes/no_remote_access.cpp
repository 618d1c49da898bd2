// The peer has registered its memory for local use only.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  const ibv_mr* const target =
      ibv_reg_mr(b.pd, b.buffer, kBufferSize, IBV_ACCESS_LOCAL_WRITE);  // The mistake.
  a.post(IBV_WR_RDMA_WRITE, 8, target);
  return a.wait();
}

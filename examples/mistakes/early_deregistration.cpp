// With --strict: a region is deregistered before its request has completed.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  ibv_dereg_mr(a.mr);  // The mistake.
  return a.wait();
}

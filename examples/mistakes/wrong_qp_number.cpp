// One end connects to its own QP number, and not to its peer's.
#include "end.hpp"

int main() {
  End a;
  End b;
  a.connect(b.qp->qp_num);
  b.connect(b.qp->qp_num);  // The mistake.
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  return a.wait();
}

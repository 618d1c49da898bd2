// One end sends before the other has connected its QP.
#include "end.hpp"

int main() {
  End a;
  End b;
  a.connect(b.qp->qp_num);  // The mistake: b does not.
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  return a.wait();
}

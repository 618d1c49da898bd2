// One end starts at a PSN that the other has not been told.
#include "end.hpp"

int main() {
  End a;
  End b;
  a.settings.sq_psn = 0x1234;  // The mistake: b expects 0.
  connect(a, b);
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  return a.wait();
}

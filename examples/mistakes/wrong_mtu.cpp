// The two ends use different path MTUs.
#include "end.hpp"

int main() {
  End a;
  End b;
  b.settings.path_mtu = IBV_MTU_512;  // The mistake: a has 1024.
  connect(a, b);
  a.post(IBV_WR_RDMA_WRITE, kBufferSize, b.mr);
  return a.wait();
}

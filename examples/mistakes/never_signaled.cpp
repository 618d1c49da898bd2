// No request asks for a completion, so no slot of the send queue is ever freed.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  for (int i = 0; i < 100; ++i) {
    if (a.post(IBV_WR_RDMA_WRITE, 8, b.mr, 0) != 0) return 1;  // The mistake: flags of 0.
  }
}

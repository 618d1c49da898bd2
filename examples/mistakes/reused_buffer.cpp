// With --strict: a send buffer is filled again before its completion.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  a.post(IBV_WR_RDMA_WRITE, 8, b.mr);
  a.buffer[0] = 'x';  // The mistake.
  return a.wait();
}

// The receive is posted late. The program works, and is mysteriously slow.
#include <unistd.h>

#include "end.hpp"

int main() {
  End a;
  End b;
  b.settings.min_rnr_timer = 0;  // As rdma_cm sets it. It means 655 ms.
  connect(a, b);
  a.post(IBV_WR_SEND, 8);
  sleep(1);  // The mistake.
  b.post_receive(8);
  return a.wait();
}

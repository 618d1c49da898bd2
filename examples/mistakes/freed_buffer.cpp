// With --strict: a receive buffer is unmapped while its request is posted.
#include <sys/mman.h>

#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  void* const page =
      mmap(nullptr, kBufferSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  b.mr = ibv_reg_mr(b.pd, page, kBufferSize, kAllAccess);
  b.post_receive(8);
  munmap(page, kBufferSize);  // The mistake.
}

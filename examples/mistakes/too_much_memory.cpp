// With --strict: more memory is registered than a card could pin.
#include <sys/resource.h>

#include "end.hpp"

int main() {
  const rlimit as_in_many_containers{64 << 10, 64 << 10};
  setrlimit(RLIMIT_MEMLOCK, &as_in_many_containers);
  const End a;
  static char pool[1 << 20];
  ibv_reg_mr(a.pd, pool, sizeof pool, kAllAccess);  // The mistake.
}

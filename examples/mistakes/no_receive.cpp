// A message is sent, and no receive is ever posted for it.
#include "end.hpp"

int main() {
  End a;
  End b;
  a.settings.rnr_retry = 3;
  connect(a, b);
  a.post(IBV_WR_SEND, 8);  // The mistake: b has posted nothing.
  return a.wait();
}

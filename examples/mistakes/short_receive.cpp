// The receive buffer is smaller than the message.
#include "end.hpp"

int main() {
  End a;
  End b;
  connect(a, b);
  b.post_receive(100);  // The mistake.
  a.post(IBV_WR_SEND, 128);
  return a.wait();
}

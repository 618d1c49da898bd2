// Code for InfiniBand addresses a RoCE port by LID.
#include "end.hpp"

int main() {
  End a;
  End b;
  a.settings.ah_attr = {.dlid = 1, .port_num = 1};  // The mistake.
  connect(a, b);
}

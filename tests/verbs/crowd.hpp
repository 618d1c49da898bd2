#pragma once

#include <unistd.h>

#include <fstream>

#include "verbs/side.hpp"

namespace verbs_test {

inline constexpr std::size_t kManyQps = 16'384;
inline constexpr std::size_t kManyRegions = 100'000;

inline std::size_t resident_bytes() {
  std::size_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages >> pages;
  return pages * static_cast<std::size_t>(getpagesize());
}

/// More QPs like a side's own. Assign one to `side.qp` to use it.
inline std::vector<ibv_qp*> make_qps(const Side& side, std::size_t count) {
  std::vector<ibv_qp*> qps(count);
  for (ibv_qp*& qp : qps) {
    ibv_qp_init_attr_ex recipe = side.qp_recipe();
    qp = need(ibv_create_qp_ex(side.context, &recipe));
  }
  return qps;
}

/// Each is connected to its neighbour.
inline std::vector<ibv_qp*> make_connected_qps(Side& side, std::size_t count) {
  std::vector<ibv_qp*> qps = make_qps(side, count);
  Address neighbour = side.address();
  for (std::size_t index = 0; index < count; ++index) {
    side.qp = qps[index];
    neighbour.qpn = qps[index ^ 1]->qp_num;
    side.connect(neighbour);
  }
  return qps;
}

/// One for each byte at the front of a side's buffer.
inline std::vector<ibv_mr*> make_regions(Side& side, std::size_t count) {
  std::vector<ibv_mr*> regions(count);
  for (std::size_t index = 0; index < count; ++index)
    regions[index] = need(ibv_reg_mr(side.pd, &side.buffer.at(index), 1, kAllAccess));
  return regions;
}

}  // namespace verbs_test

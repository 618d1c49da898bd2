#include "lab/trace/excerpt.hpp"

#include <set>

namespace verbena::trace {

std::vector<std::size_t> excerpt(std::size_t count, std::size_t limit,
                                 const std::function<bool(std::size_t)>& is_notable) {
  constexpr std::size_t kNeighbours = 2;
  std::set<std::size_t> picked;
  const auto pick = [&](std::size_t from, std::size_t to) {
    for (; from < std::min(to, count) && picked.size() < limit; ++from) picked.insert(from);
  };

  const std::size_t edge = std::min(count, limit / 4);
  pick(0, edge);
  pick(count - edge, count);
  for (std::size_t i = 0; count > limit && i < count && picked.size() < limit; ++i) {
    if (is_notable(i)) pick(i - std::min(i, kNeighbours), i + kNeighbours + 1);
  }
  pick(0, count);
  return {picked.begin(), picked.end()};
}

}  // namespace verbena::trace

#pragma once

#include <functional>
#include <vector>

namespace verbena::trace {

/// Picks at most `limit` of `count` items, and returns their indices in order. It prefers the
/// beginning and the end, then what is notable with its neighbours, and then what comes first.
std::vector<std::size_t> excerpt(std::size_t count, std::size_t limit,
                                 const std::function<bool(std::size_t)>& is_notable);

}  // namespace verbena::trace

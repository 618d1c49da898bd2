#pragma once

#include <gtest/gtest.h>

#include "simulator/endpoint.hpp"

/// Each test tells one story on a simulated link, in virtual time.
namespace verbena::sim {

using Statuses = std::vector<ibv_wc_status>;
using Events = std::vector<ibv_event_type>;
using Numbers = std::vector<unsigned>;

inline const Statuses kOneSuccess{IBV_WC_SUCCESS};

inline bool same_bytes(Pair& net, Range range) {
  return std::ranges::equal(net.a.bytes(range), net.b.bytes(range));
}

inline Numbers opcodes(const std::vector<Sighting>& packets) {
  Numbers all;
  for (const Sighting& packet : packets) all.push_back(packet.header.opcode);
  return all;
}

inline Numbers psns(const std::vector<Sighting>& packets) {
  Numbers all;
  for (const Sighting& packet : packets) all.push_back(packet.header.psn.value());
  return all;
}

inline testing::AssertionResult explained_once(const Endpoint& end, std::string_view words) {
  const auto& lines = end.host.explanations;
  if (lines.size() == 1 && lines[0].find(words) != std::string::npos)
    return testing::AssertionSuccess();
  return testing::AssertionFailure() << testing::PrintToString(lines);
}

}  // namespace verbena::sim

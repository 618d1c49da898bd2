#pragma once

#include "simulator/network.hpp"

namespace verbena::sim {

/// Eight hosts, which join one after another, write to a ninth as fast as they may.
struct Incast {
  static constexpr unsigned kSenders = 8;
  static constexpr Duration kInterval = 2ms;

  struct Sample {
    std::array<double, kSenders>
        shares;  ///< What each delivered, as a part of the bottleneck's rate.
    double backlog;
  };

  std::vector<Sample> samples;
  std::uint64_t packets_lost = 0;
  // From when all have joined.
  double utilisation = 0;
  double jain_index = 0;
};

/// `opcode` is a write, or a read by the ninth host.
Incast run_incast(Congestion algorithm, const Bottleneck& bottleneck = {},
                  ibv_wr_opcode opcode = IBV_WR_RDMA_WRITE);

}  // namespace verbena::sim

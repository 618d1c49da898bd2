// Prints the simulator's incast under each algorithm, for bench/incast.py to draw.
#include "simulator/incast.hpp"

#include <cstdio>

int main() {
  using namespace verbena;
  for (const auto& [name, algorithm] : {std::pair{"none", Congestion::none},
                                        {"DCQCN", Congestion::dcqcn},
                                        {"DCTCP", Congestion::dctcp},
                                        {"TIMELY", Congestion::timely}}) {
    const sim::Incast incast = sim::run_incast(algorithm);
    std::puts(text("{} {:.3f} {:.3f} {}", name, incast.utilisation, incast.jain_index,
                   incast.packets_lost)
                  .c_str());
    for (Duration time{}; const auto& [shares, backlog] : incast.samples) {
      std::string line =
          text("  {} {:.0f}", in_milliseconds(time += sim::Incast::kInterval), backlog);
      for (const double share : shares) line += text(" {:.3f}", share);
      std::puts(line.c_str());
    }
  }
}

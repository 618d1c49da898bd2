#pragma once

#include "simulator/pipe.hpp"
#include "walk/party.hpp"

namespace verbena::sim {

/// One connection of a random service between two hosts, and all that may befall it.
class Conversation {
 public:
  Conversation(Network& network, Host& here, Host& there, bool is_iwarp);

  /// Posts and polls. With `hardship` above zero, that is the chance of each kind of upheaval.
  void step(double hardship);
  /// Posts no more requests. Returns whether some are still under way.
  bool wind_down();
  /// For a link that goes dark.
  void excuse_errors() { promises_.is_calm = false; }
  void check_ending();

  /// Such as "UC IBV_WR_SEND", for each kind of request that has succeeded.
  std::vector<std::string> feats() const;

 private:
  void carry_stream();
  void suffer(Party& party);
  void tinker(Party& party);
  void reconnect();
  void migrate(Party& party);

  Network& network_;
  Random& random_;
  const Connection settings_;
  Promises promises_;
  Party first_;
  Party second_;
  std::optional<Pipe> pipe_;
  std::string_view service_;
  std::uint32_t first_psn_;
};

}  // namespace verbena::sim

#include "fabric/daemon/counter_files.hpp"

#include "base/text.hpp"

namespace verbena {
namespace {

using enum Counter;

/// The counters' names in the InfiniBand specification, in mlx5 and in rxe.
constexpr auto kStandardNames = std::to_array<std::pair<const char*, Counter>>({
    {"counters/port_xmit_packets", packets_sent},
    {"counters/port_rcv_packets", packets_received},
    {"counters/port_rcv_constraint_errors", dropped_bad_pkey},
    {"hw_counters/duplicate_request", duplicate_requests},
    {"hw_counters/packet_seq_err", sequence_naks_received},
    {"hw_counters/implied_nak_seq_err", implied_naks},
    {"hw_counters/local_ack_timeout_err", timeouts},
    {"hw_counters/rnr_nak_retry_err", rnr_naks_received},
    {"hw_counters/np_ecn_marked_roce_packets", ecn_marks_received},
    {"hw_counters/np_cnp_sent", cnps_sent},
    {"hw_counters/rp_cnp_handled", cnps_received},
    {"hw_counters/roce_adp_retrans", tail_probes},
    {"hw_counters/sent_pkts", packets_sent},
    {"hw_counters/rcvd_pkts", packets_received},
    {"hw_counters/out_of_seq_request", out_of_sequence},
    {"hw_counters/send_rnr_err", rnr_naks_sent},
    {"hw_counters/rcvd_rnr_err", rnr_naks_received},
});

}  // namespace

std::map<std::string, std::uint64_t> counter_files(const Counters& counters) {
  std::map<std::string, std::uint64_t> files{
      {"counters/port_xmit_data", counters[bytes_sent] / 4},  // In words.
      {"counters/port_rcv_data", counters[bytes_received] / 4},
      {"counters/port_rcv_errors", counters[dropped_malformed] + counters[dropped_bad_icrc]},
      {"counters/port_xmit_discards",
       counters[dropped_send_error] + counters[dropped_ring_full] + counters[dropped_port_down]},
      {"hw_counters/out_of_buffer", counters[rnr_naks_sent] + counters[dropped_no_receive]}};
  for (const auto& [path, counter] : kStandardNames) files[path] = counters[counter];
  for (std::size_t i = 0; i < kCounterNames.size(); ++i)
    files[text("hw_counters/{}", kCounterNames[i])] = counters.values[i];
  return files;
}

}  // namespace verbena

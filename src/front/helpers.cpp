// The functions of libibverbs that touch no device. A program that loads the library with dlopen
// gets ours in its place, and so must find these here too. The strings are part of the ABI.

#include <fcntl.h>

#include <algorithm>
#include <array>

#include "base/c_enum.hpp"
#include "front/verb.hpp"
#include "protocol/verbs/rates.hpp"

namespace verbena::front {
namespace {

const char* name_at(const auto& value, std::initializer_list<const char*> names) {
  const auto index = number_in<unsigned>(value);
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

VERBENA_EXPORT int ibv_rate_to_mult(ibv_rate rate) {
  return find_rate(&Rate::rate, number_in<int>(rate)).multiple;
}
VERBENA_EXPORT int ibv_rate_to_mbps(ibv_rate rate) {
  return find_rate(&Rate::rate, number_in<int>(rate)).megabits;
}
VERBENA_EXPORT ibv_rate mbps_to_ibv_rate(int mbps) {
  return static_cast<ibv_rate>(find_rate(&Rate::megabits, mbps).rate);
}
VERBENA_EXPORT ibv_rate mult_to_ibv_rate(int mult) {
  return mult > 0 ? static_cast<ibv_rate>(find_rate(&Rate::multiple, mult).rate) : IBV_RATE_MAX;
}

VERBENA_EXPORT const char* ibv_node_type_str(ibv_node_type node_type) {
  return name_at(node_type,
                 {"unknown", "InfiniBand channel adapter", "InfiniBand switch", "InfiniBand router",
                  "iWARP NIC", "usNIC", "usNIC UDP", "unspecified"});
}

VERBENA_EXPORT const char* ibv_port_state_str(ibv_port_state port_state) {
  return name_at(port_state,
                 {"no state change (NOP)", "down", "init", "armed", "active", "active defer"});
}

VERBENA_EXPORT const char* ibv_event_type_str(ibv_event_type event) {
  return name_at(event, {"CQ error",
                         "local work queue catastrophic error",
                         "invalid request local work queue error",
                         "local access violation work queue error",
                         "communication established",
                         "send queue drained",
                         "path migrated",
                         "path migration request error",
                         "local catastrophic error",
                         "port active",
                         "port error",
                         "LID change",
                         "P_Key change",
                         "SM change",
                         "SRQ catastrophic error",
                         "SRQ limit reached",
                         "last WQE reached",
                         "client reregistration",
                         "GID table change",
                         "WQ fatal"});
}

VERBENA_EXPORT const char* ibv_wc_status_str(ibv_wc_status status) {
  return name_at(status, {"success",
                          "local length error",
                          "local QP operation error",
                          "local EE context operation error",
                          "local protection error",
                          "Work Request Flushed Error",
                          "memory management operation error",
                          "bad response error",
                          "local access error",
                          "remote invalid request error",
                          "remote access error",
                          "remote operation error",
                          "transport retry counter exceeded",
                          "RNR retry counter exceeded",
                          "local RDD violation error",
                          "remote invalid RD request",
                          "aborted error",
                          "invalid EE context number",
                          "invalid EE context state",
                          "fatal error",
                          "response timeout error",
                          "general error",
                          "TM error",
                          "TM software rendezvous"});
}

// Registration pins nothing, so fork needs no care.
VERBENA_EXPORT int ibv_fork_init() { return 0; }
VERBENA_EXPORT ibv_fork_status ibv_is_fork_initialized() { return IBV_FORK_UNNEEDED; }
VERBENA_EXPORT int ibv_dontfork_range(void* /*base*/, std::size_t /*size*/) { return 0; }
VERBENA_EXPORT int ibv_dofork_range(void* /*base*/, std::size_t /*size*/) { return 0; }

/// Only a message's last bytes are ordered after the rest, and this asks about every byte.
VERBENA_EXPORT int ibv_query_qp_data_in_order(ibv_qp* /*qp*/, ibv_wr_opcode /*op*/,
                                              std::uint32_t /*flags*/) {
  return 0;
}

VERBENA_EXPORT const char* ibv_get_sysfs_path() { return "/sys"; }

/// Reads a file's one line, without its newline. Returns the length, or -1.
VERBENA_EXPORT int ibv_read_sysfs_file(const char* folder, const char* file, char* buffer,
                                       std::size_t size) {
  const os::Descriptor fd{open(text("{}/{}", folder, file).c_str(), O_RDONLY | O_CLOEXEC)};
  ssize_t length = fd ? read(fd.get(), buffer, size) : -1;
  if (length > 0 && buffer[length - 1] == '\n') --length;
  if (length < 0 || std::cmp_equal(length, size)) return -1;
  buffer[length] = '\0';
  return static_cast<int>(length);
}

}  // namespace verbena::front

#include "cli/demo.hpp"

#include <sys/socket.h>
#include <sys/wait.h>

#include <algorithm>
#include <cstdio>

#include "cli/demo_endpoint.hpp"
#include "fabric/config/installation.hpp"
#include "os/clock.hpp"

namespace verbena {
namespace {

constexpr std::uint64_t kPings = 20'000;
constexpr std::uint32_t kMessageBytes = 1 * MiB;
constexpr std::uint32_t kMessagesPerRound = 8;
constexpr std::uint32_t kRounds = 32;

std::uint64_t* words(DemoEndpoint& end) {
  return reinterpret_cast<std::uint64_t*>(end.buffer().data());
}

/// No two words of the whole demo are alike, so a byte that is lost, stale or misplaced shows.
std::uint64_t word_for(std::uint64_t round, std::uint64_t index) {
  return (round << 32 | index) * 0x9E37'79B9'7F4A'7C15;
}

void fill(DemoEndpoint& end, std::uint64_t round) {
  for (std::size_t i = 0; i < end.buffer().size() / 8; ++i) words(end)[i] = word_for(round, i);
}

Result<> check(DemoEndpoint& end, std::uint64_t round, std::size_t count) {
  for (std::size_t i = 0; i < count; ++i) {
    if (words(end)[i] != word_for(round, i)) return refuse(EIO, "wrong data at offset {}", 8 * i);
  }
  return {};
}

/// Sends a word back and forth, from the second word of one buffer to the first of the other.
/// Returns the median time one way.
Result<Duration> ping_pong(DemoEndpoint& end, bool is_client) {
  constexpr std::uint64_t kSignalEvery = 32;
  std::vector<Duration> times;
  times.reserve(kPings);
  VERBENA_CHECK(end.post_receive(0, 8));
  VERBENA_CHECK(end.barrier());
  for (std::uint64_t ping = 1; ping <= kPings; ++ping) {
    const Instant start = os::now();
    const bool is_signaled = ping % kSignalEvery == 0;
    const auto send = [&] {
      words(end)[1] = word_for(ping, 0);
      return end.post_send(IBV_WR_SEND, 8, 8, is_signaled);
    };
    if (is_client) VERBENA_CHECK(send());
    while (end.receives_completed() < ping) VERBENA_CHECK(end.await_completion());
    VERBENA_CHECK(check(end, ping, 1));
    VERBENA_CHECK(end.post_receive(0, 8));
    if (!is_client) VERBENA_CHECK(send());
    times.push_back((os::now() - start) / 2);
  }
  while (end.sends_completed() < kPings / kSignalEvery) VERBENA_CHECK(end.await_completion());
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// The client writes or reads the whole buffer in each round. Returns the bytes a second.
Result<double> stream(DemoEndpoint& end, bool is_client, ibv_wr_opcode opcode) {
  const bool is_source = is_client == (opcode == IBV_WR_RDMA_WRITE);
  Duration elapsed{};
  for (std::uint32_t round = 0; round < kRounds; ++round) {
    const std::uint64_t pattern = kPings + 1 + opcode * kRounds + round;
    if (is_source) fill(end, pattern);
    VERBENA_CHECK(end.barrier());
    const Instant start = os::now();
    for (std::uint32_t i = 0; is_client && i < kMessagesPerRound; ++i) {
      VERBENA_CHECK(end.post_send(opcode, std::size_t{i} * kMessageBytes, kMessageBytes,
                                  i + 1 == kMessagesPerRound));
    }
    if (is_client) VERBENA_CHECK(end.await_completion());
    elapsed += os::now() - start;
    VERBENA_CHECK(end.barrier());
    if (!is_source) VERBENA_CHECK(check(end, pattern, end.buffer().size() / 8));
  }
  return static_cast<double>(kRounds * end.buffer().size()) /
         std::chrono::duration<double>{elapsed}.count();
}

Result<> run_endpoint(os::Descriptor socket, bool is_client) {
  const auto print = [is_client](const std::string& line) {
    if (is_client) std::puts(line.c_str());
  };
  DemoEndpoint end{std::move(socket), std::size_t{kMessagesPerRound} * kMessageBytes};
  VERBENA_CHECK(end.connect());
  print(text("Two processes, one RC connection on {}", end.device_name()));
  VERBENA_TRY(latency, ping_pong(end, is_client));
  print(text("  send, 8 B          latency   {:7.2f} us one way", 1000 * in_milliseconds(latency)));
  VERBENA_TRY(written, stream(end, is_client, IBV_WR_RDMA_WRITE));
  print(text("  RDMA write, 1 MiB  bandwidth {:7.2f} GB/s", written / 1e9));
  VERBENA_TRY(read, stream(end, is_client, IBV_WR_RDMA_READ));
  print(text("  RDMA read, 1 MiB   bandwidth {:7.2f} GB/s", read / 1e9));
  VERBENA_CHECK(end.barrier());
  print("Every byte was checked. Try your own program: verbena run -- PROGRAM");
  return {};
}

}  // namespace

std::vector<std::string> demo_command() { return {command_path(), "demo-pair"}; }

Result<> run_demo_pair() {
  std::array<int, 2> sockets{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets.data()) != 0)
    return os::failed_to("make sockets");
  const pid_t server = fork();
  if (server < 0) return os::failed_to("start a process");
  const bool is_client = server != 0;
  close(sockets[is_client ? 1 : 0]);
  Result<> outcome = run_endpoint(os::Descriptor{sockets[is_client ? 0 : 1]}, is_client);
  if (is_client) waitpid(server, nullptr, 0);
  return outcome;
}

}  // namespace verbena

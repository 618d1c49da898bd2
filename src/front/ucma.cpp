#include "front/ucma.hpp"

#include <fcntl.h>
#include <netinet/in.h>
#include <rdma/rdma_user_cm.h>
#include <sys/un.h>

#include <atomic>
#include <mutex>

#include "adapter/device/explain.hpp"
#include "adapter/device/qp_commands.hpp"
#include "fabric/control/client.hpp"
#include "front/host.hpp"
#include "front/verb.hpp"
#include "os/unix_socket.hpp"

namespace verbena::front::ucma {
namespace {

// Which descriptors are channels

/// A channel's socket is bound to this abstract name. So it says what it is, whatever number it
/// has come to have, and a number that has been closed and reused is never mistaken for it.
struct ChannelName {
  sa_family_t family = AF_UNIX;
  std::array<char, 14> prefix{"\0verbena/cm/"};
  std::uint64_t session = 0;
  std::uint64_t number = 0;
};

/// Descriptors that have been channels. Those too high for it are always asked.
constexpr int kRemembered = 1 << 20;
std::array<std::atomic<std::uint64_t>, kRemembered / 64> maybe_channels;

std::atomic<bool> has_opened;

bool may_be_channel(int fd) {
  return fd >= kRemembered ||
         (fd >= 0 &&
          (maybe_channels[static_cast<unsigned>(fd) / 64].load(std::memory_order_relaxed) >>
               fd % 64 &
           1) != 0);
}

void set_suspect(int fd, bool may_be_channeled) {
  if (fd < 0 || fd >= kRemembered) return;
  auto& word = maybe_channels[static_cast<unsigned>(fd) / 64];
  may_be_channeled ? word |= 1ULL << fd % 64 : word &= ~(1ULL << fd % 64);
}

std::optional<ChannelName> name_of(int fd) {
  const int error_before = errno;
  ChannelName name;
  socklen_t size = sizeof name;
  const bool is_ours = getsockname(fd, reinterpret_cast<sockaddr*>(&name), &size) == 0 &&
                       size == sizeof name && name.family == AF_UNIX &&
                       name.prefix == ChannelName{}.prefix;
  errno = error_before;
  return is_ours ? std::optional{name} : std::nullopt;
}

// The process's session with the daemon

/// Ids belong to the session, and not to their channels' sockets, which a forked child also holds.
/// So they end when their process does.
struct Session {
  std::mutex mutex;
  std::optional<control::Client> daemon;
  std::uint64_t token = 0;
  std::uint32_t channels = 0;
};

Session& session() {
  static Session* const only = [] {
    pthread_atfork([] { session().mutex.lock(); }, [] { session().mutex.unlock(); },
                   [] {
                     session().daemon.reset();
                     session().mutex.unlock();
                   });
    return new Session;
  }();
  return *only;
}

Result<> start(Session& fresh) {
  VERBENA_TRY(settings, Settings::from_variables(Settings::environment()));
  VERBENA_TRY(client, control::Client::open_session(settings));
  fresh.daemon = std::move(client);
  fresh.token = std::uint64_t{os::random_number()} << 32 | os::random_number();
  return {};
}

Result<int> create_channel(int flags) {
  // First, so that fork takes the session's lock before the adapter's.
  VERBENA_CHECK(start_adapter());
  VERBENA_CHECK(check_faults("rdma_create_event_channel"));
  Session& ours = session();
  const std::scoped_lock lock{ours.mutex};
  if (!ours.daemon || ours.daemon->is_lost()) VERBENA_CHECK(start(ours));
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    return os::failed_to("make a channel");
  os::Descriptor near{ends[0]};
  const os::Descriptor far{ends[1]};
  const ChannelName name{.session = ours.token, .number = ++ours.channels};
  if (bind(near.get(), reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0)
    return os::failed_to("name a channel");
  VERBENA_CHECK(ours.daemon->open_channel(ours.channels, far.get()));
  fcntl(near.get(), F_SETFL, flags & O_NONBLOCK);
  set_suspect(near.get(), true);
  has_opened = true;
  return near.release();
}

// Commands

/// By the call of librdmacm that writes it.
std::string_view caller_of(std::uint32_t command) {
  constexpr std::array kCallers{
      "rdma_create_id",      "rdma_destroy_id",       "rdma_bind_addr",  "rdma_resolve_addr",
      "rdma_resolve_route",  "rdma_cm's route query", "rdma_connect",    "rdma_listen",
      "rdma_accept",         "rdma_reject",           "rdma_disconnect", "rdma_init_qp_attr",
      "rdma_get_cm_event",   "rdma_get_option",       "rdma_set_option", "rdma_notify",
      "rdma_join_multicast", "rdma_leave_multicast",  "rdma_migrate_id"};
  return command < kCallers.size() ? kCallers[command] : "an rdma_cm command";
}

/// A command as the daemon needs it: with no pointer into this process to follow.
class Command {
 public:
  Command(const rdma_ucm_cmd_hdr& header, const void* whole) : header_{header} {
    std::memcpy(bytes_.data(), whole, sizeof header + header.in);
  }

  static constexpr std::size_t kMaxBody = control::kMaxData - sizeof(rdma_ucm_cmd_hdr);

  Result<> send(int fd) {
    Session& ours = session();
    const std::scoped_lock lock{ours.mutex};
    VERBENA_TRY(channel, number_of(ours, fd));
    const int old_fd = header_.cmd == RDMA_USER_CM_CMD_MIGRATE_ID
                           ? static_cast<int>(body<rdma_ucm_migrate_id>().fd)
                           : -1;
    if (old_fd >= 0) {
      VERBENA_TRY(old_channel, number_of(ours, old_fd));
      body<rdma_ucm_migrate_id>().fd = old_channel;
    }
    if (header_.cmd == RDMA_USER_CM_CMD_SET_OPTION)
      VERBENA_CHECK(read_option(body<rdma_ucm_set_option>()));

    VERBENA_TRY(answer, ours.daemon->run_command(channel,
                                                 Bytes{bytes_}.first(sizeof header_ + header_.in)));
    const control::Reply& reply = answer.reply;
    if (reply.messages_lost > 0) {
      const std::scoped_lock counting{adapter().mutex()};
      adapter().count(Counter::fault_drops, reply.messages_lost);
    }
    if (reply.is_channel_empty) take_signal(fd);
    if (reply.is_old_channel_empty) take_signal(old_fd);
    if (reply.error != 0) return refuse(reply.error, "{}", reply.text.view());
    if (!reply.text.view().empty()) explain(reply.text.view());
    if (reply.stream.kind != control::StreamEvent::Kind::none) {
      answer.descriptors.resize(1);
      const Result<> handled =
          handle_stream_event(adapter(), reply.stream, std::move(answer.descriptors[0]));
      // An event that has been counted must be delivered. The end of the connection follows it.
      if (header_.cmd != RDMA_USER_CM_CMD_GET_EVENT) VERBENA_CHECK(handled);
      if (!handled) explain(handled.error().reason);
    }
    return store_response(reply.data.view());
  }

 private:
  template <class Body>
  Body& body() {
    return *reinterpret_cast<Body*>(&bytes_[sizeof header_]);
  }

  static Result<std::uint32_t> number_of(const Session& ours, int fd) {
    const auto name = name_of(fd);
    if (!name) return refuse(EBADF, "descriptor {} is not an event channel", fd);
    if (ours.daemon && name->session == ours.token) return static_cast<std::uint32_t>(name->number);
    return refuse(
        EACCES,
        "the channel belongs to the parent of this forked process, or to a daemon that has "
        "gone; create a new one");
  }

  static Result<> read_option(rdma_ucm_set_option& option) {
    const auto* const value = reinterpret_cast<const void*>(option.optval);
    VERBENA_CHECK(not_null(value));
    unsigned number = *static_cast<const std::uint8_t*>(value);
    if (option.optlen == sizeof number) std::memcpy(&number, value, sizeof number);
    option.optval = number;
    return {};
  }

  static void take_signal(int fd) {
    char signal = 0;
    recv(fd, &signal, 1, MSG_DONTWAIT);
  }

  Result<> store_response(Bytes response) {
    if (response.empty()) return {};
    // In all other commands that have a response, its address comes first.
    const std::uint64_t address = header_.cmd == RDMA_USER_CM_CMD_CREATE_ID
                                      ? body<rdma_ucm_create_id>().response
                                      : body<std::uint64_t>();
    if (address == 0) return refuse(EFAULT, "there is nowhere to put the response");
    std::memcpy(reinterpret_cast<void*>(address), response.data(),
                std::min<std::size_t>(response.size(), header_.out));
    return {};
  }

  rdma_ucm_cmd_hdr header_;
  alignas(std::uint64_t) std::array<std::uint8_t, control::kMaxData> bytes_{};
};

}  // namespace

int open_channel(int flags) {
  const Result<int> fd = run_verb([flags] { return create_channel(flags); });
  return fd ? *fd : (report("rdma_create_event_channel", fd.error()), -1);
}

bool is_in_use() { return has_opened; }

bool is_channel(int fd) {
  if (!may_be_channel(fd)) [[likely]]
    return false;
  if (name_of(fd)) return true;
  set_suspect(fd, false);
  return false;
}

void note_copy(int original, int copy) {
  if (may_be_channel(original)) set_suspect(copy, true);
}

ssize_t write_command(int fd, const void* command, std::size_t size) {
  rdma_ucm_cmd_hdr header{};
  if (size >= sizeof header) std::memcpy(&header, command, sizeof header);
  if (size < sizeof header + header.in || header.in > Command::kMaxBody) {
    return report("writing to an event channel", {EINVAL, "it is not a whole command"}), -1;
  }
  if (const auto allowed = check_faults(caller_of(header.cmd)); !allowed)
    return report(caller_of(header.cmd), allowed.error()), -1;
  const bool waits = header.cmd == RDMA_USER_CM_CMD_GET_EVENT;
  while (true) {
    char signal = 0;
    if (waits && recv(fd, &signal, 1, MSG_PEEK) < 0 && errno != EBADF) return -1;
    const Result<> result = run_verb([&] { return Command{header, command}.send(fd); });
    if (result) return static_cast<ssize_t>(size);
    if (result.error().code == EAGAIN) continue;  // Another thread has taken the event.
    // Another thread has closed the channel. Programs rely on a kernel leaving the waiter be.
    if (waits && result.error().code == EBADF) return pause();
    return report(caller_of(header.cmd), result.error()), -1;
  }
}

}  // namespace verbena::front::ucma

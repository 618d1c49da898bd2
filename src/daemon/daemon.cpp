#include "daemon/daemon.hpp"

#include <fcntl.h>
#include <malloc.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/stat.h>

#include <csignal>

#include "control/port_states.hpp"
#include "daemon/device_tree.hpp"
#include "daemon/event_loop.hpp"
#include "daemon/fabric.hpp"
#include "daemon/inventory.hpp"
#include "daemon/ucma/commands.hpp"
#include "os/clock.hpp"
#include "os/unix_socket.hpp"

namespace verbena {
namespace {

using control::Ask;
using control::Reply;
using control::Request;

/// Long enough that a script's programs, run one after another, share one daemon.
constexpr Duration kLinger = 1s;

struct Connection : Watched {
  using Watched::Watched;
  pid_t pid = 0;
  Inventory::Devices devices;
  std::optional<Slot> slot;
  std::set<WirePorts::Lease> leases;
  std::optional<ucma::Session> session;
};

class Daemon {
 public:
  Daemon(os::Descriptor epoll, os::Descriptor wire_epoll, os::Descriptor listener,
         os::Descriptor signals, os::Descriptor interface_news)
      : loop_{std::move(epoll)},
        wire_{loop_, std::move(wire_epoll),
              [this](const cm::Message& message) { switchboard_.handle(message); }},
        inventory_{loop_, std::move(interface_news), [this] { follow_devices(); }},
        listener_{loop_, std::move(listener), [this] { accept_one(); }},
        signals_{loop_, std::move(signals), [this] { is_stopping_ = true; }} {}

  void run() {
    Instant leaves_at = kNever;
    bool was_busy = false;  // A burst of connections leaves much memory behind in time-wait.
    while (!is_stopping_ && os::now() < leaves_at) {
      const bool is_needed = !connections_.empty() || !tree_readers_.empty();
      leaves_at = is_needed ? kNever : std::min(leaves_at, os::now() + kLinger);
      loop_.run_once(std::min(leaves_at, switchboard_.next_deadline()));
      switchboard_.settle();
      if (std::exchange(was_busy, switchboard_.has_connections()) && !was_busy) malloc_trim(0);
      if (!connections_.empty()) leaves_at = kNever;
    }
  }

 private:
  void follow_devices() {
    fabric_.announce_news();
    for (auto& [fd, connection] : connections_) {
      if (connection.session) switchboard_.follow_devices(*connection.session);
    }
  }

  void accept_one() {
    os::Descriptor socket{
        accept4(listener_.fd.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK)};
    const auto client = os::peer_credentials(socket.get());
    if (!client || client->uid != geteuid()) return;
    const int fd = socket.get();
    connections_.try_emplace(fd, loop_, std::move(socket), [this, fd] { serve(fd); })
        .first->second.pid = client->pid;
  }

  void serve(int fd) {
    Connection& connection = connections_.at(fd);
    Request request;
    auto received = os::receive_message(fd, bytes_of(request));
    if (received) {
      Result<Answer> answer = refuse(EPROTO, "the request is of another version");
      if (request.version == control::kVersion && received->size == sizeof request) {
        answer = respond(connection, request, received->descriptors);
      }
      if (!answer) answer = Answer{control::refusal(answer.error()), {}};
      std::vector<std::uint8_t>& message = answer->attachment;
      message.insert(message.begin(), bytes_of(answer->reply).begin(),
                     bytes_of(answer->reply).end());
      if (os::send_message(fd, message, answer->descriptors)) return;
    }
    if (connection.slot) fabric_.leave(*connection.slot);
    while (connection.session && !connection.session->channels.empty()) {
      ucma::close_channel(switchboard_, *connection.session,
                          connection.session->channels.begin()->first);
    }
    connections_.erase(fd);
  }

  Result<Answer> respond(Connection& connection, const Request& request,
                         std::vector<os::Descriptor>& descriptors) {
    if (request.ask == Ask::find_tree) return find_tree(connection, request);
    if (connection.slot) return respond_to_member(connection, request);
    if (connection.session) return respond_in_session(*connection.session, request, descriptors);
    if (request.ask != Ask::open_session && (request.ask != Ask::join || descriptors.size() != 2))
      return refuse(EPROTO, "join the fabric first");
    VERBENA_TRY(devices, inventory_.find(request.text.view()));
    connection.devices = devices;
    if (request.ask == Ask::open_session) {
      connection.session.emplace().ports = *devices;
      return Answer{};
    }
    return fabric_.join({std::move(descriptors[0]), std::move(descriptors[1])}).map([&](Slot slot) {
      connection.slot = slot;
      return Answer{{.number = slot}, {}};
    });
  }

  Result<Answer> respond_in_session(ucma::Session& session, const Request& request,
                                    std::vector<os::Descriptor>& descriptors) {
    const std::uint32_t channel = request.number;
    if (request.ask == Ask::run_command)
      return ucma::run_command(switchboard_, session, channel, request.data.view());
    if (request.ask != Ask::open_channel || descriptors.size() != 1)
      return refuse(EPROTO, "the request is not one for a session");
    session.channels.try_emplace(
        channel, loop_, std::move(descriptors[0]),
        [this, &session, channel] { ucma::close_channel(switchboard_, session, channel); });
    return Answer{};
  }

  Result<Answer> lend_socket(Connection& connection, const LocalAddress& address) {
    VERBENA_TRY(lease, wire_.lease(address));
    VERBENA_TRY(socket, lease->socket_for(*connection.slot));
    connection.leases.insert(lease);
    return Answer{{}, {socket}};
  }

  Result<Answer> respond_to_member(Connection& connection, const Request& request) {
    const Slot slot = *connection.slot;
    const std::string set{request.text.view()};
    switch (request.ask) {
      case Ask::find_process:
        if (const MailboxAccess* found = fabric_.find(static_cast<Slot>(request.number))) {
          return Answer{{}, {found->file.get(), found->doorbell.get()}};
        }
        return refuse(ENOENT, "no process has slot {}", request.number);
      case Ask::describe_ports:
        return Answer{.attachment = control::write_port_states(*connection.devices)};
      case Ask::borrow_socket:
        return lend_socket(connection, {request.address, request.number});
      case Ask::enlist:
        VERBENA_CHECK(fabric_.enlist(slot, set, static_cast<control::Condition>(request.number)));
        return Answer{};
      case Ask::withdraw:
        fabric_.withdraw(slot, set);
        return Answer{};
      case Ask::list_members:
        return Answer{{.members = fabric_.members(set)}, {}};
      default:
        return refuse(EPROTO, "the request is not one that a member can make");
    }
  }

  /// The asker hangs up at once, since a shell would trip over a descriptor of ours. So the daemon
  /// watches the process itself, to know how long the tree is needed.
  Result<Answer> find_tree(const Connection& connection, const Request& request) {
    auto root = inventory_.find(request.text.view()).and_then([this](const auto& ports) {
      return trees_.find(*ports);
    });
    VERBENA_CHECK(root);
    const pid_t pid = connection.pid;
    if (os::Descriptor process{static_cast<int>(syscall(SYS_pidfd_open, pid, 0))}) {
      tree_readers_.try_emplace(pid, loop_, std::move(process),
                                [this, pid] { tree_readers_.erase(pid); });
    }
    return Answer{{.text = {*root}}, {}};
  }

  EventLoop loop_;
  WirePorts wire_;
  ucma::Switchboard switchboard_{loop_, wire_};
  Inventory inventory_;
  DeviceTrees trees_;
  Watched listener_;
  Watched signals_;
  Fabric fabric_;
  std::map<int, Connection> connections_;
  std::map<pid_t, Watched> tree_readers_;
  bool is_stopping_ = false;
};

/// Lets go of all that came from the program that started us. A pipe held open here would keep
/// whoever reads that program's output waiting.
Result<os::Descriptor> leave_starter() {
  int is_listening = 0;
  socklen_t size = sizeof is_listening;
  if (getsockopt(STDIN_FILENO, SOL_SOCKET, SO_ACCEPTCONN, &is_listening, &size) != 0 ||
      is_listening == 0) {
    return refuse(ENOTSOCK, "the daemon starts by itself when a program needs it; use verbena run");
  }
  closefrom(STDERR_FILENO + 1);
  os::Descriptor listener{fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1)};
  const int null = open("/dev/null", O_RDWR);
  for (const int standard : {STDIN_FILENO, STDOUT_FILENO, STDERR_FILENO}) dup2(null, standard);
  if (chdir("/") != 0) return os::failed_to("leave the working folder");
  umask(S_IWGRP | S_IWOTH);

  rlimit descriptors{};
  getrlimit(RLIMIT_NOFILE, &descriptors);
  descriptors.rlim_cur = descriptors.rlim_max;
  setrlimit(RLIMIT_NOFILE, &descriptors);
  return listener;
}

Result<os::Descriptor> catch_ending_signals() {
  sigset_t ending;
  sigemptyset(&ending);
  for (const int signal : {SIGTERM, SIGINT, SIGHUP}) sigaddset(&ending, signal);
  sigprocmask(SIG_SETMASK, &ending, nullptr);
  return os::adopt(signalfd(-1, &ending, SFD_CLOEXEC), "watch for signals");
}

}  // namespace

Result<> run_daemon() {
  VERBENA_TRY(listener, leave_starter());
  VERBENA_TRY(signals, catch_ending_signals());
  VERBENA_TRY(epoll, os::make_epoll());
  VERBENA_TRY(wire_epoll, os::make_epoll());
  VERBENA_TRY(interface_news, os::watch_interfaces());
  Daemon{std::move(epoll), std::move(wire_epoll), std::move(listener), std::move(signals),
         std::move(interface_news)}
      .run();
  return {};
}

}  // namespace verbena

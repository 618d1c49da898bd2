#include "fabric/daemon/daemon.hpp"

#include <malloc.h>

#include "fabric/daemon/ucma/commands.hpp"
#include "os/clock.hpp"
#include "os/unix_socket.hpp"

namespace verbena {
namespace {

/// Long enough that a script's programs, run one after another, share one daemon.
constexpr Duration kLinger = 1s;
/// For a program that keeps a counter's file open and reads it again.
constexpr Duration kBetweenCounterUpdates = 20ms;

}  // namespace

Daemon::Daemon(os::Descriptor epoll, os::Descriptor wire_epoll, os::Descriptor listener,
               os::Descriptor signals, os::Descriptor interface_news)
    : loop_{std::move(epoll)},
      wire_{loop_, std::move(wire_epoll),
            [this](const cm::Message& message) { switchboard_.handle_message(message); }},
      inventory_{loop_, std::move(interface_news), [this] { follow_devices(); }},
      listener_{loop_, std::move(listener), [this] { accept_one(); }},
      signals_{loop_, std::move(signals), [this] { is_stopping_ = true; }} {}

/// Peers on other machines are told that their connections have ended.
Daemon::~Daemon() {
  while (!connections_.empty()) hang_up(connections_.begin()->first);
  switchboard_.settle();
}

void Daemon::run() {
  Instant leaves_at = kNever;
  Instant counters_due;
  bool was_busy = false;  // A burst of connections leaves much memory behind in time-wait.
  while (!is_stopping_ && os::now() < leaves_at) {
    const bool is_needed = !connections_.empty() || !tree_readers_.empty();
    leaves_at = is_needed ? kNever : std::min(leaves_at, os::now() + kLinger);
    const bool shows_counters = std::ranges::any_of(
        tree_readers_, [](const auto& each) { return each.second.reads_counters; });
    if (shows_counters && os::now() >= counters_due) {
      trees_.show(fabric_.counters());
      counters_due = os::now() + kBetweenCounterUpdates;
    }

    step(std::min(leaves_at, shows_counters ? counters_due : kNever));
    if (std::exchange(was_busy, switchboard_.has_connections()) && !was_busy) malloc_trim(0);
    if (!connections_.empty()) leaves_at = kNever;
  }
}

void Daemon::step(Instant deadline) {
  loop_.run_once(std::min(deadline, switchboard_.next_deadline()));
  switchboard_.settle();
}

void Daemon::accept_one() {
  os::Descriptor socket = loop_.accept(listener_.fd);
  const auto client = os::peer_credentials(socket.get());
  if (!client || client->uid != geteuid()) return;
  const int fd = socket.get();
  connections_.try_emplace(fd, loop_, std::move(socket), [this, fd] { serve(fd); })
      .first->second.pid = client->pid;
}

void Daemon::serve(int fd) {
  Request request;
  auto received = os::receive_message(fd, bytes_of(request));
  if (!received) return hang_up(fd);

  Result<Answer> answer = refuse(EPROTO, "the request is of another version");
  if (request.version == control::kVersion && received->size == sizeof request)
    answer = respond(connections_.at(fd), request, received->descriptors);
  if (!answer) answer = Answer{control::refusal(answer.error())};
  std::vector<std::uint8_t>& message = answer->attachment;
  message.insert(message.begin(), bytes_of(answer->reply).begin(), bytes_of(answer->reply).end());
  if (!os::send_message(fd, message, answer->descriptors)) hang_up(fd);
}

void Daemon::hang_up(int fd) {
  Connection& connection = connections_.at(fd);
  if (connection.slot) fabric_.leave(*connection.slot);
  while (connection.session && !connection.session->channels.empty()) {
    ucma::close_channel(switchboard_, *connection.session,
                        connection.session->channels.begin()->first);
  }
  connections_.erase(fd);
}

void Daemon::follow_devices() {
  fabric_.request_reload();
  for (auto& [fd, connection] : connections_) {
    if (connection.session) switchboard_.follow_devices(*connection.session);
  }
}

}  // namespace verbena

#pragma once

#include "fabric/daemon/captures.hpp"
#include "fabric/daemon/device_tree.hpp"
#include "fabric/daemon/fabric.hpp"
#include "fabric/daemon/inventory.hpp"
#include "fabric/daemon/ucma/switchboard.hpp"

namespace verbena {

/// What stands where the kernel would, for one fabric. It has one thread.
class Daemon {
 public:
  Daemon(os::Descriptor epoll, os::Descriptor wire_epoll, os::Descriptor listener,
         os::Descriptor signals, os::Descriptor interface_news);
  Daemon(const Daemon&) = delete;
  Daemon& operator=(const Daemon&) = delete;
  ~Daemon();

  /// Returns when nobody has needed it for a moment.
  void run();
  /// Handles one event, or returns at the deadline.
  void step(Instant deadline);

 private:
  using Request = control::Request;
  using Descriptors = std::vector<os::Descriptor>;

  struct Connection : Watched {
    using Watched::Watched;

    pid_t pid = 0;
    Inventory::Devices devices;
    faults::Rules rules;
    std::shared_ptr<capture::File> capture;
    // It becomes a member of the fabric, or a session of the connection manager, or neither.
    std::optional<Slot> slot;
    std::set<WirePorts::Lease> leases;
    std::optional<ucma::Session> session;
  };
  /// A process that has looked at a device tree.
  struct TreeReader : Watched {
    using Watched::Watched;
    bool reads_counters = false;
  };

  // daemon.cpp
  void accept_one();
  void serve(int fd);
  void hang_up(int fd);
  void follow_devices();

  // requests.cpp
  Result<Answer> respond(Connection& connection, const Request& request, Descriptors& descriptors);
  Result<Answer> respond_to_member(Connection& connection, const Request& request);
  Result<Answer> respond_in_session(ucma::Session& session, const Request& request,
                                    Descriptors& descriptors);
  Result<Inventory::Devices> find_devices(const Connection& connection, const Request& request);
  Result<Answer> admit(Connection& connection, const Request& request, Descriptors& descriptors);
  Result<Answer> find_tree(const Connection& connection, const Request& request);
  Result<Answer> open_capture(Connection& connection, Descriptors& descriptors);
  Result<Answer> add_faults(std::string_view written);
  void change_rules(const std::function<void(faults::Rules&)>& change);
  Answer survey();

  EventLoop loop_;
  WirePorts wire_;
  ucma::Switchboard switchboard_{loop_, wire_};
  Inventory inventory_;
  Captures captures_{loop_};
  DeviceTrees trees_;
  Watched listener_;
  Watched signals_;
  Fabric fabric_;
  faults::Rules live_rules_;
  std::uint32_t next_serial_ = faults::Rule::kFirstLive;
  std::map<int, Connection> connections_;
  std::map<pid_t, TreeReader> tree_readers_;
  bool is_stopping_ = false;
};

}  // namespace verbena

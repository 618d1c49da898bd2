#pragma once

#include <optional>

#include "adapter/device/attachment.hpp"
#include "adapter/device/engine_lock.hpp"
#include "adapter/device/progress_thread.hpp"
#include "lab/strict/sanitizer.hpp"

namespace verbena {

/// The adapter inside one process. One lock guards all of it: the program's threads do its work
/// when they post and poll, and the progress thread does the rest.
class Engine {
 public:
  /// Holds the lock, and tells the program what has happened before it lets go.
  class Hold {
   public:
    explicit Hold(Engine& engine) : engine_{engine} { engine_.lock_.lock(); }
    Hold(const Hold&) = delete;
    Hold& operator=(const Hold&) = delete;
    ~Hold();

   private:
    Engine& engine_;
  };

  Engine(Settings settings, std::vector<Port> ports);

  const Settings& settings() const { return settings_; }
  std::span<const Port> ports() const { return ports_; }

  // Without the lock.

  /// An open device keeps the process on the fabric, and hears if the fabric is lost.
  Result<> open_device(const Port& port, EventTarget& events);
  void close_device(EventTarget& events);
  /// Joins the fabric again after a fork or the loss of the daemon.
  Result<> ensure_attached(const Port& port);

  /// Whether each port's device is plugged in.
  std::vector<bool> find_present();
  /// Fails if a fault rule says that this call of a verb is to.
  Result<> check_call(std::string_view verb) {
    return has_call_rules_.load(std::memory_order_relaxed) ? judge_call(verb) : Result<>{};
  }
  /// Null unless the run is strict. Use it with the lock.
  Sanitizer* sanitizer() const { return sanitizer_.get(); }
  /// From then on, work that meets the hole fails, where it would crash the program.
  void before_unmap(const void* start, std::size_t length);
  /// Takes a step on behalf of a thread that found its CQ empty, unless another is doing so.
  void poll();
  /// Sends what peers are still owed, when the program exits with a device open.
  void finish();

  /// Acts on what the connection manager says of an iWARP queue pair's connection.
  Result<> handle(const control::StreamEvent& news, os::Descriptor socket);

  // The three parts of pthread_atfork. The child lets go of all that it shares with its parent.
  void before_fork();
  void after_fork_in_parent();
  void after_fork_in_child();

  // With the lock, apart from taking these two references.

  Dma& memory() { return memory_; }
  Notifier& notifier() { return notifier_; }
  /// Null if the process is not on the fabric.
  Attachment* attachment() { return is_lost_ ? nullptr : attachment_.get(); }
  Result<Attachment*> live_attachment();

  Result<> add(QueuePair& qp);
  void remove(QueuePair& qp);
  /// Fails for a queue pair inherited through fork, or left over from a lost daemon.
  Result<> check_live(const QueuePair& qp);
  Result<> modify(QueuePair& qp, const ibv_qp_attr& change, unsigned mask);
  /// Shows the requests from `first` on to the sanitizer and the fault rules.
  void note_posted(QueuePair& qp, std::uint64_t first) {
    if (sanitizer_) [[unlikely]]
      sanitizer_->on_post(qp, first);
    if (injector_.has(faults::Trigger::post)) [[unlikely]]
      judge_posts(qp, first);
  }
  /// Counts on the first port, for what belongs to none.
  void count(Counter counter, std::uint64_t amount = 1);
  /// Takes in what has come, as a card would have by now. Call it before a key is taken away.
  void catch_up();
  /// Sends what has been posted.
  void transmit(QueuePair& qp);
  /// The same, but a small request deep in a busy program's queue may wait for its next poll.
  void transmit_soon(QueuePair& qp);
  void arm(CompletionQueue& queue, bool solicited_only);

 private:
  friend class ProgressThread;

  Result<> attach(const Port& port);
  void detach();
  void flush_capture();
  Progress step(Instant now, bool is_spinning, Scheduler::Acks acks);
  void publish(Instant now);
  void prepare_for(ibv_qp_state next, QueuePair& qp);
  void send_owed_responses();
  Instant next_deadline() const;

  // upheavals.cpp: what the daemon's news and fault rules do to a running process.
  void lose_fabric();
  /// From the progress thread, without the lock.
  void serve_control_requests(control::ControlPage& control_page);
  void follow_ports(Attachment& attachment);
  faults::Rules follow_rules(Attachment& attachment);
  Result<> judge_call(std::string_view verb);
  void judge_posts(QueuePair& qp, std::uint64_t first);
  void strike_at_once(const faults::Rule& rule);
  void strike_fatally(QueuePair& qp, const faults::Rule& rule);
  void fail_device(const Port& port, std::string_view cause);
  void linger(std::span<QueuePair* const> closing);

  std::uint32_t polls() const { return polls_.load(std::memory_order_relaxed); }
  std::uint32_t calls() const { return polls() + posts_; }

  const Settings settings_;
  std::vector<Port> ports_;

  std::mutex lifecycle_;  ///< Taken before `lock_`, to attach and detach.
  EngineLock lock_;
  Dma memory_;
  Notifier notifier_;
  faults::Injector injector_;
  std::atomic<bool> has_call_rules_;
  std::unique_ptr<Sanitizer> sanitizer_;
  std::map<EventTarget*, const Port*> open_devices_;
  std::unique_ptr<Attachment> attachment_;
  std::optional<ProgressThread> service_;
  bool is_lost_ = false;

  std::atomic<std::uint32_t> polls_ = 0;  ///< Roughly: pollers race to count.
  std::atomic<bool> is_polling_ = false;
  std::atomic<bool> polls_in_vain_ = false;
  std::uint32_t posts_ = 0;
  std::uint32_t posts_held_ = 0;
  Instant last_worked_;
};

}  // namespace verbena

// Many threads do everything at once, as a seed decides. Also run under ThreadSanitizer.

#include <array>
#include <atomic>
#include <random>

#include "verbs/threads.hpp"

namespace verbs_test {
namespace {

/// What the threads of one run share. Any of them may poll any other's completion.
class SharedState {
 public:
  /// The wr_id of a request whose QP is destroyed under it, so that it need not complete.
  static constexpr std::uint64_t kAbandoned = ~0ULL;

  SharedState() {
    for (ibv_cq*& cq : cqs) cq = need(ibv_create_cq(device.context, 1024, nullptr, nullptr, 0));
  }

  std::uint64_t new_id() { return issued_++; }
  bool is_complete(std::uint64_t id) const { return times_seen_.at(id) > 0; }

  void poll(ibv_cq* cq) {
    std::array<ibv_wc, 4> completions{};
    const int found = ibv_poll_cq(cq, completions.size(), completions.data());
    ASSERT_GE(found, 0);
    for (const ibv_wc& completion : std::span{completions}.first(static_cast<std::size_t>(found))) {
      if (completion.wr_id == kAbandoned) continue;
      EXPECT_EQ(completion.status, IBV_WC_SUCCESS) << "request " << completion.wr_id;
      ++times_seen_.at(completion.wr_id);
    }
  }

  void expect_each_completed_once() {
    for (ibv_cq* const cq : cqs) poll(cq);
    for (std::uint64_t id = 0; id < times_seen_.size(); ++id)
      ASSERT_EQ(times_seen_[id], id < issued_ ? 1 : 0) << "request " << id;
  }

  const SharedDevice device;
  std::array<ibv_cq*, 2> cqs{};

 private:
  std::atomic<std::uint64_t> issued_ = 0;
  std::vector<std::atomic<int>> times_seen_ = std::vector<std::atomic<int>>(1 << 14);
};

/// One thread's two QPs, for a short life. Each of their queues has its own CQ or a shared one.
class RandomConnection {
 public:
  RandomConnection(SharedState& shared, std::mt19937& random)
      : shared_{shared},
        random_{random},
        a_{{.buffer_size = kLargest, .pd = shared.device.pd}},
        b_{{.buffer_size = kLargest, .pd = shared.device.pd}} {
    const bool shares = random_() % 4 != 0;
    for (Side* const side : {&a_, &b_}) {
      side->make_qp([&](ibv_qp_init_attr_ex& recipe) {
        for (ibv_cq** const cq : {&recipe.send_cq, &recipe.recv_cq}) {
          if (shares && random_() % 2 == 0) *cq = shared_.cqs.at(random_() % shared_.cqs.size());
          cqs_.push_back(*cq);
        }
      });
    }
    connect_sides(a_, b_);
  }

  /// Moves a few messages at once, each through memory that is registered for it alone.
  void move_batch() {
    std::vector<Transfer> transfers(1 + random_() % 8);
    for (Transfer& transfer : transfers) start(transfer);
    for (const Transfer& transfer : transfers) {
      for (const std::uint64_t id : transfer.ids) await(id);
      EXPECT_TRUE(is_filled(transfer.target(), transfer.ids[0])) << "request " << transfer.ids[0];
      need(ibv_dereg_mr(transfer.region));
    }
  }

  void leave_work_outstanding() {
    ibv_send_wr request = a_.request(IBV_WR_RDMA_READ);
    request.wr_id = SharedState::kAbandoned;
    for (auto left = random_() % 4; left > 0; --left)
      need(a_.post(request, {a_.sge({0, kLargest})}));
  }

 private:
  static constexpr std::uint32_t kLargest = 10'000;
  // Each ends in a completion where its bytes land, after which they may be read.
  static constexpr std::array kOpcodes{IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};

  struct Transfer {
    std::span<const std::uint8_t> target() const {
      return std::span{memory}.last(memory.size() / 2);
    }

    std::vector<std::uint8_t> memory;  ///< The source, and then the target.
    ibv_mr* region = nullptr;
    std::vector<std::uint64_t> ids;
  };

  void start(Transfer& transfer) {
    const std::uint32_t limit = random_() % 2 == 0 ? 64 : kLargest;
    const auto size = static_cast<std::uint32_t>(1 + random_() % limit);
    transfer.ids = {shared_.new_id()};
    transfer.memory.resize(2 * size);
    fill(std::span{transfer.memory}.first(size), transfer.ids[0]);
    transfer.region = need(ibv_reg_mr(a_.pd, transfer.memory.data(), 2 * size, kAllAccess));
    const ibv_sge source{reinterpret_cast<std::uintptr_t>(transfer.memory.data()), size,
                         transfer.region->lkey};
    const ibv_sge target{source.addr + size, size, source.lkey};

    const auto [requester, responder] =
        random_() % 2 == 0 ? std::pair{&a_, &b_} : std::pair{&b_, &a_};
    ibv_send_wr request = requester->request(kOpcodes.at(random_() % kOpcodes.size()));
    const bool is_read = request.opcode == IBV_WR_RDMA_READ;
    request.wr_id = transfer.ids[0];
    request.wr.rdma = {is_read ? source.addr : target.addr, transfer.region->rkey};
    if (!is_read)
      need(responder->post_receive({target}, transfer.ids.emplace_back(shared_.new_id())));
    need(requester->post(request, {is_read ? target : source}));
  }

  void await(std::uint64_t id) {
    const auto deadline = std::chrono::steady_clock::now() + 60s;
    while (!shared_.is_complete(id)) {
      for (ibv_cq* const cq : cqs_) shared_.poll(cq);
      if (std::chrono::steady_clock::now() > deadline)
        throw std::runtime_error{"request " + std::to_string(id) + " never completed"};
    }
  }

  SharedState& shared_;
  std::mt19937& random_;
  Side a_;
  Side b_;
  std::vector<ibv_cq*> cqs_;
};

void run_random_threads(std::size_t seed) {
  SharedState shared;
  run_threads(10, [&](std::size_t thread) {
    std::seed_seq seeds{seed, thread};
    std::mt19937 random{seeds};
    for (int round = 0; round < 10 && !testing::Test::HasFailure(); ++round) {
      RandomConnection connection{shared, random};
      for (auto left = 1 + random() % 4; left > 0; --left) connection.move_batch();
      connection.leave_work_outstanding();
    }
  });
  shared.expect_each_completed_once();
}

// SEED chooses another run. It fixes what each thread does, but not how the threads interleave.
TEST(Threads, ManyDoEverythingAtRandomOnTheirOwnAndSharedCqs) {
  const char* const wanted = std::getenv("SEED");
  const std::size_t first = wanted != nullptr ? std::stoul(wanted) : 1;
  for (std::size_t seed = first; seed < first + 2; ++seed) {
    run_random_threads(seed);
    ASSERT_FALSE(HasFailure()) << "with SEED=" << seed;
  }
}

}  // namespace
}  // namespace verbs_test

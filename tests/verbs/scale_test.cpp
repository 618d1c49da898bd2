// Many objects and many processes. scripts/bench times what is only counted here.

#include <sys/mman.h>

#include <list>

#include "verbs/crowd.hpp"
#include "verbs/process.hpp"

namespace verbs_test {
namespace {

TEST(Scale, ThousandsOfQpsAreSmallAndEachWorks) {
  Side side{{.depth = 1}};
  [[maybe_unused]] const std::size_t before = resident_bytes();
  const std::vector<ibv_qp*> qps = make_connected_qps(side, kManyQps);
#ifndef __SANITIZE_ADDRESS__
  EXPECT_LE(resident_bytes(), before + kManyQps * 4096);
#endif
  for (std::size_t index = 0; index < kManyQps; ++index) {
    side.qp = qps[index];
    ASSERT_EQ(side.run(side.request(IBV_WR_RDMA_WRITE, kManyQps + index), {side.sge({index, 1})}),
              IBV_WC_SUCCESS);
  }
  EXPECT_TRUE(std::ranges::equal(side.bytes({0, kManyQps}), side.bytes({kManyQps, kManyQps})));
}

TEST(Scale, EachOfManyRegionsOpensItsOwnByte) {
  Pair pair;
  auto& [a, b] = pair.connect();
  const std::vector<ibv_mr*> regions = make_regions(b, kManyRegions);
  for (std::size_t index = 0; index < kManyRegions; index += 997) {
    a.peer.rkey = regions[index]->rkey;
    ASSERT_EQ(a.run(a.request(IBV_WR_RDMA_WRITE, index), {a.sge({index, 1})}), IBV_WC_SUCCESS);
    ASSERT_TRUE(pair.same_bytes({index, 1}));
  }
  EXPECT_EQ(a.run(a.request(IBV_WR_RDMA_WRITE), {a.sge({0, 1})}), IBV_WC_REM_ACCESS_ERR);
}

TEST(Scale, RegisteringAGibibyteTouchesAtMostOnePage) {
  constexpr std::size_t kSize = 1 << 30;
  const Side side;
  for (const int sharing : {MAP_PRIVATE, MAP_SHARED}) {
    void* const memory = mmap(nullptr, kSize, PROT_READ | PROT_WRITE,
                              sharing | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    madvise(memory, kSize, MADV_NOHUGEPAGE);
    ibv_mr* const region = need(ibv_reg_mr(side.pd, memory, kSize, kAllAccess));
    std::vector<std::uint8_t> is_resident(kSize / static_cast<std::size_t>(getpagesize()));
    need(mincore(memory, kSize, is_resident.data()));
    EXPECT_LE(std::ranges::count(is_resident, 1), 1);
    need(ibv_dereg_mr(region));
    munmap(memory, kSize);
  }
}

constexpr std::size_t kProcesses = 32;
using Addresses = std::array<Address, kProcesses>;

/// In each round it sends to everyone, itself included, and polls until it has heard from them.
void talk_to_all(const Line& line, std::size_t self) {
  constexpr std::uint32_t kSize = 2000;
  // On the wire, a peer that waits for a CPU costs retries, and the machine may be busy.
  Side side{{.timeout = static_cast<std::uint8_t>(is_on_wire() ? 18 : 14)}};
  const std::vector<ibv_qp*> qps = make_qps(side, kProcesses);
  Addresses addresses{};
  for (std::size_t other = 0; other < kProcesses; ++other) {
    side.qp = qps[other];
    addresses[other] = side.address();
  }
  line.exchange(addresses);
  addresses = line.exchange(addresses);
  for (std::size_t other = 0; other < kProcesses; ++other) {
    side.qp = qps[other];
    side.connect(addresses[other]);
  }
  line.meet();  // This one is ready.
  line.meet();  // All are.

  for (std::size_t round = 0; round < 20; ++round) {
    fill(side.bytes({kProcesses * kSize, kSize}), round * kProcesses + self);
    for (std::size_t other = 0; other < kProcesses; ++other) {
      side.qp = qps[other];
      need(side.post_receive({side.sge({other * kSize, kSize})}));
      need(side.post(IBV_WR_SEND, {kProcesses * kSize, kSize}));
    }
    for (std::size_t done = 0; done < 2 * kProcesses; ++done)
      ASSERT_EQ(side.await().status, IBV_WC_SUCCESS);
    for (std::size_t other = 0; other < kProcesses; ++other)
      ASSERT_TRUE(is_filled(side.bytes({other * kSize, kSize}), round * kProcesses + other));
  }
}

TEST(Scale, ThirtyTwoPollingProcessesTalkAllToAll) {
  std::list<Child> children;
  for (std::size_t self = 0; self < kProcesses; ++self)
    children.emplace_back([self](const Line& line) { talk_to_all(line, self); });

  std::array<Addresses, kProcesses> peers_of{};
  for (std::size_t self = 0; const Child& child : children) {
    const Addresses own = child->exchange(Addresses{});
    for (std::size_t other = 0; other < kProcesses; ++other) peers_of[other][self] = own[other];
    ++self;
  }
  for (std::size_t self = 0; const Child& child : children) child->exchange(peers_of[self++]);
  for (int meeting = 0; meeting < 2; ++meeting) {
    for (const Child& child : children) child->meet();
  }
}

TEST(Scale, ABurstGoesOutAlthoughItsProgramStopsPolling) {
  constexpr std::uint32_t kWrites = 20;
  const Child target{[](const Line& line) {
    Side side{{.depth = kWrites}};
    line.connect(side);
    for (std::uint32_t done = 0; done < kWrites; ++done) need(side.post_receive({}));
    for (std::uint32_t done = 0; done < kWrites; ++done) EXPECT_EQ(side.await().imm_data, done);
    line.meet();
  }};
  Side side{{.depth = kWrites}};
  target->connect(side);
  for (int i = 0; i < 20; ++i) {  // Until it counts as a polling program.
    ASSERT_EQ(side.run(side.request(IBV_WR_RDMA_READ), {side.sge({0, 8})}), IBV_WC_SUCCESS);
    ASSERT_TRUE(side.stays_quiet());
  }
  ibv_send_wr request = side.request(IBV_WR_RDMA_WRITE_WITH_IMM);
  for (; request.imm_data < kWrites; ++request.imm_data) need(side.post(request, {}));
  target->meet();
}

}  // namespace
}  // namespace verbs_test

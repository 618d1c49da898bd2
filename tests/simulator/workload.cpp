#include "simulator/workload.hpp"

#include <deque>

#include "simulator/endpoint.hpp"
#include "verbs/names.hpp"

namespace verbena::sim {
namespace {

constexpr unsigned kRequests = 48;
constexpr std::uint32_t kMaxMessage = 12 * KiB;

// Each endpoint's buffer. The peer may change only the first three areas.
constexpr Range kWords{0, 32};                     // Atomics.
constexpr Range kWritten{32, 16 * KiB};            // Writes.
constexpr Range kShared{17 * KiB, 16 * KiB};       // Reads, and writes behind a fence.
constexpr Range kSource{33 * KiB, 16 * KiB};       // What it sends and writes.
constexpr std::uint32_t kLandingStart = 49 * KiB;  // One place for each receive, read and atomic.
constexpr std::uint32_t kBufferSize = kLandingStart + 2 * kRequests * kMaxMessage;

using Data = std::vector<std::uint8_t>;

std::uint32_t between(Random& random, std::uint32_t least, std::uint32_t most) {
  return std::uniform_int_distribution{least, most}(random);
}

template <class T>
T one_of(Random& random, std::initializer_list<T> choices) {
  return choices.begin()[random() % choices.size()];
}

/// One endpoint's requests, and what the model says that they must do.
class Flow {
 public:
  Flow(Pair& network, Endpoint& from, Endpoint& to, Data& from_model, Data& to_model)
      : network_{network},
        random_{network.random},
        from_{from},
        to_{to},
        from_model_{from_model},
        to_model_{to_model} {}

  bool is_done() const { return posted_ == kRequests && sends_.empty() && receives_.empty(); }

  /// Posts a few requests, and receives for some of the messages that wait for one.
  Result<> act() {
    for (unsigned burst = between(random_, 0, 6);
         burst > 0 && posted_ < kRequests && slots_ < from_.settings.queue_depth; --burst) {
      VERBENA_CHECK(post_one());
    }
    while (receives_posted_ < std::min<std::size_t>(receives_.size(), to_.settings.queue_depth) &&
           network_.chance(0.7)) {
      const Expected& next = receives_[receives_posted_++];
      VERBENA_CHECK(to_.post_receive(split(to_, next.landing), next.wr_id));
    }
    return {};
  }

  Result<> check_send(const ibv_wc& completion) {
    VERBENA_TRY(expected, take(sends_, from_, from_model_, completion));
    slots_ -= expected.slots;
    return {};
  }

  Result<> check_receive(const ibv_wc& completion) {
    VERBENA_TRY(expected, take(receives_, to_, to_model_, completion));
    --receives_posted_;
    const bool has_immediate = (completion.wc_flags & IBV_WC_WITH_IMM) != 0;
    if (completion.byte_len != expected.size || has_immediate != expected.has_immediate ||
        (has_immediate && completion.imm_data != expected.wr_id)) {
      return refuse(EIO, "receive {} has the wrong length or immediate data", expected.wr_id);
    }
    return {};
  }

 private:
  struct Expected {
    std::uint64_t wr_id;
    ibv_wc_opcode opcode;
    Range landing;  ///< Must hold what the model holds by the time of the completion.
    std::uint32_t size = 0;
    bool has_immediate = false;
    std::uint32_t slots = 0;
  };

  static Result<Expected> take(std::deque<Expected>& queue, Endpoint& end, const Data& model,
                               const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS)
      return refuse(EIO, "request {} ended in {}", completion.wr_id, name(completion.status));
    if (queue.empty() || queue[0].wr_id != completion.wr_id ||
        queue[0].opcode != completion.opcode) {
      return refuse(EIO, "request {} completed twice or out of order", completion.wr_id);
    }
    const Expected expected = queue[0];
    queue.pop_front();
    if (!std::ranges::equal(end.bytes(expected.landing),
                            Bytes{model}.subspan(expected.landing.offset, expected.landing.size))) {
      return refuse(EIO, "request {} completed with the wrong bytes", expected.wr_id);
    }
    return expected;
  }

  std::vector<ibv_sge> split(const Endpoint& end, Range range) {
    std::vector<ibv_sge> pieces;
    for (unsigned cuts = between(random_, 0, 3); cuts > 0; --cuts) {
      const std::uint32_t size = between(random_, 0, range.size);
      pieces.push_back(end.sge({range.offset, size}));
      range = {range.offset + size, range.size - size};
    }
    pieces.push_back(end.sge(range));
    return pieces;
  }

  Range somewhere_in(Range area, std::uint32_t size) {
    return {area.offset + between(random_, 0, area.size - size), size};
  }

  std::uint32_t pick_size() {
    const std::uint32_t mtu = mtu_bytes(from_.settings.mtu);
    return one_of(random_, {0U, between(random_, 1, 128), mtu, mtu + 1, 2 * mtu, 3 * mtu - 1,
                            between(random_, 1, kMaxMessage)});
  }

  static void copy(const Data& from, Range source, Data& to, std::uint32_t offset) {
    std::copy_n(from.begin() + source.offset, source.size, to.begin() + offset);
  }

  /// Applies an atomic to the model, with a comparison that matches half the time.
  void model_atomic(ibv_send_wr& request, Range word, Range landing) {
    copy(to_model_, word, from_model_, landing.offset);
    std::uint64_t value = 0;
    std::memcpy(&value, &to_model_[word.offset], sizeof value);
    auto& [address, compare_add, swap, rkey] = request.wr.atomic;
    compare_add = network_.chance(0.5) ? value : random_();
    swap = random_();
    value = request.opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? value + compare_add
            : value == compare_add                        ? swap
                                                          : value;
    std::memcpy(&to_model_[word.offset], &value, sizeof value);
  }

  Result<> post_one() {
    const auto opcode =
        one_of(random_, {IBV_WR_SEND, IBV_WR_SEND_WITH_IMM, IBV_WR_RDMA_WRITE,
                         IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ, IBV_WR_RDMA_READ,
                         IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_CMP_AND_SWP});
    const RequestTraits& traits = kRequestTraits[opcode];
    const std::uint32_t size = traits.is_word ? 8 : pick_size();
    const std::uint32_t id = posted_++;
    const bool is_send = traits.completes_as == IBV_WC_SEND;
    const bool is_fenced = network_.chance(0.2);

    const Range local = traits.sends_data ? somewhere_in(kSource, size)
                                          : Range{kLandingStart + id * kMaxMessage, size};
    const Range remote =
        is_send          ? Range{kLandingStart + (kRequests + id) * kMaxMessage, size}
        : traits.is_word ? Range{kWords.offset + 8 * between(random_, 0, 3), 8}
                         : somewhere_in(traits.is_answered || is_fenced ? kShared : kWritten, size);
    ibv_send_wr request = from_.request(opcode, remote.offset);
    if (traits.sends_data) {
      copy(from_model_, local, to_model_, remote.offset);
    } else if (traits.is_word) {
      model_atomic(request, remote, local);
    } else {
      copy(to_model_, remote, from_model_, local.offset);
    }

    ++unsignaled_;
    ++slots_;
    const bool is_signaled =
        network_.chance(0.5) || posted_ == kRequests || slots_ == from_.settings.queue_depth;
    request.wr_id = request.imm_data = id;
    request.send_flags = (is_signaled ? IBV_SEND_SIGNALED : 0) | (is_fenced ? IBV_SEND_FENCE : 0) |
                         (size <= 128 && network_.chance(0.5) ? IBV_SEND_INLINE : 0);
    if (is_signaled) {
      sends_.push_back({.wr_id = id,
                        .opcode = traits.completes_as,
                        .landing = local,
                        .slots = std::exchange(unsignaled_, 0)});
    }
    if (traits.takes_receive) {
      receives_.push_back({id, is_send ? IBV_WC_RECV : IBV_WC_RECV_RDMA_WITH_IMM,
                           is_send ? remote : Range{}, size, opcode != IBV_WR_SEND});
    }
    return from_.post(request, split(from_, local));
  }

  Pair& network_;
  Random& random_;
  Endpoint& from_;
  Endpoint& to_;
  Data& from_model_;
  Data& to_model_;
  std::uint32_t posted_ = 0;
  std::uint32_t slots_ = 0;
  std::uint32_t unsignaled_ = 0;
  std::deque<Expected> sends_;
  std::deque<Expected> receives_;
  std::size_t receives_posted_ = 0;
};

Connection pick_connection(Random& random) {
  return {.mtu = static_cast<ibv_mtu>(between(random, IBV_MTU_256, IBV_MTU_4096)),
          .first_psn = one_of(
              random, {between(random, 0, kMax24Bits), kMax24Bits - between(random, 0, 200)}),
          .min_rnr_timer = static_cast<std::uint8_t>(between(random, 1, 14)),
          .read_depth = one_of<std::uint8_t>(random, {1, 2, 16, 100}),
          .queue_depth = one_of(random, {1U, 5U, 64U}),
          .buffer_size = kBufferSize};
}

LinkConditions pick_link(Random& random) {
  const auto share = [&] { return one_of(random, {0.0, 0.01, 0.05, 0.1}); };
  return {.loss = share(),
          .duplication = share(),
          .reordering = share(),
          .delay = one_of<Duration>(random, {1us, 50us, 2ms}),
          .traits = {.is_wire = one_of(random, {false, true}),
                     .train_bytes = one_of(random, {0U, 0U, 8 * KiB}),
                     .socket_bytes = one_of(random, {0U, 32 * KiB, 512 * KiB})}};
}

Result<> check_completions(Endpoint& end, Flow& outgoing, Flow& incoming) {
  for (const ibv_wc& completion : end.poll()) {
    VERBENA_CHECK((completion.opcode & IBV_WC_RECV) != 0 ? incoming.check_receive(completion)
                                                         : outgoing.check_send(completion));
  }
  return {};
}

}  // namespace

Result<Counters> run_random_workload(std::uint64_t seed) {
  Random random{seed};
  const Connection connection = pick_connection(random);
  Pair pair{connection, pick_link(random), seed};
  pair.a.host.port.congestion = pair.b.host.port.congestion =
      one_of(random, {Congestion::dcqcn, Congestion::dctcp, Congestion::timely});
  pair.connect();
  Data a_model = pair.a.buffer;
  Data b_model = pair.b.buffer;
  Flow forth{pair, pair.a, pair.b, a_model, b_model};
  Flow back{pair, pair.b, pair.a, b_model, a_model};

  for (unsigned round = 0; !forth.is_done() || !back.is_done(); ++round) {
    if (round == 100'000) return refuse(EIO, "the run does not end");
    VERBENA_CHECK(forth.act());
    VERBENA_CHECK(back.act());
    pair.run(pair.conditions.delay * between(random, 1, 4) + 100us);
    VERBENA_CHECK(check_completions(pair.a, forth, back));
    VERBENA_CHECK(check_completions(pair.b, back, forth));
  }
  // Stray duplicates that are still on their way must change nothing.
  if (!pair.run(10s)) return refuse(EIO, "the network does not come to rest");
  if (pair.a.buffer != a_model || pair.b.buffer != b_model)
    return refuse(EIO, "memory differs from the model");
  if (!pair.a.poll().empty() || !pair.b.poll().empty())
    return refuse(EIO, "there are completions to spare");
  return pair.a.host.counters += pair.b.host.counters;
}

}  // namespace verbena::sim

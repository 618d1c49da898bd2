#include "adapter/link/ring.hpp"

#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "os/shared_memory.hpp"

namespace verbena {
namespace {

/// Packets whose size, bytes and address vector all follow from their number.
class RingTest : public testing::Test {
 protected:
  RingTest() : source_(2 * GatherList::kMaxSize) {
    std::ranges::generate(source_,
                          [random = std::mt19937{1}]() mutable { return random() & 0xFF; });
  }

  Bytes payload(std::uint32_t number) const {
    constexpr std::array kSizes{0U, 8U, 100U, 101U, 4096U, 1U, 5000U, GatherList::kMaxSize, 8U};
    return Bytes{source_}.subspan(number % GatherList::kMaxSize, kSizes[number % kSizes.size()]);
  }

  void write(RingWriter& writer, std::uint32_t number) const {
    const AddressVector av{.flow_label = number / 5};
    wire::OutPacket packet{.header = {.opcode = 0x04, .psn = Psn{number}}, .av = &av, .mtu = 1024};
    packet.payload.append(payload(number));
    writer.write(packet);
    writer.publish();
  }

  bool read(RingReader& reader, std::uint32_t number) const {
    wire::Packet packet;
    while (reader.count_ready(1) == 0) std::this_thread::yield();
    if (reader.peek(packet) == RingReader::Found::address)
      return reader.pop(false), read(reader, number);
    const bool is_right =
        packet.header.psn == Psn{number} && packet.av->flow_label == number / 5 &&
        packet.size() == payload(number).size() &&
        std::memcmp(packet.payload.data(), payload(number).data(), packet.size()) == 0;
    reader.pop(false);
    reader.release();
    return is_right;
  }

  os::Mapped<Ring> ring_ = std::move(os::map<Ring>(-1).value());
  std::vector<std::uint8_t> source_;
};

TEST_F(RingTest, PacketsCrossBetweenThreadsWholeAndInOrder) {
  constexpr std::uint32_t kPackets = 30'000;
  const std::jthread writing{[this] {
    RingWriter writer{*ring_};
    for (std::uint32_t number = 0; number < kPackets; ++number) {
      while (!writer.has_room(false)) std::this_thread::yield();
      write(writer, number);
    }
  }};
  RingReader reader{*ring_};
  std::uint32_t right = 0;
  for (std::uint32_t number = 0; number < kPackets; ++number)
    right += read(reader, number) ? 1U : 0U;
  EXPECT_EQ(right, kPackets);
}

TEST_F(RingTest, AFullRingKeepsRoomForAcknowledgementsAndAsksToBeWoken) {
  RingWriter writer{*ring_};
  RingReader reader{*ring_};
  std::uint32_t written = 0;
  while (writer.has_room(false)) write(writer, written++);
  EXPECT_TRUE(writer.has_room(true));
  EXPECT_TRUE(reader.writer_waits());
  EXPECT_FALSE(reader.writer_waits());
  for (std::uint32_t number = 0; number < written; ++number) ASSERT_TRUE(read(reader, number));
  EXPECT_TRUE(writer.has_room(false));
}

TEST_F(RingTest, GarbageNeverPointsOutsideTheRing) {
  std::mt19937 random{3};
  RingReader reader{*ring_};
  const Bytes whole{reinterpret_cast<const std::uint8_t*>(ring_.get()), sizeof(Ring)};
  unsigned accepted = 0;
  for (std::uint32_t stamp = 1; stamp <= 100'000; ++stamp) {
    Ring::Cell& cell = ring_->cells[(stamp - 1) % Ring::kCells];
    cell.label = {static_cast<Ring::Cell::Kind>(random() % 3),
                  static_cast<std::uint8_t>(random() % 16), static_cast<std::uint16_t>(random()),
                  static_cast<std::uint32_t>(random() >> random() % 32)};
    cell.bytes[0] = random() % 32;
    cell.stamp = stamp;
    wire::Packet packet;
    const RingReader::Found found = reader.peek(packet);
    reader.pop(false);
    if (found != RingReader::Found::packet) continue;
    ++accepted;
    ASSERT_GE(packet.payload.data(), whole.data());
    ASSERT_LE(packet.payload.data() + packet.size(), whole.data() + whole.size());
  }
  EXPECT_GT(accepted, 100);
}

}  // namespace
}  // namespace verbena

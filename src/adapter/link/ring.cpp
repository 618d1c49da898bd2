#include "adapter/link/ring.hpp"

#include <bit>

namespace verbena {
namespace {

using Cell = Ring::Cell;

constexpr std::uint32_t kCellsForPacket = 2;  // Its address vector may need one too.
constexpr std::uint32_t kCellsKeptForSmall = 16;
/// A line takes about as long to come from another core as this many small packets take to handle.
constexpr std::uint32_t kCellsFetchedAhead = 6;
constexpr unsigned kMinMtuLog2 = 8;
constexpr unsigned kMaxMtuLog2 = 12;

constexpr bool fits_in_cell(std::uint32_t header_size, std::uint32_t payload_size) {
  return payload_size <= sizeof Cell::bytes - header_size;
}

}  // namespace

RingWriter::RingWriter(Ring& ring) : ring_{ring}, consumed_{ring.consumed}, written_{consumed_} {
  // Until the reader is past these, the whole bulk area counts as taken.
  while (written_ - consumed_ < Ring::kCells &&
         ring_.cells[written_ % Ring::kCells].stamp == written_ + 1) {
    ++written_;
  }
  published_ = written_;
}

bool RingWriter::fits(bool is_small) const {
  const std::uint32_t used = written_ - consumed_;
  if (used > Ring::kCells - kCellsForPacket - (is_small ? 0 : kCellsKeptForSmall)) return false;
  if (is_small || used == 0) return true;
  const std::uint32_t bulk_used = bulk_written_ - bulk_written_before_[consumed_ % Ring::kCells];
  return bulk_used <= Ring::kBulkBytes - GatherList::kMaxSize;
}

bool RingWriter::has_room(bool is_small) {
  if (fits(is_small)) [[likely]]
    return true;
  consumed_ = ring_.consumed.load(std::memory_order_acquire);
  if (fits(is_small)) return true;
  if (ring_.writer_waits.load(std::memory_order_relaxed) == 0) ring_.writer_waits = 1;
  return false;
}

Cell& RingWriter::take_cell() {
  bulk_written_before_[written_ % Ring::kCells] = bulk_written_;
  __builtin_prefetch(&ring_.cells[(written_ + kCellsFetchedAhead) % Ring::kCells], 1);
  return ring_.cells[written_++ % Ring::kCells];
}

void RingWriter::publish() {
  for (; published_ != written_; ++published_)
    ring_.cells[published_ % Ring::kCells].stamp.store(published_ + 1, std::memory_order_release);
}

void RingWriter::write(const wire::OutPacket& packet) {
  if (av_ != *packet.av) [[unlikely]] {
    av_ = *packet.av;
    Cell& cell = take_cell();
    cell.label = {.kind = Cell::Kind::av};
    std::memcpy(cell.bytes.data(), packet.av, sizeof(AddressVector));
  }

  Cell& cell = take_cell();
  const std::uint32_t header_size = packet.header.traits().header_size;
  const std::uint32_t size = packet.payload.size();
  const std::uint32_t bulk_offset = bulk_written_ % Ring::kBulkBytes;
  if (fits_in_cell(header_size, size)) {
    packet.payload.copy_to(MutableBytes{cell.bytes}.subspan(header_size));
  } else {
    packet.payload.copy_to(MutableBytes{ring_.bulk}.subspan(bulk_offset));
    bulk_written_ += (size + Ring::kLine - 1) / Ring::kLine * Ring::kLine;
  }
  wire::encode(packet.header, size, cell.bytes);
  cell.label = {.kind = packet.is_corrupt ? Cell::Kind::corrupt : Cell::Kind::packet,
                .mtu_log2 = static_cast<std::uint8_t>(std::countr_zero(packet.mtu)),
                .bulk_line = static_cast<std::uint16_t>(bulk_offset / Ring::kLine),
                .payload_size = size};
}

bool RingWriter::is_answered(std::uint32_t mark) const {
  return static_cast<std::int32_t>(ring_.answered.load(std::memory_order_acquire) - mark) >= 0;
}

RingReader::Found RingReader::peek(wire::Packet& packet) {
  for (unsigned avs = 0; has_pending(); ++avs) {
    const Cell& cell = ring_.cells[consumed_ % Ring::kCells];
    const Cell::Label label = cell.label;
    std::atomic_signal_fence(std::memory_order_acq_rel);  // The compiler must not read it again.
    if (label.kind == Cell::Kind::av && avs == 0) {
      std::memcpy(&av_, cell.bytes.data(), sizeof av_);
      pop();
      continue;
    }

    const std::uint32_t size = label.payload_size;
    const std::uint32_t bulk_offset = label.bulk_line * Ring::kLine;
    if (label.kind != Cell::Kind::packet || size > GatherList::kMaxSize ||
        bulk_offset >= Ring::kBulkBytes || label.mtu_log2 < kMinMtuLog2 ||
        label.mtu_log2 > kMaxMtuLog2 || !wire::parse_header(cell.bytes, packet.header) ||
        (size > 0 && !packet.header.traits().has_payload())) {
      return label.kind == Cell::Kind::corrupt ? Found::corrupt : Found::garbage;
    }
    const std::uint32_t header_size = packet.header.traits().header_size;
    const std::uint32_t mtu = 1U << label.mtu_log2;
    packet.payload = fits_in_cell(header_size, size) ? Bytes{cell.bytes}.subspan(header_size, size)
                                                     : Bytes{ring_.bulk}.subspan(bulk_offset, size);
    packet.av = &av_;
    packet.gso_size = size > mtu ? mtu : 0;
    return Found::packet;
  }
  return Found::nothing;
}

void RingReader::fetch_ahead() {
  if (static_cast<std::int32_t>(fetched_ - consumed_) < 0) fetched_ = consumed_;
  while (fetched_ != consumed_ + kCellsFetchedAhead)
    __builtin_prefetch(&ring_.cells[++fetched_ % Ring::kCells]);
}

bool RingReader::writer_waits() {
  return ring_.writer_waits.load(std::memory_order_relaxed) != 0 &&
         ring_.writer_waits.exchange(0) != 0;
}

}  // namespace verbena

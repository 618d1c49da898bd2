#include "lab/trace/comment_reader.hpp"

#include <unistd.h>

#include <utility>
#include <vector>

#include "base/text.hpp"
#include "lab/trace/printable.hpp"
#include "protocol/wire/packet.hpp"

namespace verbena::trace {
namespace {

constexpr int kPcapngVersion = 1;          // Classic files are version 2.
constexpr off_t kMaxBlockSize = 16 * MiB;  // libpcap's limit.
constexpr off_t kBlockHeadSize = 28;       // In front of the packet.
constexpr off_t kBlockTailSize = 4;        // Behind the options.
constexpr unsigned kOptionHeadSize = 4;
constexpr std::uint16_t kEndOfOptions = 0;
constexpr std::uint16_t kCommentOption = 1;
constexpr std::size_t kMaxCommentSize = 1000;

}  // namespace

CommentReader::CommentReader(pcap_t* capture)
    : file_{pcap_file(capture)},
      is_pcapng_{pcap_major_version(capture) == kPcapngVersion},
      is_swapped_{pcap_is_swapped(capture) == 1},
      position_{ftello(file_)} {
  // After a seek, glibc tracks the position and no longer asks the kernel for it.
  if (position_ >= 0) fseeko(file_, position_, SEEK_SET);
}

std::string CommentReader::take(std::uint32_t captured_size) {
  if (!is_pcapng_ || is_unseekable()) return {};
  const off_t previous_end = std::exchange(position_, ftello(file_));
  const off_t options_at = kBlockHeadSize + captured_size + wire::padding(captured_size);
  // An upper bound, since libpcap may have passed over other blocks on its way to this one.
  const off_t room = std::min(position_ - previous_end - options_at, kMaxBlockSize);
  if (room <= kBlockTailSize) return {};

  std::vector<std::uint8_t> buffer(static_cast<std::size_t>(room));
  if (pread(fileno(file_), buffer.data(), buffer.size(), position_ - room) != room) return {};
  const Bytes end = buffer;
  const off_t size = load<std::uint32_t>(end.last(kBlockTailSize)) - options_at;
  if (size <= kBlockTailSize || size > room) return {};
  return comments_in(
      end.first(end.size() - kBlockTailSize).last(static_cast<std::size_t>(size - kBlockTailSize)));
}

template <class Word>
Word CommentReader::load(Bytes bytes) const {
  std::array<std::uint8_t, sizeof(Word)> raw{};
  std::ranges::copy(bytes.first(raw.size()), raw.begin());
  if (is_swapped_) std::reverse(raw.begin(), raw.end());
  return std::bit_cast<Word>(raw);
}

std::string CommentReader::comments_in(Bytes options) const {
  std::string comments;
  while (options.size() >= kOptionHeadSize) {
    const auto code = load<std::uint16_t>(options);
    const auto size = load<std::uint16_t>(options.subspan(2));
    const Bytes value = options.subspan(kOptionHeadSize);
    const std::size_t padded_size = size + wire::padding(size);
    if (code == kEndOfOptions || padded_size > value.size()) break;
    if (code == kCommentOption)
      append_listed(comments, {reinterpret_cast<const char*>(value.data()), size}, "; ");
    options = value.subspan(padded_size);
  }
  if (comments.size() > kMaxCommentSize) comments = comments.substr(0, kMaxCommentSize) + "...";
  return printable(comments);
}

}  // namespace verbena::trace

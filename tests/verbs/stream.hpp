#pragma once

#include <array>

#include "verbs/side.hpp"

namespace verbs_test {

/// Numbered 8 B messages through one side, which may send them, receive them or both. It allocates
/// nothing and reads no clock. Each message of a window has its own place in the side's buffer.
class Stream {
 public:
  static constexpr std::uint32_t kWindow = 32;

  /// The side must be connected, and its queues as deep as a window.
  explicit Stream(Side& side)
      : side_{side},
        header_size_{side.options.type == IBV_QPT_UD ? kGrhSize : 0},
        outgoing_{side.sge({0, kMessageSize})},
        incoming_{side.sge({kWindow * kStride, header_size_ + kMessageSize})},
        send_{side.request(IBV_WR_SEND)} {
    send_.num_sge = 1;
    for (std::uint64_t place = 0; place < kWindow; ++place) post_receive(place);
  }

  /// The window before must have completed.
  void send_window() {
    for (std::uint32_t place = 0; place < kWindow; ++place, ++sent_) {
      std::memcpy(&side_.buffer[place * kStride], &sent_, kMessageSize);
      ibv_sge buffer = at(outgoing_, place);
      ibv_send_wr* refused = nullptr;
      send_.sg_list = &buffer;
      need(ibv_post_send(side_.qp, &send_, &refused));
    }
  }

  /// Polls the side's CQ for so many completions. It checks each message, and posts its receive
  /// again.
  void complete(std::uint32_t count) {
    while (count > 0) {
      const int most = static_cast<int>(std::min(count, kWindow));
      const int found = ibv_poll_cq(side_.cq, most, completions_.data());
      if (found < 0) throw std::runtime_error{"polling failed"};
      for (const ibv_wc& completion :
           std::span{completions_.data(), static_cast<std::size_t>(found)})
        handle(completion);
      count -= static_cast<std::uint32_t>(found);
    }
  }

 private:
  static constexpr std::uint32_t kMessageSize = sizeof(std::uint64_t);
  static constexpr std::size_t kStride = 64;

  static ibv_sge at(ibv_sge first, std::uint64_t place) {
    first.addr += place * kStride;
    return first;
  }

  void post_receive(std::uint64_t place) {
    ibv_sge buffer = at(incoming_, place);
    ibv_recv_wr request{.wr_id = place, .sg_list = &buffer, .num_sge = 1};
    ibv_recv_wr* refused = nullptr;
    need(ibv_post_recv(side_.qp, &request, &refused));
  }

  void handle(const ibv_wc& completion) {
    if (completion.status != IBV_WC_SUCCESS)
      throw std::runtime_error{ibv_wc_status_str(completion.status)};
    if (completion.opcode != IBV_WC_RECV) return;
    std::uint64_t number = 0;
    std::memcpy(&number, &side_.buffer[(kWindow + completion.wr_id) * kStride + header_size_],
                kMessageSize);
    if (number != received_++ || completion.byte_len != incoming_.length)
      throw std::runtime_error{"a message arrived with the wrong bytes"};
    post_receive(completion.wr_id);
  }

  Side& side_;
  const std::uint32_t header_size_;
  const ibv_sge outgoing_;
  const ibv_sge incoming_;
  ibv_send_wr send_;
  std::uint64_t sent_ = 0;
  std::uint64_t received_ = 0;
  std::array<ibv_wc, kWindow> completions_{};
};

}  // namespace verbs_test

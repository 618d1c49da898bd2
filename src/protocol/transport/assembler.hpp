#pragma once

#include "protocol/transport/roles.hpp"

namespace verbena {

/// Why a request cannot be carried out.
struct RequestError {
  enum class Kind : std::uint8_t { no_receive, invalid_request, access, operation };

  Kind kind;
  std::string reason;
  /// Set if the fault lies with the claimed receive request, which then completes with it.
  ibv_wc_status receive_status = IBV_WC_SUCCESS;
};

template <class T = void>
using RequestResult = tl::expected<T, RequestError>;

template <class... Args>
[[gnu::cold]] tl::unexpected<RequestError> invalid_request(fmt::format_string<Args...> format,
                                                           Args&&... arguments) {
  return tl::unexpected{RequestError{RequestError::Kind::invalid_request,
                                     vtext(format, fmt::make_format_args(arguments...))}};
}

[[gnu::cold]] inline tl::unexpected<RequestError> access_denied(Error& refusal) {
  return tl::unexpected{RequestError{RequestError::Kind::access, std::move(refusal.reason)}};
}

/// The authority with which a request from the peer reaches memory, if the queue pair allows it.
RequestResult<Accessor> remote_accessor(QpContext& qp, std::uint32_t srq_number, unsigned needs);

/// The completion of a message of `size` bytes that ends with this packet.
ibv_wc receive_completion(const QpContext& qp, const wire::Packet& packet, std::uint32_t size);

/// Puts the packets of sends and writes into memory, in order, for every connected service.
class Assembler {
 public:
  explicit Assembler(QpContext& qp) : qp_{qp} {}

  bool is_mid_message() const { return operation_ != wire::Operation::none; }

  /// Takes the next packet. If no receive is posted, nothing changes and it may be offered again.
  RequestResult<> place(const wire::Packet& packet);

  void abandon_message() { operation_ = wire::Operation::none; }

 private:
  RequestResult<> check_shape(const wire::Packet& packet) const;
  RequestResult<> place_send(const wire::Packet& packet);
  RequestResult<> place_write(const wire::Packet& packet);
  void complete(const wire::Packet& packet, ibv_wc_opcode opcode);

  QpContext& qp_;
  wire::Operation operation_ = wire::Operation::none;
  std::uint32_t offset_ = 0;
  std::uint32_t srq_number_ = 0;
  ibv_sge target_{};  ///< Of a write: its address, length and rkey.
};

}  // namespace verbena

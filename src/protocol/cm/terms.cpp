#include "protocol/cm/terms.hpp"

#include "base/text.hpp"

namespace verbena::cm {
namespace {

using wire::Mad;
using Data = std::vector<std::uint8_t>;

/// A request's private data starts with the IP addresses and the source port.
constexpr std::size_t kIpHeaderSize = 36;

constexpr std::uint16_t kPermissiveLid = 0xFFFF;
constexpr std::uint8_t kCmTimeout = 20;  // What Linux asks for: 4.3 s.
constexpr std::uint8_t kCmRetries = 15;
constexpr unsigned kSeeExtendedTransport = 3;
constexpr unsigned kExtendedXrc = 1;

Data to_data(Bytes bytes) { return {bytes.begin(), bytes.end()}; }

Data behind_ip_header(const Proposal& proposal) {
  const bool is_ipv4 = proposal.destination.address.is_ipv4();
  Data data(kIpHeaderSize + proposal.terms.private_data.size());
  Writer out{data};
  out.put<std::uint8_t>(0);
  out.put<std::uint8_t>(is_ipv4 ? 4 << 4 : 6 << 4);
  out.put<std::uint16_t>(proposal.source.port);
  for (Gid address : {proposal.source.address, proposal.destination.address}) {
    if (is_ipv4) address.bytes[10] = address.bytes[11] = 0;
    out.put_bytes(address.bytes);
  }
  std::ranges::copy(proposal.terms.private_data, data.begin() + kIpHeaderSize);
  return data;
}

std::optional<Proposal> read_ip_service(std::uint64_t service_id, Bytes private_data) {
  Reader in{private_data};
  const auto version = in.take<std::uint8_t>();
  const unsigned ip_version = in.take<std::uint8_t>() >> 4U;
  if (service_id >> 32 != 0 || version != 0 || (ip_version != 4 && ip_version != 6))
    return std::nullopt;
  const auto take_address = [&] {
    const Gid address = Gid::from_bytes(in.take_bytes(16).first<16>());
    return ip_version == 4 ? Gid::from_ipv4(address.ipv4()) : address;
  };
  Proposal proposal{.port_space = static_cast<std::uint16_t>(service_id >> 16)};
  proposal.source.port = in.take<std::uint16_t>();
  proposal.source.address = take_address();
  proposal.destination = {take_address(), static_cast<std::uint16_t>(service_id)};
  proposal.terms.private_data = to_data(private_data.subspan(kIpHeaderSize));
  return proposal;
}

Transport read_transport(const Mad& request) {
  const unsigned code = request.get(wire::request::kTransport);
  if (code <= static_cast<unsigned>(Transport::uc)) return static_cast<Transport>(code);
  const bool is_xrc = code == kSeeExtendedTransport &&
                      request.get(wire::request::kExtendedTransport) == kExtendedXrc;
  return is_xrc ? Transport::xrc : Transport::unknown;
}

}  // namespace

std::string to_string(const Endpoint& endpoint) {
  const std::string address = verbena::to_string(endpoint.address);
  return endpoint.address.is_ipv4() ? text("{}:{}", address, endpoint.port)
                                    : text("[{}]:{}", address, endpoint.port);
}

std::size_t room_in_request(Transport transport) {
  return (transport == Transport::ud ? wire::lookup_request::kPrivateData
                                     : wire::request::kPrivateData)
             .size -
         kIpHeaderSize;
}

std::size_t room_in_reply(Transport transport) {
  return (transport == Transport::ud ? wire::lookup_reply::kPrivateData : wire::reply::kPrivateData)
      .size;
}

std::size_t room_in_rejection(Transport transport) {
  return (transport == Transport::ud ? wire::lookup_reply::kPrivateData
                                     : wire::reject::kPrivateData)
      .size;
}

Mad make_request(const Proposal& proposal) {
  const std::uint64_t service_id =
      std::uint64_t{proposal.port_space} << 16 | proposal.destination.port;
  if (proposal.transport == Transport::ud) {
    using namespace wire::lookup_request;
    return Mad{Mad::Kind::lookup_request}
        .set(kPkey, wire::kDefaultPkey)
        .set(kServiceId, service_id)
        .set(kPrivateData, behind_ip_header(proposal));
  }
  using namespace wire::request;
  const Terms& terms = proposal.terms;
  const AddressVector& path = proposal.path;
  const bool is_xrc = proposal.transport == Transport::xrc;
  return Mad{Mad::Kind::request}
      .set(kServiceId, service_id)
      .set(kGuid, terms.guid)
      .set(kQpn, terms.qpn)
      .set(kResponderResources, terms.responder_resources)
      .set(kInitiatorDepth, terms.initiator_depth)
      .set(kRemoteCmTimeout, kCmTimeout)
      .set(kTransport, is_xrc ? kSeeExtendedTransport : static_cast<unsigned>(proposal.transport))
      .set(kFlowControl, terms.flow_control ? 1 : 0)
      .set(kStartingPsn, terms.receive_psn)
      .set(kLocalCmTimeout, kCmTimeout)
      .set(kRetryCount, proposal.retry_count)
      .set(kPkey, wire::kDefaultPkey)
      .set(kPathMtu, proposal.mtu)
      .set(kRnrRetryCount, terms.rnr_retry_count)
      .set(kMaxCmRetries, kCmRetries)
      .set(kSrq, terms.has_srq ? 1 : 0)
      .set(kExtendedTransport, is_xrc ? kExtendedXrc : 0)
      .set(kSenderLid, path.source_lid != 0 ? path.source_lid : kPermissiveLid)
      .set(kReceiverLid, path.source_lid != 0 ? path.destination_lid : kPermissiveLid)
      .set(kSenderGid, path.source.bytes)
      .set(kReceiverGid, path.destination.bytes)
      .set(kFlowLabel, path.flow_label)
      .set(kTrafficClass, path.traffic_class)
      .set(kHopLimit, path.hop_limit)
      .set(kAckTimeout, proposal.ack_timeout)
      .set(kPrivateData, behind_ip_header(proposal));
}

std::optional<Proposal> read_request(const Mad& request) {
  if (request.kind() == Mad::Kind::lookup_request) {
    using namespace wire::lookup_request;
    auto proposal =
        read_ip_service(request.get<std::uint64_t>(kServiceId), request.get(kPrivateData));
    if (proposal) proposal->transport = Transport::ud;
    return proposal;
  }
  using namespace wire::request;
  using std::uint8_t;
  auto proposal =
      read_ip_service(request.get<std::uint64_t>(kServiceId), request.get(kPrivateData));
  if (!proposal) return std::nullopt;
  proposal->transport = read_transport(request);
  proposal->path = {.source = Gid::from_bytes(request.get(kSenderGid).first<16>()),
                    .destination = Gid::from_bytes(request.get(kReceiverGid).first<16>()),
                    .flow_label = request.get(kFlowLabel),
                    .traffic_class = request.get<uint8_t>(kTrafficClass),
                    .hop_limit = request.get<uint8_t>(kHopLimit)};
  proposal->mtu = request.get<uint8_t>(kPathMtu);
  proposal->ack_timeout = request.get<uint8_t>(kAckTimeout);
  proposal->retry_count = request.get<uint8_t>(kRetryCount);
  proposal->terms = {.qpn = request.get(kQpn),
                     .receive_psn = request.get(kStartingPsn),
                     .guid = request.get<std::uint64_t>(kGuid),
                     .responder_resources = request.get<uint8_t>(kResponderResources),
                     .initiator_depth = request.get<uint8_t>(kInitiatorDepth),
                     .rnr_retry_count = request.get<uint8_t>(kRnrRetryCount),
                     .flow_control = request.get<bool>(kFlowControl),
                     .has_srq = request.get<bool>(kSrq),
                     .private_data = std::move(proposal->terms.private_data)};
  return proposal;
}

Mad make_reply(Transport transport, const Terms& terms) {
  if (transport == Transport::ud) {
    using namespace wire::lookup_reply;
    return Mad{Mad::Kind::lookup_reply}
        .set(kQpn, terms.qpn)
        .set(kQkey, terms.qkey)
        .set(kPrivateData, terms.private_data);
  }
  using namespace wire::reply;
  return Mad{Mad::Kind::reply}
      .set(transport == Transport::xrc ? kXrcQpn : kQpn, terms.qpn)
      .set(kStartingPsn, terms.receive_psn)
      .set(kResponderResources, terms.responder_resources)
      .set(kInitiatorDepth, terms.initiator_depth)
      .set(kFlowControl, terms.flow_control ? 1 : 0)
      .set(kRnrRetryCount, terms.rnr_retry_count)
      .set(kSrq, terms.has_srq ? 1 : 0)
      .set(kGuid, terms.guid)
      .set(kPrivateData, terms.private_data);
}

Terms read_reply(Transport transport, const Mad& reply) {
  if (transport == Transport::ud) {
    using namespace wire::lookup_reply;
    return {.qpn = reply.get(kQpn),
            .qkey = reply.get(kQkey),
            .private_data = to_data(reply.get(kPrivateData))};
  }
  using namespace wire::reply;
  return {.qpn = reply.get(transport == Transport::xrc ? kXrcQpn : kQpn),
          .receive_psn = reply.get(kStartingPsn),
          .guid = reply.get<std::uint64_t>(kGuid),
          .responder_resources = reply.get<std::uint8_t>(kResponderResources),
          .initiator_depth = reply.get<std::uint8_t>(kInitiatorDepth),
          .rnr_retry_count = reply.get<std::uint8_t>(kRnrRetryCount),
          .flow_control = reply.get<bool>(kFlowControl),
          .has_srq = reply.get<bool>(kSrq),
          .private_data = to_data(reply.get(kPrivateData))};
}

}  // namespace verbena::cm

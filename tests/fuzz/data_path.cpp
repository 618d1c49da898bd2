// What a peer sends to live queue pairs: as RoCE packets, through a ring, and as an iWARP stream.

#include "adapter/link/ring.hpp"
#include "fuzz/targets.hpp"
#include "protocol/wire/icrc.hpp"
#include "protocol/wire/network_header.hpp"
#include "simulator/pipe.hpp"

namespace verbena::fuzz {
namespace {

using namespace sim;

constexpr std::uint32_t kBufferSize = 2 * KiB;

/// Two fresh endpoints. Their hosts take longer to make than an input takes to run, so those stay.
struct Stage {
  explicit Stage(const Connection& connection) : a{here, connection}, b{there, connection} {
    network.drops = [](const Sighting&) { return true; };
  }
  Stage(const Stage&) = delete;
  Stage& operator=(const Stage&) = delete;
  ~Stage() {
    network.run(0s);  // Delivers the endpoints' events.
    network.sightings.clear();
    here.explanations.clear();
  }

  static inline Network network{1};
  static inline Host& here = network.add_host();
  static inline Host& there = network.add_host();
  Endpoint a;
  Endpoint b;
};

/// Those around which the checks lie, at a path MTU of 256.
std::uint32_t pick_size(Input& input) {
  return input.one_of({8U, 256U, 0U, 700U, 188U, 512U, 257U});
}

/// Gives it receives and requests for a peer to answer. Its buffer is one block of the heap, so
/// AddressSanitizer sees any byte that lands outside.
void set_to_work(Endpoint& end, Input& input) {
  for (unsigned count = 1 + input.below(3); count > 0; --count) {
    const std::uint32_t size = pick_size(input);
    if (input.flag()) end.post_receive({end.sge({kBufferSize - size, size}), end.sge({0, 50})});
    end.post(input.one_of({IBV_WR_RDMA_READ, IBV_WR_SEND, IBV_WR_RDMA_WRITE,
                           IBV_WR_ATOMIC_FETCH_AND_ADD, IBV_WR_ATOMIC_WRITE}),
             {kBufferSize - size, size});
  }
}

/// A host with a connected queue pair, whose peer never speaks: the fuzzer does.
class Victim {
 public:
  explicit Victim(Input& input)
      : input_{input},
        stage_{{.type = input.one_of(
                    {IBV_QPT_RC, IBV_QPT_UC, IBV_QPT_UD, IBV_QPT_XRC_SEND, IBV_QPT_XRC_RECV}),
                .mtu = IBV_MTU_256,
                .read_depth = input.one_of<std::uint8_t>({2, 1, 16}),
                .buffer_size = kBufferSize}},
        av_{stage_.b.host.port.av_for(Endpoint::path_to(stage_.a)).value()} {
    stage_.a.connect(stage_.b);

    go_on();
  }

  /// A packet that may well be the one that the queue pair expects.
  wire::OutPacket make_packet() {
    static const Data payload(GatherList::kMaxSize);
    QueuePair& qp = stage_.a.qp;
    wire::OutPacket packet{.av = &av_, .mtu = 256};
    wire::Header& header = packet.header;
    header = {.opcode = static_cast<std::uint8_t>(static_cast<unsigned>(service_of(qp.type)) |
                                                  input_.below(32)),
              .ack_requested = input_.flag(),
              .pkey = qp.pkey(),
              .destination = qp.number,
              .qkey = kQkey,
              .srq_number = kSrqNumber,
              .address = stage_.a.sge({kBufferSize - pick_size(input_)}).addr,
              .rkey = stage_.a.key,
              .length = pick_size(input_),
              .syndrome = {input_.take<std::uint8_t>()}};
    const Psn due{header.traits().is_response() ? qp.snapshot().requester.unacknowledged_psn
                                                : qp.attributes.rq_psn};
    header.psn = due + input_.one_of({0U, 0U, 0U, 1U, -1U, -3U});
    if (header.traits().operation == wire::Operation::none) header.opcode = wire::kCnpOpcode;
    if (header.traits().has_payload) packet.payload.append(Bytes{payload}.first(pick_size(input_)));
    return packet;
  }

  void receive(wire::Packet packet) {
    AddressVector av = packet.av != nullptr ? *packet.av : av_;
    input_.spoil(bytes_of(av));
    packet.av = &av;
    Stage::here.scheduler.handle_packet(Stage::network.now(), packet);
    if (input_.flag()) go_on();
  }

 private:
  void go_on() {
    stage_.a.poll();
    set_to_work(stage_.a, input_);
    Stage::network.run(input_.one_of<Duration>({1us, 3ms, 100ms}));
  }

  Input& input_;
  Stage stage_;
  AddressVector av_;
};

/// An iWARP message that may well be the one that the stream expects.
Data make_message(Input& input, const Endpoint& end, std::span<std::uint32_t> sequence_numbers) {
  using namespace wire::rdmap;
  const ibv_sge target = end.sge({kBufferSize - pick_size(input), pick_size(input)});
  Header header{.opcode = static_cast<Opcode>(input.below(8)),
                .is_last = input.below(4) != 1,
                .stag = end.key};
  header.offset = header.is_tagged() ? target.addr : input.one_of({0U, 0U, 8U});
  header.sequence_number = sequence_numbers[header.queue()];
  if (header.is_last && !header.is_tagged()) ++sequence_numbers[header.queue()];

  const bool is_read = header.opcode == Opcode::read_request;
  Data message(header.size() + (is_read ? ReadRequest::kSize : target.length));
  header.encode(message);
  const MutableBytes payload = MutableBytes{message}.subspan(header.size());
  if (is_read) ReadRequest{1, 0, target.length, end.key, target.addr}.encode(payload);
  if (header.opcode == Opcode::terminate)
    std::ranges::copy(input.bytes(payload.size()), payload.begin());
  input.spoil_or_cut(message);
  return message;
}

}  // namespace

void packets(Input input) {
  Victim target{input};
  while (!input.empty()) {
    const wire::OutPacket valid = target.make_packet();
    const std::uint32_t size = valid.payload.size();
    Data datagram(valid.header.traits().header_size + size + wire::padding(size));
    wire::encode(valid.header, size, datagram);
    input.spoil_or_cut(datagram);
    wire::has_valid_icrc({Gid::from_ipv4(1), Gid::from_ipv4(2)}, datagram);
    if (datagram.size() >= wire::kGrhSize)
      wire::parse_prefix(Bytes{datagram}.first<wire::kGrhSize>());
    if (wire::Packet packet; wire::parse(datagram, packet)) target.receive(packet);
  }
}

void ring(Input input) {
  static const auto shared = std::make_unique<Ring>();
  Victim target{input};
  for (Ring::Cell& cell : shared->cells) cell.stamp = 0;
  shared->consumed = 0;
  RingWriter writer{*shared};
  RingReader reader{*shared};
  while (!input.empty() && writer.has_room(false)) {
    const std::uint64_t first = writer.written();
    writer.write(target.make_packet());
    writer.publish();
    for (std::uint64_t index = first; index != writer.written(); ++index) {
      auto* const cell = reinterpret_cast<std::uint8_t*>(&shared->cells[index % Ring::kCells]);
      input.spoil({cell, sizeof(Ring::Cell)});
    }

    if (reader.count_ready(1) == 0) continue;
    wire::Packet packet;
    RingReader::Found found = reader.peek(packet);
    if (found == RingReader::Found::address && reader.count_ready(2) == 2)
      reader.pop(false), found = reader.peek(packet);
    reader.pop(input.flag());
    reader.release();
    if (found != RingReader::Found::packet) continue;
    const Bytes whole =
        bytes_of(*reinterpret_cast<const std::array<char, sizeof(Ring)>*>(&*shared));
    insist(packet.payload.begin() >= whole.begin() && packet.payload.end() <= whole.end());
    if (packet.gso_size != 0 && input.flag()) {
      packet = wire::gso_segment(packet,
                                 input.below(wire::packet_count(packet.size(), packet.gso_size)));
    }
    target.receive(packet);
  }
}

void iwarp(Input input) {
  Data hello = wire::mpa::StartupFrame{
      .enhanced = wire::mpa::StartupFrame::EnhancedData{},
      .private_data = {
          1}}.encode();
  input.spoil_or_cut(hello);
  if (const auto greeting = wire::mpa::StartupFrame::parse(hello))
    insist(wire::mpa::StartupFrame::parse(greeting->encode()).has_value());

  const wire::mpa::Negotiated negotiated{.has_crc = input.flag(),
                                         .sends_markers = input.flag(),
                                         .receives_markers = input.flag(),
                                         .rtr = static_cast<std::uint8_t>(input.below(8)),
                                         .inbound_reads = 2,
                                         .outbound_reads = 2};
  Stage stage{{.buffer_size = kBufferSize}};
  Pipe::End end{stage.a, negotiated, input.flag()};
  stage.a.aim_at(stage.b);
  end.stream.start_sending();
  std::array<std::uint32_t, wire::rdmap::kQueues> sequence_numbers{1, 1, 1};
  wire::mpa::Framing framing{negotiated.has_crc, negotiated.receives_markers};
  static Data room(2 * wire::mpa::Framing::kMaxFrame);
  while (!input.empty() && stage.a.qp.can_receive()) {
    set_to_work(stage.a, input);
    if (input.flag()) end.stream.on_written(end.stream.produce(room));
    const Data message = make_message(input, stage.a, sequence_numbers);
    std::ranges::copy(message, wire::mpa::Framing::message_in(room).begin());
    const MutableBytes frame = MutableBytes{room}.first(framing.frame(room, message.size()));
    input.spoil(frame);
    end.received.insert(end.received.end(), frame.begin(), frame.end());
    const auto used = static_cast<std::ptrdiff_t>(end.stream.receive(end.received));
    end.received.erase(end.received.begin(), end.received.begin() + used);
    Stage::network.run(1us);
    stage.a.poll();
  }
  end.stream.on_closed(input.flag(), "the input has ended");
}

}  // namespace verbena::fuzz

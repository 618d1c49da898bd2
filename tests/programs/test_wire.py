"""What we put on the wire, as tshark and scapy see it."""

import socket

import pytest
from scapy.contrib.roce import BTH
from scapy.layers.inet import IP, UDP
from scapy.utils import rdpcap

from hosts import hold_device, recording, run_tcp_pair, wait_until

TRAFFIC = [
    "ib_send_bw -F -n 5 -s 10001",
    "ib_write_bw -F -n 5 -s 70000",
    "ib_read_bw -F -n 5 -s 10001",
    "ib_atomic_bw -F -n 5",
    "ib_atomic_bw -F -n 5 -A CMP_AND_SWAP",
    "ib_send_lat -F -n 50",
    "ibv_uc_pingpong -g 0 -n 5",
    "ibv_ud_pingpong -g 0 -n 5",
]


@pytest.fixture
def capture(isolated, tmp_path):
    path = tmp_path / "wire.pcap"
    isolated.plain("ip", "link", "set", "lo", "gso_max_segs", "1")  # Or a batch looks like one packet.
    with recording(isolated, "lo", path, "udp") as made:
        wire = isolated.with_options("--wire")
        outcomes = [each for line in TRAFFIC for each in run_tcp_pair((wire, wire), line)]
        sent = sum(outcome.counters["wire_packets_sent"] for outcome in outcomes)
        wait_until(lambda: len(rdpcap(str(path))) == sent, "every packet that we counted is captured")
    return made


def test_tshark_and_scapy_agree_with_every_packet(capture):
    assert capture.faults() == [] and capture.fields("frame.number", "!infiniband.bth") == []
    opcodes = {int(opcode) for opcode in capture.fields("infiniband.bth.opcode")}
    assert opcodes >= {0, 1, 2, 4, 6, 7, 8, 12, 13, 14, 15, 17, 18, 19, 20, 32, 33, 34, 100}

    packets = rdpcap(str(capture.path))
    assert max(packet[IP].id for packet in packets) > 1, "nothing was sent in a GSO batch"
    for packet in packets:
        assert packet[UDP].sport >= 0xC000
        assert packet[BTH].compute_icrc(None) == bytes(packet)[-4:]


def test_no_network_port_is_open_unless_asked_for(isolated):
    with hold_device(isolated):
        assert isolated.plain("ss", "-Hatuwn") == ""
    with hold_device(isolated.with_options("--wire")):
        assert "127.0.0.1:4791" in isolated.plain("ss", "-Haun")


def test_a_port_that_another_fabric_has_is_refused_with_a_reason(isolated):
    wire = isolated.with_options("--wire")
    with hold_device(wire):
        wire.fabric = "another"
        outcome = wire.run("ibv_devinfo")
    assert "belongs to another fabric or user" in outcome.explanations[0]


def test_datagrams_that_are_not_packets_are_counted(host):
    with hold_device(host.with_options("--wire", "--expect-traffic")) as holder:
        first_slot = BTH(opcode=4, dqpn=0x010005, icrc=0)
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sender:
            sender.bind(("127.0.0.1", 0))
            headers = IP(src="127.0.0.1", dst="127.0.0.1", id=77, flags="DF")
            headers /= UDP(sport=sender.getsockname()[1], dport=4791)
            for packet in (first_slot, BTH(opcode=4, dqpn=0x010005), BTH(opcode=0xFF, dqpn=0x010005)):
                sender.sendto(bytes(headers / packet)[28:], ("127.0.0.1", 4791))
        wait_until(lambda: set(host.plain("ss", "-Haun", "sport = :4791").split()[1::5]) == {"0"}, "they are read")
        counters = holder.finish().counters
    assert [counters[f"dropped_{why}"] for why in ("bad_icrc", "unknown_qp", "malformed")] == [1, 1, 1]

"""Captures made to order. scapy builds the packets; pcapng is written here, to have comments."""

import dataclasses
import struct

from scapy.contrib.roce import AETH, BTH
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

SEND_FIRST, SEND_MIDDLE, SEND_LAST, SEND_ONLY = 0x00, 0x01, 0x02, 0x04
WRITE_ONLY, READ, RESPONSE_FIRST, RESPONSE_MIDDLE, RESPONSE_LAST, ACKNOWLEDGE = 0x0A, 0x0C, 0x0D, 0x0E, 0x0F, 0x11
CNP = 0x81
ACK, RNR_NAK, SEQUENCE_NAK = 0x1F, 0x20, 0x60
ETHERNET = Ether(src="02:00:00:00:00:01", dst="02:00:00:00:00:02")


@dataclasses.dataclass
class Frame:
    ms: float
    data: bytes
    comment: bytes = b""


def packet(opcode, qpn, psn, rest=b"", link=ETHERNET, ip=IP(src="127.0.0.1", dst="127.0.0.1")):
    """Both ends have one address, as in most of our own captures."""
    datagram = ip / UDP(sport=49152, dport=4791) / BTH(opcode=opcode, dqpn=qpn, psn=psn, icrc=0) / rest
    return bytes(link / datagram if link else datagram)


def send(qpn, psn, opcode=SEND_ONLY, size=256, **layers):
    return packet(opcode, qpn, psn, bytes(size), **layers)


def answer(qpn, psn, syndrome=ACK):
    return packet(ACKNOWLEDGE, qpn, psn, AETH(syndrome=syndrome))


def reth(address, rkey, length):
    return struct.pack(">QII", address, rkey, length)


def ipv6(**fields):
    return IPv6(src="2001:db8::1", dst="2001:db8::2", **fields)


def pcapng(frames, link_type=1, snap=65535, order="<"):
    def padded(data):
        return data + bytes(-len(data) % 4)

    def option(code, value):
        return struct.pack(order + "HH", code, len(value)) + padded(value)

    def block(kind, body):
        size = struct.pack(order + "I", len(body) + 12)
        return struct.pack(order + "I", kind) + size + body + size

    nanoseconds = option(9, b"\x09") + option(0, b"")
    blocks = [block(0x0A0D0D0A, struct.pack(order + "IHHq", 0x1A2B3C4D, 1, 0, -1)),
              block(1, struct.pack(order + "HHI", link_type, 0, snap) + nanoseconds)]
    for frame in frames:
        time, kept = divmod(1_700_000_000 * 10**9 + round(frame.ms * 10**6), 2**32), frame.data[:snap]
        options = option(2, bytes(4)) + option(1, frame.comment) + option(0, b"") if frame.comment else b""
        head = struct.pack(order + "5I", 0, *time, len(kept), len(frame.data))
        blocks.append(block(6, head + padded(kept) + options))
    return b"".join(blocks)

"""Runs each measurement in turn, several times round, and prints medians and their ratios."""

import argparse
import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from runs import MIB, Ucx, Verbena, figures
from sizes import plot_sizes


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    unit: str
    peer: str
    target: float

    def verdict(self, ratio: float) -> str:
        is_latency = self.unit == "µs"
        is_met = ratio <= self.target if is_latency else ratio >= self.target
        return f"At {'most' if is_latency else 'least'} {self.target}: {'met' if is_met else 'missed'}"


RING, GSO, TCP = "ring_1MiB_of_64KiB (GB/s)", "udp_4KiB_gso_gro (GB/s)", "tcp_stream (GB/s)"
ROWS = [
    Row("Local, 8 B send latency", "µs", "UCX shared memory, latency", 1.25),
    Row("Local, 8 B sends", "M/s", "UCX shared memory, 8 B", 1.5),
    Row("Local, 1 MiB writes", "GB/s", "UCX shared memory, 1 MiB", 1.15),
    Row("Local, 1 MiB writes", "GB/s", RING, 0.85),
    Row("Local, 1 MiB reads", "GB/s", "UCX shared memory, 1 MiB", 1.15),
    Row("Local, 1 MiB reads", "GB/s", RING, 0.85),
    Row("Local, 8 B write latency", "µs", "UCX over TCP, latency", 0.75),
    Row("Wire, 8 B send latency", "µs", "UCX over TCP, latency", 0.8),
    Row("Wire, 8 B writes", "M/s", "UCX over TCP, 8 B", 5),
    Row("Wire, 1 MiB writes", "GB/s", GSO, 0.5),
    Row("Wire, 1 MiB writes, 1% lost", "GB/s", "Wire, 1 MiB writes", 0.3),
    Row("iWARP, 1 MiB writes", "GB/s", TCP, 0.7),
]
CEILINGS = {"open_device (ms)": 20, "qps_set_up (s)": 5, "qps_memory (KiB)": 4, "qps_slowdown (x)": 1.1,
            "regions_set_up (s)": 5, "regions_memory (KiB)": 4, "regions_slowdown (x)": 1.1}


def measure(build: Path) -> Iterator[tuple[str, float]]:
    local, wire, shared, tcp = Verbena(build), Verbena(build, "--wire"), Ucx("sm,self"), Ucx("tcp")
    yield "Local, 8 B send latency", local.latency(8, 200_000)
    yield "UCX shared memory, latency", shared.latency(8, 200_000)
    yield "Local, 8 B sends", local.millions_a_second(8, 2_000_000, "send")
    yield "UCX shared memory, 8 B", shared.millions_a_second(8, 2_000_000)
    yield "Local, 1 MiB writes", local.gigabytes_a_second(MIB, 6000)
    yield "UCX shared memory, 1 MiB", shared.gigabytes_a_second(MIB, 4000)
    yield "Local, 1 MiB reads", local.gigabytes_a_second(MIB, 6000, "read")
    yield "Local, 8 B write latency", local.latency(8, 10_000, "write")
    yield "UCX over TCP, latency", tcp.latency(8, 20_000)
    yield "Wire, 8 B send latency", wire.latency(8, 20_000)
    yield "Wire, 8 B writes", wire.millions_a_second(8, 400_000)
    yield "UCX over TCP, 8 B", tcp.millions_a_second(8, 50_000)
    yield "Wire, 1 MiB writes", wire.gigabytes_a_second(MIB, 1500)
    yield "Wire, 1 MiB writes, 1% lost", Verbena(build, "--wire --fault drop=1%").gigabytes_a_second(MIB, 300)
    yield "iWARP, 1 MiB writes", Verbena(build, "--link iwarp").gigabytes_a_second(MIB, 3000)
    yield from figures([str(build / "bin/limits")]).items()
    yield from figures(local.command(str(build / "bin/scale"))).items()


def print_tables(medians: dict[str, float]) -> None:
    print("| Work | Verbena | Peer or limit | Its figure | Ratio | Target |\n|---|---|---|---|---|---|")
    for row in ROWS:
        ours, peer = medians[row.work], medians[row.peer]
        print(f"| {row.work} | {ours:.2f} {row.unit} | {row.peer.split(' (')[0]} | {peer:.2f} {row.unit} "
              f"| {ours / peer:.2f} | {row.verdict(ours / peer)} |")
    print("\n| Cost | Figure | Target |\n|---|---|---|")
    for name, most in CEILINGS.items():
        print(f"| {name} | {medians[name]:.2f} | At most {most}: {'met' if medians[name] <= most else 'missed'} |")
    print("\n| Other measure | Figure |\n|---|---|")
    shown = {*CEILINGS, *(row.work for row in ROWS), *(row.peer for row in ROWS)}
    for name, value in medians.items():
        if name not in shown:
            print(f"| {name} | {value:.2f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", type=Path, metavar="FILE.svg", help="instead, draw a range of message sizes")
    arguments = parser.parse_args()
    if arguments.plot:
        return plot_sizes(arguments.build, arguments.rounds, arguments.plot)

    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, value in measure(arguments.build):
            samples[name].append(value)
    print_tables({name: statistics.median(values) for name, values in samples.items()})


if __name__ == "__main__":
    main()

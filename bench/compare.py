"""Runs each measurement in turn, several times round, and prints medians and their ratios."""

import argparse
import dataclasses
import itertools
import os
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

MIB = 1 << 20
PATIENCE = 120
PORTS = itertools.count(24000 + os.getpid() % 50 * 100)


@dataclasses.dataclass(frozen=True)
class Row:
    work: str
    unit: str
    ours: str
    peer: str
    target: float

    def is_met(self, ratio: float) -> bool:
        return ratio <= self.target if self.unit == "us" else ratio >= self.target


ROWS = [
    Row("local, 8 B send latency", "us", "local send", "UCX shared memory tag_lat", 3.0),
    Row("local, 1 MiB writes", "GB/s", "local write", "UCX shared memory tag_bw", 0.8),
    Row("wire, 8 B send latency", "us", "wire send", "UCX over TCP tag_lat", 1.2),
    Row("wire, 1 MiB writes", "GB/s", "wire write", "udp_4KiB_gso_gro", 0.3),
    Row("iWARP, 1 MiB writes", "GB/s", "iwarp write", "tcp_stream", 0.7),
]


def run_pair(server: Callable[[str], list[str]], client_extras: list[str], variables: dict[str, str]) -> str:
    """Runs a server and then its client, and returns the client's output."""
    port = str(next(PORTS))
    environment = {**os.environ, **variables}
    with subprocess.Popen(server(port), stdout=subprocess.DEVNULL, env=environment) as serving:
        try:
            while serving.poll() is None and not subprocess.check_output(["ss", "-Hltn", f"sport = :{port}"]):
                time.sleep(0.01)
            output = subprocess.check_output([*server(port), "127.0.0.1", *client_extras],
                                             env=environment, text=True, timeout=PATIENCE)
            serving.wait(PATIENCE)
            return output
        finally:
            serving.kill()


def last_numbers(output: str) -> list[float]:
    rows = [line.split() for line in output.splitlines() if line.strip()[:1].isdigit()]
    return [float(field) for field in rows[-1]]


def perftest(build: Path, options: list[str], command_line: str) -> list[float]:
    launcher = [str(build / "bin/verbena"), "run", "--fabric", "bench", *options, "--"]
    return last_numbers(run_pair(lambda port: [*launcher, *command_line.split(), "-F", "-p", port], [], {}))


def ucx(transports: str, test: str) -> list[float]:
    variables = {"UCX_TLS": transports, "UCX_NET_DEVICES": "lo", "UCX_WARN_UNUSED_ENV_VARS": "n"}
    return last_numbers(run_pair(lambda port: ["ucx_perftest", "-p", port], ["-f", *test.split()], variables))


def measure(build: Path) -> Iterator[tuple[str, float]]:
    """Latencies are medians, one way, in microseconds; bandwidths are averages in GB/s."""
    yield "local send", perftest(build, [], "ib_send_lat -s 8 -n 300000")[4]
    yield "UCX shared memory tag_lat", ucx("sm,self", "-t tag_lat -s 8 -n 300000")[1]
    yield "local write", perftest(build, [], f"ib_write_bw -s {MIB} -n 4000")[3] * MIB / 1e9
    yield "UCX shared memory tag_bw", ucx("sm,self", f"-t tag_bw -s {MIB} -n 4000 -w 100")[5] * MIB / 1e9
    yield "wire send", perftest(build, ["--wire"], "ib_send_lat -s 8 -n 30000")[4]
    yield "UCX over TCP tag_lat", ucx("tcp", "-t tag_lat -s 8 -n 30000")[1]
    yield "wire write", perftest(build, ["--wire"], f"ib_write_bw -s {MIB} -n 1500")[3] * MIB / 1e9
    yield "iwarp write", perftest(build, ["--link", "iwarp"], f"ib_write_bw -R -s {MIB} -n 3000")[3] * MIB / 1e9
    for line in subprocess.check_output([build / "bin/limits"], text=True, timeout=PATIENCE).splitlines():
        name, value, unit = line.split()
        yield name if any(row.peer == name for row in ROWS) else f"{name} ({unit})", float(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    samples: dict[str, list[float]] = defaultdict(list)
    for _ in range(arguments.rounds):
        for name, value in measure(arguments.build):
            samples[name].append(value)
    medians = {name: statistics.median(values) for name, values in samples.items()}

    print("| Work | Verbena | Peer or limit | Its figure | Ratio | Target |\n|---|---|---|---|---|---|")
    for row in ROWS:
        ours, peer = medians.pop(row.ours), medians.pop(row.peer)
        target = f"{'at most' if row.unit == 'us' else 'at least'} {row.target}"
        print(f"| {row.work} | {ours:.2f} {row.unit} | {row.peer} | {peer:.2f} {row.unit} | {ours / peer:.2f} "
              f"| {target}: {'met' if row.is_met(ours / peer) else 'missed'} |")
    print("\n| Other limit of the machine | Figure |\n|---|---|")
    for name, value in medians.items():
        print(f"| {name} | {value:.2f} |")


if __name__ == "__main__":
    main()

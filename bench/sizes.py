"""Latency and bandwidth against message size, beside UCX."""

import statistics
from collections import defaultdict
from pathlib import Path

import charts
from runs import MIB, Ucx, Verbena

SIZES = {8: "8 B", 256: "256 B", 4096: "4 KiB", 65536: "64 KiB", MIB: "1 MiB"}


def plot_sizes(build: Path, rounds: int, out: Path) -> None:
    subjects: dict[str, Verbena | Ucx] = {
        "Verbena, local": Verbena(build), "Verbena, RoCEv2": Verbena(build, "--wire"),
        "Verbena, iWARP": Verbena(build, "--link iwarp"), "UCX, shared memory": Ucx("sm,self"), "UCX, TCP": Ucx("tcp")}
    latencies: dict[tuple[str, int], list[float]] = defaultdict(list)
    bandwidths: dict[tuple[str, int], list[float]] = defaultdict(list)
    for size in list(SIZES) * rounds:
        for name, subject in subjects.items():
            latencies[name, size].append(subject.latency(size, min(4000, 100 * MIB // size)))
            streamed = min(30_000 if name in ("Verbena, iWARP", "UCX, TCP") else 200_000, 600 * MIB // size)
            bandwidths[name, size].append(subject.gigabytes_a_second(size, streamed))

    chart, plots = charts.figure(1, 2)
    titles = "Latency of a send, one way (µs)", "Bandwidth of writes, or of UCX's sends (GB/s)"
    for plot, title, samples in zip(plots, titles, (latencies, bandwidths)):
        for name, colour in zip(subjects, charts.COLOURS[:3] + charts.COLOURS[-2:]):
            plot.loglog(list(SIZES), [statistics.median(samples[name, size]) for size in SIZES],
                        "o--" if name.startswith("UCX") else "o-", color=colour, label=name, markersize=3)
        plot.set_title(title)
        plot.set_xticks(list(SIZES), SIZES.values())
        plot.yaxis.set_major_formatter("{x:g}")
        plot.minorticks_off()
        plot.grid(alpha=0.3)
    plots[0].legend(frameon=False)
    charts.save(chart, out)

"""Draws what bench/incast.cpp prints, from standard input, as SVG."""

import sys
from typing import Any

from charts import COLOURS, figure, save


def draw(axes: Any, heading: str, samples: list[list[float]]) -> None:
    name, utilisation, jain, lost = heading.split()
    times, backlogs, *shares = zip(*samples)
    rates, queue = axes
    rates.stackplot(times, *([100 * share for share in sender] for sender in shares), colors=COLOURS)
    rates.set_title(f"{name}\n{float(utilisation):.0%} used, Jain {float(jain):.2f}, {int(lost):,} lost")
    rates.set_ylim(0, 105)
    queue.plot(times, [backlog / 1024 for backlog in backlogs], color=COLOURS[0], linewidth=1)
    queue.set(xlabel="ms", xlim=(0, times[-1]), ylim=(0, 540))


def main() -> None:
    runs: dict[str, list[list[float]]] = {}
    for line in sys.stdin:
        if line.startswith(" "):
            runs[next(reversed(runs))].append([float(field) for field in line.split()])
        else:
            runs[line] = []

    chart, grid = figure(2, len(runs), sharex=True, sharey="row", height_ratios=(2, 1))
    for axes, (heading, samples) in zip(grid.T, runs.items()):
        draw(axes, heading, samples)
    grid[0][0].set_ylabel("Delivered by each sender,\n% of the link")
    grid[1][0].set_ylabel("Queue, KiB")
    save(chart, sys.stdout)


if __name__ == "__main__":
    main()

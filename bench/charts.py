"""The look of the manual's plots."""

from pathlib import Path
from typing import Any, TextIO

from matplotlib import pyplot

COLOURS = ["#6a4c93", "#1982c4", "#2a9d8f", "#8ab17d", "#e9c46a", "#f4a261", "#e76f51", "#8d99ae"]


def figure(rows: int, columns: int, **arguments: Any) -> Any:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "verbena", "font.size": 8, "axes.titlesize": 9,
                            "axes.spines.top": False, "axes.spines.right": False})
    return pyplot.subplots(rows, columns, figsize=(10, 4), layout="constrained", **arguments)


def save(chart: Any, out: Path | TextIO) -> None:
    chart.savefig(out, format="svg", metadata={"Date": None, "Creator": None})

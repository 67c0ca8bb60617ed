"""The report's charts, each as a data URL of an SVG image, which can run no script."""

import base64
import io
import math
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from halfbyte._support.text import printable

Rows = Sequence[Mapping[str, Any]]

_BLUE, _ORANGE, _GREY = "#2563a8", "#d9731a", "#9aa3ad"
_WIDTH = 9
_LONGEST_NAME = 44
_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "font.size": 9,
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "halfbyte",
    "text.parse_math": False,  # A layer's name may hold dollar signs.
}


def _chart(draw: Callable[..., Figure]) -> Callable[..., str]:
    @wraps(draw)
    def rendered(*arguments: Any) -> str:
        with matplotlib.rc_context(_STYLE):
            draw(*arguments).savefig(file := io.BytesIO(), format="svg", metadata={"Date": None})
        return f"data:image/svg+xml;base64,{base64.b64encode(file.getvalue()).decode()}"

    return rendered


def _short(name: str, longest: int = _LONGEST_NAME) -> str:
    name = printable(name)
    return name if len(name) <= longest else f"…{name[1 - longest :]}"


def _by_layer(rows: Rows, label: str) -> tuple[Figure, Any]:
    figure = Figure((_WIDTH, 0.9 + 0.19 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(rows)), [_short(row["name"]) for row in rows])
    axes.set(xlabel=label, ylim=(len(rows) - 0.4, -0.6))
    return figure, axes


@_chart
def sensitivity(rows: Rows, label: str) -> Figure:
    figure, axes = _by_layer(rows, label)
    axes.barh(range(len(rows)), [row["cost"] for row in rows], color=_BLUE)
    return figure


@_chart
def bits(rows: Rows) -> Figure:
    figure, axes = _by_layer(rows, "bits")
    places = range(len(rows))
    axes.barh(places, [min(row["weight_bits"], 9) for row in rows], color=_BLUE, label="weights")
    inputs = [min(row["input_bits"], 9) for row in rows]
    axes.plot(inputs, places, "D", color=_ORANGE, markersize=4, label="input")
    axes.set_xticks(range(10), [*map(str, range(9)), "float"])
    figure.legend(loc="outside upper right", ncols=2)
    return figure


@_chart
def clipping(rows: Rows) -> Figure:
    columns = min(len(rows), 3)
    lines = math.ceil(len(rows) / columns)
    figure = Figure((_WIDTH, 1.8 * lines), layout="constrained")
    for index, row in enumerate(rows, 1):
        axes = figure.add_subplot(lines, columns, index)
        axes.stairs(np.log10(1 + np.array(row["counts"])), row["edges"], fill=True, color=_GREY)
        for end in row["ends"]:
            axes.axvline(end, color=_ORANGE)
        facts = f"α = {row['ends'][1]:.3g}, {row['clipped']:.3%} clipped"
        axes.set_title(f"{_short(row['name'], 34)}\n{facts}", fontsize=8)
        axes.set_yticks([])
    return figure


@_chart
def progress(history: Rows, criterion: str) -> Figure:
    figure = Figure((_WIDTH, 3), layout="constrained")
    axes = figure.subplots()
    for key, label, colour in (
        ("selection", "selection", _BLUE),
        ("held_back", "held back", _ORANGE),
    ):
        if points := [(step, entry[key]) for step, entry in enumerate(history) if key in entry]:
            axes.plot(*zip(*points, strict=True), ".-", color=colour, label=label)
    axes.set(xlabel="step", ylabel=criterion)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.legend()
    return figure

"""Results on stdout, progress on stderr."""

import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from halfbyte.progress import Item, Tracker

Facts = dict[str, Any]

_FIGURES = {
    "top1": "top-1 {:.2f}%",
    "reference_top1": "reference top-1 {:.2f}%",
    "agreement": "same class {:.1f}%",
    "kl": "KL {:.4f}",
    "snr_db": "signal-to-noise {:.1f} dB",
}


@contextmanager
def progress_bars() -> Iterator[Tracker]:
    """Yield a tracker that draws a bar while its loop runs."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)

    def track(items: Iterable[Item], text: str, total: float | None = None, /) -> Iterator[Item]:
        with bars:
            task = bars.add_task(text, total=total)
            yield from bars.track(items, total, task_id=task)
            bars.remove_task(task)

    try:
        yield track
    finally:
        if console.is_terminal:
            bars.stop()


def show(facts: Facts, as_text: Callable[[Facts], None], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts, indent=2))
    else:
        as_text(facts)


def _size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def _figures(facts: Facts) -> str:
    return ", ".join(
        form.format(facts[k]) for k, form in _FIGURES.items() if facts.get(k) is not None
    )


def summary(facts: Facts) -> None:
    settings, distance = facts["settings"], facts["distance"]
    ratio = facts["float_bytes"] / facts["bytes"]
    change = f"{ratio:.1f}x smaller" if ratio > 1 else "no smaller"
    print(
        f"Wrote {facts['output']} (W{settings['weights']}A{settings['activations']}, "
        f"{settings['method']}) in {facts['seconds']:.0f} s"
    )
    print(f"Size: {_size(facts['float_bytes'])} -> {_size(facts['bytes'])}, {change}")
    print(f"Against float on {distance['samples']} {facts['checked_on']}: {_figures(distance)}")
    if facts["collapsed"]:
        print("The model has collapsed: its outputs no longer resemble the float model's.")


def scores(facts: Facts) -> None:
    print(f"{facts['samples']} samples: {_figures(facts)}")


def exported(facts: Facts) -> None:
    print(f"Wrote {facts['output']}: {_size(facts['bytes'])}, int8 QDQ, opset {facts['opset']}")


def layers(facts: Facts) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = (Column(title, justify="right") for title in ("W bits", "A bits", "bytes"))
    table = Table(Column("layer", overflow="fold"), "shape", *numbers, "kernel", box=None)
    for layer in facts["layers"]:
        table.add_row(
            layer["name"],
            "x".join(map(str, layer["shape"])),
            f"{layer['weight_bits']:.3g}",
            f"{layer['input_bits']:.3g}",
            f"{layer['bytes']:,}",
            "integer" if layer["integer_kernel"] else "float",
        )
    Console(markup=False, emoji=False, highlight=False).print(table)
    integer = sum(layer["integer_kernel"] for layer in facts["layers"])
    print(
        f"{_size(facts['bytes'])}; {integer} of {len(facts['layers'])} layers run on integer "
        "kernels in ONNX Runtime"
    )

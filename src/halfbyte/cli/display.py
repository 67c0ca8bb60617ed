"""Results on stdout, progress on stderr."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from halfbyte._support.progress import Item, Tracker
from halfbyte._support.text import decimals, printable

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
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    bars = Progress(console=console, transient=True, disable=not console.is_terminal)

    def track(items: Iterable[Item], text: str, total: float | None = None, /) -> Iterator[Item]:
        bars.start()
        task = bars.add_task(escape(printable(text)), total=total)
        for item in bars.track(items, total, task_id=task):
            if status := getattr(item, "status", None):
                bars.update(task, description=escape(printable(f"{text}: {status}")))
            yield item
        bars.remove_task(task)
        if not bars.tasks and console.is_terminal:
            bars.stop()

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


def say(line: str) -> None:
    print(printable(line))


def size(count: int) -> str:
    return f"{count / 1e6:.2f} MB" if count >= 1e5 else f"{count / 1e3:.1f} kB"


def figures(facts: Facts) -> str:
    shown = [form.format(facts[k]) for k, form in _FIGURES.items() if facts.get(k) is not None]
    if (measure := facts.get("measure")) in (None, "top-1", "agreement"):
        return ", ".join(shown)
    own = [f"{measure} {facts['metric']:.4g}"]
    if facts.get("reference_metric") is not None and "float" not in measure:
        own.append(f"reference {measure} {facts['reference_metric']:.4g}")
    return ", ".join(shown + own if measure == "metric" else own + shown)


def checks(facts: Facts) -> None:
    if times := facts.get("milliseconds"):
        ratio = times["quantized"] / times["float"]
        change = f"{ratio:.2f}x SLOWER than float" if ratio > 1 else f"{1 / ratio:.1f}x faster"
        say(f"In ONNX Runtime: {times['float']:.3g} -> {times['quantized']:.3g} ms, {change}")
    reasons = facts.get("left_float", {})
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == reason]
        say(f"Float ({reason}): {some(names)}")


def some(names: Sequence[str]) -> str:
    more = f" and {len(names) - 3} more (--json lists them)" if len(names) > 3 else ""
    return ", ".join(names[:3]) + more


def unit(measure: str) -> str:
    from halfbyte import tasks

    return tasks.unit(measure)


def drop(lost: Facts) -> str:
    digits = decimals(abs(lost["points"]) + lost["uncertainty"])
    return (
        f"Loses {lost['points']:.{digits}f} ± {lost['uncertainty']:.{digits}f} "
        f"{unit(lost['measure'])} (95% interval, {lost['samples']} samples)"
    )


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    others = (Column(title, justify="right") for title in titles[1:])
    table = Table(Column(titles[0], overflow="fold"), *others, box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)

"""Results on stdout, progress on stderr."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from halfbyte._support.progress import Item, Tracker
from halfbyte._support.text import printable

Facts = dict[str, Any]

_FIGURES = {
    "top1": "top-1 {:.2f}%",
    "reference_top1": "reference top-1 {:.2f}%",
    "agreement": "same class {:.1f}%",
    "kl": "KL {:.4f}",
    "snr_db": "signal-to-noise {:.1f} dB",
    "metric": "metric {:.4g}",
    "reference_metric": "reference metric {:.4g}",
}
_POINTS = {
    "top-1": "points of top-1",
    "metric": "points of the metric",
    "agreement": "% of samples to another class (no labels were given)",
    "noise": "% of the output's variance to error",
}
_ENDINGS = {
    "finished": "",
    "time": ", when time was up",
    "max-drop": ", before --max-drop broke",
    "interrupted": ", when interrupted; the same command resumes",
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


def _say(line: str) -> None:
    print(printable(line))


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
    _say(
        f"Wrote {facts['output']} (W{settings['weights']}A{settings['activations']}, "
        f"{settings['method']}) in {facts['seconds']:.0f} s"
    )
    _say(f"Size: {_size(facts['float_bytes'])} -> {_size(facts['bytes'])}, {change}")
    _say(f"Against float on {distance['samples']} {facts['checked_on']}: {_figures(distance)}")
    if drop := facts.get("drop"):
        _say(f"{_drop(drop)}, with {len(facts['left_wide'])} layers left at 8 bits")
        if drop["points"] + drop["uncertainty"] > facts["max_drop"]:
            _say("That interval reaches past --max-drop; more --eval-data would narrow it.")
    _checks(facts)
    if facts["collapsed"]:
        _say("The model has collapsed: its outputs no longer resemble the float model's.")


def _checks(facts: Facts) -> None:
    if times := facts.get("milliseconds"):
        ratio = times["quantized"] / times["float"]
        change = f"{ratio:.2f}x SLOWER than float" if ratio > 1 else f"{1 / ratio:.1f}x faster"
        _say(f"In ONNX Runtime: {times['float']:.3g} -> {times['quantized']:.3g} ms, {change}")
    reasons = facts.get("left_float", {})
    for reason in dict.fromkeys(reasons.values()):
        names = [name for name, own in reasons.items() if own == reason]
        more = f" and {len(names) - 3} more (--json lists them)" if len(names) > 3 else ""
        _say(f"Float ({reason}): {', '.join(names[:3])}{more}")


def _drop(drop: Facts) -> str:
    return (
        f"Loses {drop['points']:.2f} ± {drop['uncertainty']:.2f} {_POINTS[drop['measure']]} "
        f"(95% interval, {drop['samples']} samples)"
    )


def evolution(facts: Facts) -> None:
    _say(
        f"Wrote {facts['output']} ({_size(facts['bytes'])}) after {facts['steps']} steps in "
        f"{facts['seconds']:.0f} s{_ENDINGS[facts['stopped']]}"
    )
    held_back = facts["held_back"]
    where = f"{held_back} held-back samples" if held_back else "the samples selected on"
    if facts["gained"]:
        _say(f"On {where}: {_figures(facts['before'])} -> {_figures(facts['after'])}")
    else:
        _say(f"Nothing was gained on {where} ({_figures(facts['before'])}): the file is unchanged")
    _say(_drop(facts["after"]["drop"]))
    _checks(facts)


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table

    others = (Column(title, justify="right") for title in titles[1:])
    table = Table(Column(titles[0], overflow="fold"), *others, box=None)
    for row in rows:
        table.add_row(*map(printable, row))
    Console(markup=False, emoji=False, highlight=False).print(table)


def ranking(facts: Facts) -> None:
    by_kl = facts["layers"][0]["kl"] is not None
    rows = (
        (
            layer["name"],
            f"{layer['weights']:,}",
            f"{layer['drop']:.2f} ± {layer['uncertainty']:.2f}",
            f"{layer['kl']:.5f}" if by_kl else f"{layer['snr_db']:.1f}",
        )
        for layer in facts["layers"]
    )
    _table(("layer", "weights", "drop", "KL" if by_kl else "SNR dB"), rows)
    _say(
        f"Most sensitive first, by {facts['ranked_by']} on {facts['samples']} samples. "
        f"Drop is in {_POINTS[facts['measure']]}, with its 95% interval."
    )


def scores(facts: Facts) -> None:
    _say(f"{facts['samples']} samples: {_figures(facts)}")


def exported(facts: Facts) -> None:
    _say(f"Wrote {facts['output']}: {_size(facts['bytes'])}, int8 QDQ, opset {facts['opset']}")


def layers(facts: Facts) -> None:
    rows = (
        (
            layer["name"],
            "x".join(map(str, layer["shape"])),
            f"{layer['weight_bits']:.3g}",
            f"{layer['input_bits']:.3g}",
            f"{layer['bytes']:,}",
            "integer" if layer["integer_kernel"] else "float",
        )
        for layer in facts["layers"]
    )
    _table(("layer", "shape", "W bits", "A bits", "bytes", "kernel"), rows)
    integer = sum(layer["integer_kernel"] for layer in facts["layers"])
    _say(
        f"{_size(facts['bytes'])}; {integer} of {len(facts['layers'])} layers run on integer "
        "kernels in ONNX Runtime"
    )


def saved(facts: Facts) -> None:
    _say(f"Wrote {facts['output']}: the outputs of {facts['samples']} samples")


def classes(facts: Facts) -> None:
    for row in facts["results"]:
        pairs = zip(row["classes"], row["probabilities"], strict=True)
        _say(f"{row['input']}: {', '.join(f'{number} ({share:.1%})' for number, share in pairs)}")


def timings(facts: Facts) -> None:
    if steps := facts.get("layers"):
        rows = (
            (
                x["name"],
                x["kernel"],
                f"{x['milliseconds']:.3f}",
                f"{x['share_of_peak']:.0%}" if x["products"] else "",
            )
            for x in steps
        )
        _table(("layer", "kernel", "ms", "of peak"), rows)
        _say(f"Measured peak: {facts['peak_products'] / 1e9:.0f} G products a second.")
    shapes = ", ".join("x".join(map(str, shape)) for shape in facts["inputs"].values())
    _say(f"{facts['processor']} ({facts['instructions']})")
    _say(f"Threads: {facts['threads']}, input: {shapes}")
    own = facts["milliseconds"]["halfbyte"]
    for name, milliseconds in facts["milliseconds"].items():
        ratio = "" if name == "halfbyte" else f"  {milliseconds / own:.2f}x halfbyte's time"
        _say(f"{name:<13}{milliseconds:9.3f} ms{ratio}")

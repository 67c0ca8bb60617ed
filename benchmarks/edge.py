"""Seven edge models, each on its own task, beside ONNX Runtime's int8 at its best settings."""

import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from edge_scoring import Judge, load_scorer
from protocol import latencies, measure_with_output, print_header, print_row

from halfbyte.api.bench import processor
from halfbyte.onnxkit.runtime import open_session

OURS = {"halfbyte": (), "halfbyte --weights 8": ("--weights=8",)}


@dataclass(frozen=True)
class Made:
    """`facts` is the JSON that the command printed."""

    seconds: float
    peak_gb: float
    facts: dict[str, Any]


@dataclass(frozen=True)
class Row:
    """A file for each seed, and how each was made, where that is known."""

    title: str
    files: Sequence[Path]
    made: Sequence[Made] = ()


def make(file: Path, command: Sequence[object]) -> Made:
    """Run the command that writes `file`, unless it and the record of its cost are there."""
    record = file.with_suffix(".json")
    if not (file.exists() and record.exists()):
        seconds, peak, printed = measure_with_output(command)
        record.write_text(json.dumps(asdict(Made(seconds, peak, json.loads(printed)))))
    return Made(**json.loads(record.read_text()))


def our_rows(model: Path, samples: np.ndarray, seeds: int, scratch: Path) -> Iterator[Row]:
    np.save(data := scratch / "samples.npy", samples)
    command = "-m", "halfbyte", "quantize", model, "--data", data, "--threads=1", "--json"
    for title, options in OURS.items():
        files = [scratch / f"{title} {seed}.onnx" for seed in range(seeds)]
        made = [
            make(file, [*command, *options, f"--seed={seed}", "-o", file])
            for seed, file in enumerate(files)
        ]
        yield Row(title, files, made)


def peer_rows(data: Path, name: str, samples: int, folder: Path) -> Iterator[Row]:
    script = Path(__file__).with_name("edge_peer.py")
    made = make(folder / f"{name}.onnx", [script, data, name, folder, f"--samples={samples}"])
    for file, settings in made.facts.items():
        chosen = ", ".join(f"{key}={value}" for key, value in settings.items())
        yield Row(f"ONNX Runtime int8 ({chosen})", [folder / file], [made])


def spread(values: Sequence[float], form: str) -> str:
    """Return the mean, with the range if the values differ."""
    if not values:
        return ""
    low, mean, high = (format(x, form) for x in (min(values), np.mean(values), max(values)))
    return mean if low == high else f"{mean} ({low} to {high})"


def print_rows(name: str, model: Any, judge: Judge, rows: Sequence[Row]) -> None:
    feeds = {open_session(model.file.read_bytes()).get_inputs()[0].name: model.calibration(1)}
    files = [model.file, *(row.files[0] for row in rows)]
    float_ms, *times = latencies(files, feeds)["ONNX Runtime"]
    size, exact = f"{model.file.stat().st_size:,}", judge.float_metric
    print_row([name, "float", f"{exact:.2f}", "", "", size, "", "", f"{float_ms:.3g}", ""])
    sign = 1 if model.higher_is_better else -1
    for row, ms in zip(rows, times, strict=True):
        metrics, errors = zip(*map(judge.judge, row.files), strict=True)
        means = (f"{key} {np.mean([own[key] for own in errors]):.4g}" for key in errors[0])
        cells = [
            spread(metrics, ".2f"),
            f"{sign * (exact - np.mean(metrics)):.2f}",
            ", ".join(means),
            f"{np.mean([file.stat().st_size for file in row.files]):,.0f}",
            spread([made.seconds for made in row.made], ".0f"),
            spread([made.peak_gb for made in row.made], ".1f"),
            f"{ms:.3g}",
            spread([len(made.facts["wide"]) for made in row.made if "wide" in made.facts], ".3g"),
        ]
        print_row([name, row.title, *cells])


def main(
    data: Annotated[Path, typer.Argument(help="Holds edge/ and coco/, and lies beside edge.py.")],
    only: Annotated[list[str] | None, typer.Option(help="Models to run, as 'yolo*'.")] = None,
    seeds: Annotated[int, typer.Option(help="Runs of halfbyte to average; 0 leaves it out.")] = 1,
    peer: Annotated[bool, typer.Option(help="Run ONNX Runtime's quantizer too.")] = True,
    keep: Annotated[
        Path | None, typer.Option(help="Keep the peer's files here, and reuse any found.")
    ] = None,
    also: Annotated[
        list[Path] | None, typer.Option(help="Add rows for a folder of NAME.onnx.", exists=True)
    ] = None,
    samples: Annotated[int, typer.Option(min=2)] = 128,
) -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    scorer = load_scorer(data)
    print(processor(), end="\n\n")
    costs = "bytes", "seconds", "peak GB", "ms", "float activations"
    print_header("model", "", "metric", "lost", "against float", *costs)
    for name, model in scorer.MODELS.items():
        if not any(fnmatch(name, pattern) for pattern in only or ["*"]):
            continue
        with tempfile.TemporaryDirectory() as scratch:
            rows: list[Row] = []
            if seeds:
                rows += our_rows(model.file, model.calibration(samples), seeds, Path(scratch))
            if peer:
                (folder := keep or Path(scratch)).mkdir(parents=True, exist_ok=True)
                rows += peer_rows(data, name, samples, folder)
            others = (folder / f"{name}.onnx" for folder in also or [])
            rows += [Row(file.parent.name, [file]) for file in others if file.exists()]
            print_rows(name, model, Judge(scorer, name), rows)


if __name__ == "__main__":
    typer.run(main)

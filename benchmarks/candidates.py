"""Time one generation of model fitness for every layer: whole reruns, threads, and Ray."""

import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx
import typer
from protocol import Task, print_header, print_row

import halfbyte
from halfbyte._support.progress import untracked
from halfbyte.data.calibration import Sampling, gather
from halfbyte.evolution.candidates import Change, LocalScorer
from halfbyte.evolution.cluster import RayScorer, connected
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.methods.evolution import mutate
from halfbyte.onnxkit.runtime import Session
from halfbyte.scoring.evidence import shown_samples, tasks_of
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.simulate.rerun import fastest_device


class WholeScorer:
    """The obvious way: load each candidate into ONNX Runtime, and run all of it on all cores."""

    def __init__(self, network: Quantization, scored: SampleSet) -> None:
        self._network, self._scored = network, scored

    def results(self, changes: Sequence[Change]) -> None:
        for change in changes:
            layers = dict(self._network.layers)
            layers[change.layer] = change.applied(layers[change.layer])
            self._scored.evaluate(
                Session(write(replace(self._network, layers=layers), packed=False))
            )


def main(
    data: Annotated[Path, typer.Argument(help="Holds imagenet/ and cifar100/.")],
    model: str = "timm/resnet18.tv_in1k",
    samples: int = 48,
    population: int = 2,
) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        task = Task(model, data, Path(scratch))
        images, reference = task.calibration_array(samples), Session(onnx.load(task.float_file))
        network = read(halfbyte.quantize(task.float_file, images, method="nearest").to_onnx())
    gathered = gather(
        reference, images, None, task.preprocessing, Sampling(samples, 0), 0, untracked
    )
    tasks = tasks_of(reference, shown_samples(gathered)[0], "classify")
    scored = SampleSet(gathered, gathered.fitted, reference, tasks, 8, False)
    rng = np.random.default_rng(0)
    threads, device = os.cpu_count() or 1, fastest_device(network, None)
    with connected("local", threads) as ray:
        scorers = {
            "whole model in ONNX Runtime": WholeScorer(network, scored),
            "threads": LocalScorer(network, scored.batches, scored.answers, threads, device),
            "Ray": RayScorer(ray, network, scored, population, device),
        }
        seconds: dict[str, list[list[float]]] = {name: [] for name in scorers}
        for layer, record in network.layers.items():
            limits = record.codes.min(), record.codes.max()
            mutants = (mutate(record.codes, *limits, 0.02, (1, 2), rng) for _ in range(population))
            changes = [Change.between(layer, record, replace(record, codes=x)) for x in mutants]
            for name, scorer in scorers.items():
                # A layer's first generation also computes the values that enter it.
                generations = 1 if isinstance(scorer, WholeScorer) else 2
                seconds[name].append([_timed(scorer, changes) for _ in range(generations)])
    print_header(
        "", "first generation, s", "later ones, s", "candidates a second, mean over layers"
    )
    for name, times in seconds.items():
        first, later = np.array(times)[:, [0, -1]].T
        rate = np.mean(2 * population / (first + later))
        print_row([name, f"{np.mean(first[1:]):.2f}", f"{np.mean(later):.2f}", f"{rate:.1f}"])


def _timed(scorer: WholeScorer | LocalScorer | RayScorer, changes: Sequence[Change]) -> float:
    started = time.perf_counter()
    scorer.results(changes)
    return time.perf_counter() - started


if __name__ == "__main__":
    typer.run(main)

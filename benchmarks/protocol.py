"""The data, the scoring and the measurements that the benchmarks share. See docs/results.md."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx

from halfbyte._support.timing import median_milliseconds
from halfbyte.api.bench import stock_runtimes
from halfbyte.api.sources import open_model
from halfbyte.data.folders import find_images
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import batches, read_samples
from halfbyte.data.targets import Target
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.runtime import Session, model_inputs
from halfbyte.recipes.effort import Effort
from halfbyte.scoring.evaluator import Evaluator, Scores
from halfbyte.tasks import recognise
from halfbyte.tasks.task import Evidence

CIFAR = "cifar100/resnet32.onnx"
_CIFAR_LEVELS = {"mean": (0.5070, 0.4865, 0.4409), "std": (0.2673, 0.2564, 0.2761)}
_CHECKED = 32

Predictor = Callable[[np.ndarray], np.ndarray]


@dataclass
class Task:
    """One float model, with its calibration and evaluation data under `root`."""

    name: str
    root: Path
    scratch: Path
    limit: int | None = None

    def __post_init__(self) -> None:
        self.cifar = self.name == CIFAR
        self.model = str(self.root / CIFAR) if self.cifar else self.name
        source = open_model(self.model, Preprocessing(**_CIFAR_LEVELS if self.cifar else {}))[0]
        self.float_file = self.scratch / "float.onnx"
        onnx.save(source.proto, self.float_file)
        self.inputs = model_inputs(source.proto)
        self.preprocessing = source.preprocessing

    def calibration(self, count: int) -> tuple[Path, Path]:
        """Return the first `count` calibration samples, and the last few for the closing check."""
        paths = []
        for part, chosen in ((f"first{count}", slice(count)), ("last", slice(-_CHECKED, None))):
            path = self.scratch / (f"{part}.npz" if self.cifar else part)
            if self.cifar:
                arrays = np.load(self.root / "cifar100/calibration.npz")
                np.savez(path, **{name: arrays[name][chosen] for name in ("images", "labels")})
            elif not path.exists():
                path.mkdir()
                folder = self.root / "imagenet/calibration"
                for file in (*find_images(folder)[chosen], folder / "labels.txt"):
                    (path / file.name).symlink_to(file.resolve())
            paths.append(path)
        return paths[0], paths[1]

    def calibration_array(self, count: int) -> np.ndarray:
        samples = read_samples(self.calibration(count)[0], self.inputs)
        name = self.inputs[0].name
        return np.concatenate([s.feeds(self.inputs, self.preprocessing)[name] for s in samples])

    def quantize(self, output: Path, samples: int, *options: str) -> tuple[float, float]:
        """Run the command; return its seconds and peak GB. No `samples` means no data."""
        command = self._command("quantize", self.model, output)
        if samples:
            data, checked = self.calibration(samples)
            command += ["--data", data, "--eval-data", checked]
            command += [f"--samples={samples}"] if samples > Effort.samples else []
        return measure([*command, *options])

    def evolve(self, start: Path, output: Path, samples: int, *options: str) -> tuple[float, float]:
        """Run the command on the first `samples`, which include those that it holds back."""
        inputs = "--reference", self.model, "--data", self.calibration(samples)[0]
        command = self._command("evolve", start, output)
        return measure([*command, *inputs, f"--samples={samples}", *options])

    def _command(self, verb: str, source: object, output: Path) -> list[object]:
        levels = [f"--{k}={','.join(map(str, v))}" for k, v in _CIFAR_LEVELS.items()]
        return ["-m", "halfbyte", verb, source, "-o", output, *(levels if self.cifar else [])]

    def _evaluation(self) -> Iterator[tuple[np.ndarray, list[Target]]]:
        # The ImageNet images are 227×227: a 224 crop takes no further zoom, and a larger one fills.
        side = self.inputs[0].shape[-1]
        framing = self.preprocessing
        if not self.cifar:
            framing = Preprocessing(resize=side * 227 // 224).over(framing)
        path = self.root / ("cifar100/test.npz" if self.cifar else "imagenet/eval")
        samples = list(read_samples(path, self.inputs, limit=self.limit, labelled=True))
        labels = iter([Target(np.array(sample.label), sample.source) for sample in samples])
        for feeds in batches((sample.feeds(self.inputs, framing) for sample in samples), 4):
            (images,) = feeds.values()
            yield images, [next(labels) for _ in images]

    @cached_property
    def _float_outputs(self) -> list[np.ndarray]:
        predict = predictor(self.float_file)
        return [predict(images) for images, _ in self._evaluation()]

    def score(self, predict: Predictor) -> Scores:
        first = self._float_outputs[0]
        tasks = recognise(Evidence([first], len(first)), "classify")
        pairs = zip(self._float_outputs, self._evaluation(), strict=True)
        compared = (
            ([predict(images)], [wanted], len(images), truth) for wanted, (images, truth) in pairs
        )
        return Evaluator(tasks).evaluate(compared).scores()


def predictor(path: Path) -> Predictor:
    session = Session(onnx.load(path))
    return lambda images: session.run({session.inputs[0].name: images})[0]


def measure(arguments: Sequence[object]) -> tuple[float, float]:
    """Run Python in a new process; return its seconds and peak GB, start-up included."""
    return measure_with_output(arguments)[:2]


def measure_with_output(arguments: Sequence[object]) -> tuple[float, float, str]:
    # A forked child inherits its parent's peak, so a small process stands in between.
    relay = (
        "import resource, subprocess, sys;"
        "subprocess.run(sys.argv[1:], check=True);"
        "print();print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    started = time.perf_counter()
    command = [sys.executable, "-c", relay, sys.executable, *map(str, arguments)]
    *printed, peak = subprocess.check_output(command, text=True).splitlines()
    return time.perf_counter() - started, int(peak) * 1024 / 1e9, "\n".join(printed)


def latencies(files: Sequence[Path], feeds: Feeds) -> dict[str, list[float]]:
    """Return each file's median milliseconds on one thread by runtime, timed in turns."""
    rows = [stock_runtimes(file.read_bytes(), feeds, 1) for file in files]
    return {name: median_milliseconds([row[name] for row in rows], 40) for name in rows[0]}


def print_row(cells: Iterable[object]) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*titles: str) -> None:
    print_row(titles)
    print_row(["---"] * len(titles))

"""Search the settings of ONNX Runtime's static int8 quantizer for one edge model.

Three quarters of the calibration samples set the ranges, and the rest choose among the settings.
"""

import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import halfbyte  # noqa: F401  It turns telemetry off, and so comes first.

# isort: split
import numpy as np
import onnx
import typer
from edge_scoring import Judge, load_scorer
from llvmlite.binding import get_host_cpu_features
from onnxruntime import quantization as ort
from onnxruntime.quantization import calibrate
from peers import Reader
from protocol import latencies

LAYERS = ["Conv", "ConvTranspose", "Gemm", "MatMul"]
PERCENTILES = (99.9, 99.99, 99.999)
# Full 8-bit weights saturate without VNNI.
VNNI = any(on and "vnni" in name for name, on in get_host_cpu_features().items())
# Histograms are slow, so they see only as many samples as hold this many activations.
_HISTOGRAM_VALUES = 1e9
# A change must gain more than this share of the error, since most changes cost speed or bytes.
_LEAST_GAIN = 0.02
_LEAST_SPEEDUP = 0.05
# With more of its first layers in float, the file would hardly be int8.
_MOST_FLOAT_SHARE = 0.1


class Settings(NamedTuple):
    """The `tail` is all that follows the last layers."""

    operators: str = "all"
    float_end: str = "nothing"
    float_first_layers: int = 0
    ranges: str = "MinMax"
    reduce_range: bool = not VNNI
    activations: str = "QUInt8"


CHOICES: dict[str, tuple[Any, ...]] = {
    "float_end": ("nothing", "tail", "tail and last layers"),
    "ranges": ("MinMax", "MinMax averaged", *(f"Percentile {x}" for x in PERCENTILES), "Entropy"),
    "float_first_layers": (0, 1, 2, 4, 8),
    "reduce_range": (False, True) if VNNI else (True,),
}


def prepare(source: Path, output: Path) -> onnx.GraphProto:
    model = onnx.load(source)
    if next(x.version for x in model.opset_import if not x.domain) < 13:  # Scales by channel.
        model = onnx.version_converter.convert_version(model, 13)
        model.ir_version = max(model.ir_version, 7)
    onnx.save(model, output)
    ort.quant_pre_process(output, output, skip_symbolic_shape=True)
    model = onnx.load(output)
    for index, node in enumerate(model.graph.node):  # Nodes are excluded by name.
        node.name = f"n{index}"
    onnx.save(model, output)
    return model.graph


def layer_places(graph: onnx.GraphProto) -> list[int]:
    return [index for index, node in enumerate(graph.node) if node.op_type in LAYERS]


def excluded(graph: onnx.GraphProto, settings: Settings) -> list[str]:
    count = settings.float_first_layers
    nodes = list(graph.node[: layer_places(graph)[count]]) if count else []
    before_layer = set[str]()
    for node in reversed(graph.node) if settings.float_end != "nothing" else ():
        layer, inner = node.op_type in LAYERS, not before_layer.isdisjoint(node.output)
        if layer or inner:
            before_layer.update(filter(None, node.input))
        if not inner and not (layer and settings.float_end == "tail"):
            nodes.append(node)
    return [node.name for node in nodes]


def all_ranges(model: Path, name: str, samples: np.ndarray) -> Iterator[tuple[str, Any]]:
    """Yield each method's ranges. `quantize_static` would hold all activations for a histogram,
    and gives Entropy too few bins to clip anything, so the calibrators are driven from here."""

    def calibrator(method: str, **options: object) -> Any:
        augmented = model.with_name("augmented.onnx")
        kind = ort.CalibrationMethod[method]
        return calibrate.create_calibrator(model, None, augmented, kind, extra_options=options)

    def fed(calibrator: Any, count: int, step: int) -> Any:
        for start in range(0, count, step):
            calibrator.collect_data(Reader(name, samples[:count][start : start + step]))
        return calibrator

    percentile = calibrator("Percentile", symmetric=False)
    values = sum(y.size for y in percentile.infer_session.run(None, {name: samples[:1]}))
    few = int(np.clip(_HISTOGRAM_VALUES // values, 1, len(samples)))
    yield "MinMax", fed(calibrator("MinMax"), len(samples), len(samples)).compute_data()
    yield "MinMax averaged", fed(calibrator("MinMax", moving_average=True), few, few).compute_data()
    fed(percentile, few, max(few // 16, 1))
    for share in PERCENTILES:
        percentile.collector.percentile = share
        yield f"Percentile {share}", percentile.compute_data()
    few = max(few // 4, 1)
    yield "Entropy", fed(calibrator("Entropy", num_bins=512), few, max(few // 2, 1)).compute_data()


def search(source: Path, samples: np.ndarray, judge: Judge, folder: Path) -> dict[Settings, Path]:
    """Return the best file and, if that quantizes only layers, the best with all operators."""
    graph = prepare(source, model := folder / "prepared.onnx")
    for method, ranges in all_ranges(model, graph.input[0].name, samples):
        bounds = {name: ranges[name].range_value for name in ranges}
        plain = calibrate.TensorsData(ort.CalibrationMethod.MinMax, bounds)
        calibrate.save_tensors_data(plain, folder / f"{method}.json")

    most = max(_MOST_FLOAT_SHARE * len(layer_places(graph)), 1)
    choices = CHOICES | {
        "float_first_layers": [x for x in CHOICES["float_first_layers"] if x <= most]
    }

    @cache
    def tried(settings: Settings) -> tuple[float, Path]:
        file = folder / f"{tried.cache_info().currsize}.onnx"
        ort.quantize_static(
            model,
            file,
            op_types_to_quantize=None if settings.operators == "all" else LAYERS,
            per_channel=True,
            reduce_range=settings.reduce_range,
            activation_type=ort.QuantType[settings.activations],
            nodes_to_exclude=excluded(graph, settings),
            calibration_cache_path=folder / f"{settings.ranges}.json",
        )
        error = float(np.nan_to_num(judge.error(file), nan=np.inf))
        print(f"{error:.5f}", *settings, sep=", ", file=sys.stderr)
        return error, file

    def better(old: Settings, new: Settings) -> Settings:
        return new if tried(new)[0] < (1 - _LEAST_GAIN) * tried(old)[0] else old

    def sweep(best: Settings, fields: Iterable[str]) -> Settings:
        for field in fields:
            for choice in choices[field]:
                best = better(best, best._replace(**{field: choice}))
        return best

    def faster(unsigned: Settings) -> Settings:
        """Signed activations have the same grid, and differ in the kernels that they reach."""
        both = unsigned, unsigned._replace(activations="QInt8")
        files, feeds = [tried(x)[1] for x in both], {graph.input[0].name: samples[:1]}
        unsigned_ms, signed_ms = latencies(files, feeds)["ONNX Runtime"]
        return both[signed_ms < (1 - _LEAST_SPEEDUP) * unsigned_ms]

    whole = sweep(Settings(), [*choices, "ranges", "float_end"])
    best = better(whole, sweep(whole._replace(operators="layers"), ["ranges"]))
    return {settings: tried(settings)[1] for settings in map(faster, dict.fromkeys([best, whole]))}


def main(data: Path, name: str, folder: Path, samples: int = 128) -> None:
    """Write NAME.onnx and perhaps NAME.all-operators.onnx, and print their settings as JSON."""
    scorer, chosen = load_scorer(data), {}
    inputs = scorer.MODELS[name].calibration(samples)
    fitted, held_back = np.split(inputs, [len(inputs) * 3 // 4])
    judge = Judge(scorer, name, held_back)
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(None):  # It prints a lot.
        found = search(scorer.MODELS[name].file, fitted, judge, Path(scratch))
        for (settings, file), suffix in zip(found.items(), ("", ".all-operators"), strict=False):
            shutil.copy(file, kept := folder / f"{name}{suffix}.onnx")
            chosen[kept.name] = settings._asdict()
    print(json.dumps(chosen))


if __name__ == "__main__":
    typer.run(main)

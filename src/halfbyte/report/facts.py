"""Measure what the report shows beyond what a run finds anyway."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.inspection import class_names, inspection
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.format.sizes import byte_counts
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import name_of
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.ranking import ranked_layers
from halfbyte.recipes.settings import Settings
from halfbyte.report.verdict import verdict
from halfbyte.report.worst import worst_samples
from halfbyte.scoring.estimate import LayerEstimate
from halfbyte.scoring.evaluator import Evaluation, LayerSensitivity
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.scoring.user_metric import Metric
from halfbyte.simulate.simulation import Simulation
from halfbyte.tasks import unit

_RANKED_SAMPLES = 16
_HISTOGRAM_SAMPLES = 8
_HISTOGRAMS = 12
_ROLES = {"Identity": "copy"}
_VALUES = 1 << 17


def sensitivity_section(
    layers: Sequence[LayerSensitivity],
    reference: Evaluation,
    method: str,
    estimated: Sequence[LayerEstimate] = (),
) -> dict[str, Any]:
    by_kl = reference.criterion == "KL"
    rows = [asdict(layer) | {"cost": layer.kl if by_kl else layer.drop} for layer in layers]
    label = "KL from float" if by_kl else f"drop: {unit(reference.measure)}"
    method = f"{method} and scored on {reference.samples} samples."
    if not (by_kl or reference.has_truth):
        method += " The order is by distance from float, which is steadier than the drop."
    facts = {"layers": rows, "criterion": label, "method": method, "estimated": estimated}
    return {"sensitivity": facts}


def model_sections(
    settings: Settings,
    written: Callable[[], onnx.ModelProto],
    findings: Mapping[str, Any],
    model: FloatModel,
    calibration: Calibration,
    metric: Metric | None,
    checked_on: str,
    progress: Tracker,
    names: Mapping[str, str] | None = None,
) -> dict[str, Any]:
    """`names` gives the float model's name for each quantized layer, where they differ."""
    network, indices, file = model.network, calibration.judged, inspection(proto := written())
    session = Session(proto, network.threads)
    samples = _judged(model, calibration, metric)
    result, times = samples.evaluate(session), findings.get("milliseconds")
    ship = verdict(model, session, result, samples, calibration, times, progress)
    ship |= {"checked_on": checked_on, "collapsed": file.notes.get("collapsed")}
    bits = {(names or {}).get(x.name, x.name): round(x.weight_bits) for x in file.layers}
    bits = {name: width for name, width in bits.items() if width <= 8}
    few = model.sample_set(calibration, indices[:_RANKED_SAMPLES], labelled=False)
    ranked = ranked_layers(Plan.start(network, settings), few, bits, {}, progress)
    method = "Each layer's weights were rounded to nearest alone, at its width in the file,"
    batches = network.batches(calibration, indices[:_HISTOGRAM_SAMPLES])
    return sensitivity_section(ranked, few.reference, method) | {
        "ship": ship,
        "worst": worst_samples(model, session, result, calibration, class_names(proto)),
        "parts": byte_counts(proto),
        "layers": [asdict(layer) for layer in file.layers],
        "left_float": findings.get("left_float", {}),
        "clipping": _clipping(read(proto), batches, network.device) if file.notes else [],
        "evolution": findings if "history" in findings else None,
    }


def _judged(model: FloatModel, calibration: Calibration, metric: Metric | None) -> SampleSet:
    try:
        return model.sample_set(calibration, calibration.judged, metric)
    except HalfbyteError:  # The run itself has already refused such labels, or done without them.
        if metric:
            raise
        return model.sample_set(calibration, calibration.judged, labelled=False)


def _clipping(
    network: Quantization, batches: Iterable[Feeds], device: torch.device
) -> list[dict[str, Any]]:
    """Return a histogram of the values before rounding, for the grids that clip most."""
    seen: dict[str, list[Tensor]] = defaultdict(list)
    beyond: dict[str, list[float]] = defaultdict(list)

    def watch(name: str, values: Tensor) -> None:
        grid = simulation.grid(name, values)
        if grid and values.numel():
            # Below a grid that starts at zero lies what its ReLU removes.
            steps = (values / grid.scale).round()
            outside = (steps > grid.high) | ((steps < grid.low) & (grid.low < 0))
            beyond[name].append(float(outside.float().mean()))
            flat = values.ravel() if grid.low.min() < 0 else values.ravel().relu()
            seen[name] += [
                flat[:: -(-len(flat) * _HISTOGRAM_SAMPLES // _VALUES) | 1].clone(),
                torch.stack(flat.aminmax()),
            ]

    simulation = Simulation(network, device, watch)
    for feeds in batches:
        simulation.run(feeds)
    layer_of: dict[str, str] = {}
    nearest = next(iter(network.layers))
    for node in network.model.graph:
        nearest = name_of(node) if node.name in network.layers else nearest
        role = _ROLES.get(node.op_type, node.op_type)
        label = nearest if node.name == nearest else f"{nearest}, {role}"
        layer_of |= {name_of(value): label for value in node.outputs}
    rows = []
    for name in sorted(seen, key=lambda name: -np.mean(beyond[name]))[:_HISTOGRAMS]:
        grid = network.activations[name]
        ends = [
            -(grid.scale * grid.zero_point).max(),
            (grid.scale * (grid.top_code - grid.zero_point)).max(),
        ]
        counts, edges = np.histogram(torch.cat(seen[name]).double().numpy(force=True), 60)
        row = {"name": layer_of[name], "counts": counts, "edges": edges, "ends": ends}
        rows.append(row | {"clipped": float(np.mean(beyond[name]))})
    return rows

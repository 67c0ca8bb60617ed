"""Measure what the report shows beyond what a run finds anyway."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from importlib.metadata import version
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfbyte.api.inspect import inspect
from halfbyte.api.model import QuantizedModel
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.nodes import name_of
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.job import Job
from halfbyte.recipes.ranking import ranked_layers
from halfbyte.recipes.verification import latencies
from halfbyte.report.page import render
from halfbyte.scoring.evaluator import Evaluator, LayerSensitivity
from halfbyte.scoring.user_metric import Metric
from halfbyte.simulate.simulation import Simulation

_RANKED_SAMPLES = 16
_HISTOGRAM_SAMPLES = 8
_HISTOGRAMS = 12
_ROLES = {"Identity": "copy"}
_VALUES = 1 << 17


def sensitivity_page(
    layers: Sequence[LayerSensitivity], evaluator: Evaluator, command: str
) -> bytes:
    method = f"Each layer was quantized alone and scored on {evaluator.samples} samples."
    return _page("sensitivity", command, _hurt(layers, evaluator, method))


def model_page(
    model: QuantizedModel,
    job: Job,
    reference: Session,
    metric: Metric | None,
    checked_on: str,
    command: str,
    names: Mapping[str, str] | None = None,
) -> bytes:
    """`job` holds the float model, untouched. `names` gives its name for each quantized layer."""
    calibration, proto = job.calibration, model.to_onnx()
    indices = calibration.judged
    evaluator, session = job.evaluator(indices, reference, metric), Session(proto, job.threads)
    grade, layers = evaluator.sit(session), [asdict(layer) for layer in inspect(model).layers]
    kl, snr_db = evaluator.closeness(grade)
    ship = {
        "bytes": len(model.content),
        "float_bytes": reference.bytes,
        "drop": asdict(evaluator.drop(grade)),
        "score": grade.score,
        "kl": kl,
        "snr_db": snr_db,
        "checked_on": checked_on,
        "collapsed": model.notes.get("collapsed"),
        "milliseconds": model.findings.get("milliseconds")
        or latencies(reference, session, calibration.samples[0]),
    }
    own = {layer.name for layer in job.network.layers}
    widths = {(names or {}).get(x["name"], x["name"]): round(x["weight_bits"]) for x in layers}
    widths = {name: bits for name, bits in widths.items() if name in own and bits <= 8}
    few = job.evaluator(indices[:_RANKED_SAMPLES], reference, labelled=False)
    method = (
        "Each layer's weights were rounded to nearest alone, at its width in the file, and scored "
        f"on {few.samples} samples."
    )
    evolution = model.findings if "history" in model.findings else None
    return _page(
        "evolve" if evolution else "quantize",
        command,
        _hurt(ranked_layers(job, few, widths), few, method),
        ship=ship,
        layers=layers,
        left_float=model.findings.get("left_float", {}),
        clipping=_clipping(read(proto), job, indices) if model.notes else [],
        evolution=evolution,
    )


def _page(verb: str, command: str, hurt: dict[str, Any], **sections: Any) -> bytes:
    absent = dict.fromkeys(["ship", "layers", "evolution"])
    facts = {"verb": verb, "command": command, "version": version("halfbyte"), "hurt": hurt}
    return render(absent | facts | sections)


def _hurt(layers: Sequence[LayerSensitivity], evaluator: Evaluator, method: str) -> dict[str, Any]:
    by_kl = evaluator.criterion == "KL"
    rows = [asdict(layer) | {"cost": layer.kl if by_kl else layer.drop} for layer in layers]
    label = "KL from float" if by_kl else f"drop in points ({evaluator.criterion})"
    return {"layers": rows, "criterion": label, "method": method}


def _clipping(network: Quantization, job: Job, indices: Sequence[int]) -> list[dict[str, Any]]:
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

    simulation = Simulation(network, job.network.device, watch)
    for feeds in job.batches(indices[:_HISTOGRAM_SAMPLES]):
        simulation.run(feeds)
    layer_of: dict[str, str] = {}
    nearest = next(iter(network.layers))
    for node in network.model.graph:
        nearest = name_of(node) if node.name in network.layers else nearest
        label = (
            nearest
            if node.name == nearest
            else f"{nearest}, {_ROLES.get(node.op_type, node.op_type)}"
        )
        layer_of |= {name_of(value): label for value in node.outputs}
    rows = []
    for name in sorted(seen, key=lambda name: -np.mean(beyond[name]))[:_HISTOGRAMS]:
        grid = network.activations[name]
        ends = [
            -(grid.scale * grid.zero_point).max(),
            (grid.scale * (grid.top_code - grid.zero_point)).max(),
        ]
        counts, edges = np.histogram(torch.cat(seen[name]).double().numpy(force=True), 60)
        share = float(np.mean(beyond[name]))
        rows.append(
            {
                "name": layer_of[name],
                "counts": counts,
                "edges": edges,
                "ends": ends,
                "clipped": share,
            }
        )
    return rows

"""Pair a quantized file's layers with the float model's, and take over files from other tools."""

from collections.abc import Callable, Mapping

import numpy as np
import onnx

from halfbyte._support.errors import HalfbyteError
from halfbyte.format.foreign import ForeignLayer, read_foreign
from halfbyte.format.records import Quantization
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.methods.grid import code_limits
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.settings import FLOAT, Settings, Width
from halfbyte.simulate.recording import integer_input, layer_record

_COMPARED_ROWS = 64
_LEAST_LIKENESS = 0.4


def _likeness(weight: np.ndarray, layer: Layer) -> float:
    """Return the mean cosine between rows, which folding a BatchNorm does not change."""
    if weight.shape != layer.weight.shape:
        return -1.0
    a, b = (
        x[:_COMPARED_ROWS].reshape(-1, layer.fan_in).astype(np.float64)
        for x in (weight, layer.weight)
    )
    norms = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return (
        float(np.abs((a * b).sum(1)[norms > 0] / norms[norms > 0]).mean()) if norms.any() else 1.0
    )


def _wrong_reference(name: str) -> HalfbyteError:
    return HalfbyteError(
        f"no layer of the reference resembles {name}; give the float model that the file was "
        "quantized from"
    )


def pair_layers(weights: Mapping[str, np.ndarray], layers: list[Layer]) -> dict[str, Layer]:
    """Return the float layer for each quantized one: its namesake, or else the most alike."""
    free, pairs, scores = {layer.name: layer for layer in layers}, {}, {}
    for name in sorted(weights, key=lambda name: name not in free):
        own = free.get(name)
        alike = own is not None and own.weight.shape == weights[name].shape
        found = {
            x: _likeness(weights[name], x) for x in ([own] if own and alike else free.values())
        }
        if not found or found[best := max(found, key=found.__getitem__)] < 0:
            raise _wrong_reference(name)
        pairs[name], scores[name] = free.pop(best.name), found[best]
    sizes = [weights[name].size for name in scores]
    if np.average(list(scores.values()), weights=sizes) < _LEAST_LIKENESS:
        raise _wrong_reference(min(scores, key=scores.__getitem__))
    return {name: pairs[name] for name in weights}


def adopt(
    proto: onnx.ModelProto, network: Network, make: Callable[[Plan], Quantization]
) -> Quantization:
    """Rebuild another tool's QDQ file on the float graph, in the form that gets integer kernels.

    It keeps its widths and kind of scales, and its codes wherever they suit that form.
    """
    found = read_foreign(proto)
    pairs = pair_layers({name: x.steps for name, x in found.items()}, network.layers)
    own = {pairs[name].name: layer for name, layer in found.items()}
    inputs = [layer.input_bits for layer in own.values() if layer.input_bits]
    overrides = {layer.name: Width(FLOAT, FLOAT) for layer in network.layers}
    overrides |= {name: Width(x.bits, x.input_bits or 8, kept=True) for name, x in own.items()}
    settings = Settings(
        method="nearest",
        weights=min(layer.bits for layer in own.values()),
        activations=min(inputs, default=FLOAT),
        scales=_kind(list(own.values())),
    )
    result = make(plan := Plan.start(network, settings, overrides))
    placed = {node.name: Layer(node) for node in result.model.graph}
    for layer in (placed[x.name] for x in plan.layers):
        theirs, bits = own[layer.name], network.tensor(result.layers[layer.name].bits)
        low, high = (float(limit.max()) for limit in code_limits(bits))
        weight = theirs.steps * theirs.scale.reshape(-1, *[1] * (theirs.steps.ndim - 1))
        # The float layer may have had more folded into it than theirs.
        same = np.linalg.norm(weight - layer.weight) < 0.5 * np.linalg.norm(layer.weight)
        grid = integer_input(result.activations, layer)
        if same and low <= theirs.steps.min() and theirs.steps.max() <= high:
            shape = result.layers[layer.name].scale.shape
            scale = network.tensor(np.broadcast_to(theirs.scale, shape))
            codes, bias = network.tensor(theirs.steps), network.tensor(layer.bias)
            result.layers[layer.name] = layer_record(codes, bits, scale, bias, grid)
    result.notes = {"settings": settings.noted() | {"method": "imported"}}
    return result


def _kind(layers: list[ForeignLayer]) -> str:
    if any(layer.scale.ndim for layer in layers):
        return "channel"
    return "fixed-point" if all(np.frexp(x.scale)[0] == 0.5 for x in layers) else "tensor"

"""Describe a file: its layers' bits, bytes and kernels, and the names of its classes."""

import ast
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from halfbyte._support.errors import damaged_file
from halfbyte.format.reader import read
from halfbyte.format.records import DENSE, LAYER_OPERATORS, TRANSPOSED, Quantization
from halfbyte.format.shortening import restore_names
from halfbyte.onnxkit.nodes import WEIGHTED, is_op, name_layers, name_of
from halfbyte.onnxkit.runtime import integer_kernels

_MOST_LETTERS, _LONGEST_NAME = 1 << 18, 60


@dataclass(frozen=True)
class LayerInfo:
    """Bits are means over channels. `bytes` counts the weights alone. Their `grid` is "uniform",
    "trellis" or "float"."""

    name: str
    operator: str
    shape: tuple[int, ...]
    weight_bits: float
    input_bits: float
    bytes: int
    integer_kernel: bool
    grid: str = "uniform"


@dataclass(frozen=True)
class Inspection:
    bytes: int
    notes: dict[str, Any]
    layers: list[LayerInfo]


def inspection(proto: onnx.ModelProto) -> Inspection:
    with damaged_file():
        named = ir.from_proto(proto)
        restore_names(named)
        name_layers(named.graph)
        fused = integer_kernels(ir.to_proto(named).SerializeToString())
        records = read(proto)
        layers = [_describe(node, records, fused) for node in records.model.graph]
    return Inspection(proto.ByteSize(), records.notes, [layer for layer in layers if layer])


def _describe(node: ir.Node, records: Quantization, fused: set[str]) -> LayerInfo | None:
    name = name_of(node)
    if not is_op(node, *LAYER_OPERATORS, *WEIGHTED):
        return None
    if layer := records.layers.get(name):
        shape, bits, size = layer.codes.shape, float(layer.bits.mean()), layer.weight_bytes
        kind = "trellis" if layer.trellis else "uniform"
    else:
        weight = node.inputs[1]
        while weight is not None and weight.const_value is None:  # Through Cast, Reshape or DQ.
            source = weight.producer()
            if source is None or not source.inputs:
                break
            weight = source.inputs[0]
        if weight is None or (tensor := ir.convenience.get_const_tensor(weight)) is None:
            return None
        shape, bits, size = tuple(tensor.shape.numpy()), tensor.dtype.bitwidth, tensor.nbytes
        kind = "float" if tensor.dtype.is_floating_point() else "uniform"
    grid = records.activations.get(name_of(node.inputs[0]))
    input_bits = 32.0 if grid is None else float(np.mean(grid.bits))
    operator = {DENSE: "MatMul", TRANSPOSED: "ConvTranspose"}.get(node.op_type, node.op_type)
    return LayerInfo(name, operator, shape, bits, input_bits, size, name in fused, kind)


def class_names(proto: onnx.ModelProto) -> dict[int, str]:
    """Return the `names` that Ultralytics stores, as a Python dict or list. Other text is none."""
    text = next((entry.value for entry in proto.metadata_props if entry.key == "names"), "")
    try:
        with warnings.catch_warnings(action="ignore"):  # Of stray backslashes.
            names = ast.literal_eval(text) if len(text) <= _MOST_LETTERS else {}
        pairs = enumerate(names) if isinstance(names, list) else dict(names).items()
        return {int(number): str(name)[:_LONGEST_NAME] for number, name in pairs}
    except (SyntaxError, ValueError, TypeError, OverflowError, MemoryError, RecursionError):
        return {}

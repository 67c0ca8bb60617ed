"""Read the weights of QDQ files that other quantizers wrote."""

from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from halfbyte._support.errors import HalfbyteError, damaged_file
from halfbyte.format.unpacking import Unpacker
from halfbyte.onnxkit.nodes import (
    attribute,
    constant_input,
    is_op,
    name_layers,
    name_of,
    produced_by,
)


@dataclass(frozen=True)
class ForeignLayer:
    """`steps` are codes less their zero point, with output channels first."""

    steps: np.ndarray
    scale: np.ndarray
    bits: int
    input_bits: int | None


@damaged_file()
def read_foreign(proto: onnx.ModelProto) -> dict[str, ForeignLayer]:
    graph = ir.from_proto(proto).graph
    name_layers(graph)
    unpacker, layers = Unpacker(graph), {}
    for node in graph:
        if not is_op(node, "Conv", "Gemm", "MatMul"):
            continue
        decoder = produced_by(node.inputs[1], "DequantizeLinear")
        if decoder is None or (codes := unpacker.array(decoder.inputs[0])) is None:
            continue
        scale, zero = constant_input(decoder, 1), constant_input(decoder, 2)
        flipped = is_op(node, "MatMul") or (is_op(node, "Gemm") and not attribute(node, "transB"))
        kind = ir.DataType.from_numpy(codes.dtype)
        by_output = attribute(decoder, "axis", 1) % codes.ndim == int(flipped)
        if scale is None or scale.ndim > 1 or not (by_output or scale.size == 1) or (
            kind.bitwidth > 8 or not kind.is_integer()
        ):  # fmt: skip
            raise HalfbyteError(
                f"layer {node.name} is not integers of up to 8 bits with a scale per tensor or "
                "output channel; pass the float model to quantize"
            )
        if flipped and codes.ndim != 2:
            continue
        steps = (codes.T if flipped else codes).astype(np.int16)
        if zero is not None:
            steps -= zero.astype(np.int16).reshape(-1, *[1] * (steps.ndim - 1))
        scale = scale.astype(np.float32).reshape(-1 if scale.size > 1 else ())
        layers[name_of(node)] = ForeignLayer(steps, scale, kind.bitwidth, _input_bits(node))
    if not layers:
        raise HalfbyteError(
            "the file has no quantized layers in QDQ form; pass a float model to quantize, or "
            "have ONNX Runtime's quantizer write QuantFormat.QDQ"
        )
    return layers


def _input_bits(layer: ir.Node) -> int | None:
    if (decoder := produced_by(layer.inputs[0], "DequantizeLinear")) is None:
        return None
    zero = constant_input(decoder, 2)
    return 8 if zero is None else min(ir.DataType.from_numpy(zero.dtype).bitwidth, 8)

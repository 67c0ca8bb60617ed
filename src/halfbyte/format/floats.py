"""Which weighted operators do not run on integers, and why."""

from collections.abc import Collection

import onnx_ir as ir

from halfbyte.format.records import LAYER_OPERATORS, TRANSPOSED, Quantization
from halfbyte.onnxkit.nodes import WEIGHTED, constant, is_op, name_of

_LARGE_CONSTANT = 4096


def float_reasons(network: Quantization, kept: Collection[str]) -> dict[str, str]:
    """Return the reason by node name. Those that begin "kernel only" do have narrow weights."""
    main, reasons = network.model.graph, {}
    for node in ir.traversal.RecursiveGraphIterator(main):
        if reason := _reason(network, node, node.graph is main, kept):
            reasons[name_of(node) or name_of(node.outputs[0])] = reason
    return reasons


def _reason(
    network: Quantization, node: ir.Node, outermost: bool, kept: Collection[str]
) -> str | None:
    if outermost and (layer := network.layers.get(name_of(node))):
        if layer.integer:
            return None
        if is_op(node, TRANSPOSED):
            return "kernel only; ONNX Runtime has no integer ConvTranspose"
        if name_of(node) in network.reasons:
            return network.reasons[name_of(node)]
        if layer.offset is not None or not network.activations:
            return "kernel only; the grids asked for have no integer one"
        return "kernel only; its output mixes ranges that no 8-bit grid holds"
    weights = [x for x in map(constant, node.inputs) if x is not None and x.dtype.kind == "f"]
    if not is_op(node, *LAYER_OPERATORS, *WEIGHTED):
        large = any(array.size >= _LARGE_CONSTANT for array in weights)
        return f"{node.op_type} has no quantized form" if large else None
    if not outermost:
        return "inside the body of an If, Loop or Scan"
    if len(node.inputs) < 2 or constant(node.inputs[1]) is None:
        return "its second input is not a constant weight"
    if name_of(node) in kept:
        return network.reasons.get(name_of(node), "it was asked to stay float")
    return "its attributes, bias or weight shape have no quantized form"

"""Follow values forwards: what they reach, and what they pass through on the way."""

from collections.abc import Collection, Iterable

import onnx_ir as ir

from halfbyte.graph.layers import Layer
from halfbyte.onnxkit.nodes import constant, is_op, reads

# Their other operands give only sizes and positions.
_SHAPED = ("Reshape", "Resize", "Expand", "Slice", "Split", "Tile", "Squeeze", "Unsqueeze")
# Their slope has no bound, so they can make a large error of a small one. A body may hold any.
_STEEP = ("Log", "Sqrt", "Reciprocal", "Sign", "ReduceL2", "ReduceLogSum", "LRN",
          "InstanceNormalization", "LayerNormalization", "GroupNormalization", "LpNormalization",
          "RMSNormalization", "MeanVarianceNormalization", "If", "Loop", "Scan")  # fmt: skip


def _data_operands(node: ir.Node) -> list[ir.Value]:
    return (
        [] if is_op(node, "Shape", "Size") else reads(node)[: 1 if is_op(node, *_SHAPED) else None]
    )


def dependents(
    graph: ir.Graph, sources: Iterable[ir.Value], barriers: Collection[ir.Node] = ()
) -> set[ir.Value]:
    """Return `sources` and the values computed from their contents, not through `barriers`."""
    reached = set(sources)
    for node in graph:
        if node not in barriers and reached.intersection(_data_operands(node)):
            reached.update(node.outputs)
    return reached


def _is_steep(node: ir.Node) -> bool:
    if is_op(node, "Div", "Pow"):
        term = constant(node.inputs[1])
        return term is None or (is_op(node, "Pow") and bool((term < 1).any()))
    return is_op(node, *_STEEP) or bool(node.domain)


def steep_paths(graph: ir.Graph, layers: Iterable[Layer]) -> dict[ir.Value, set[Layer]]:
    """Return by value the layers that reach it through a steep operator, and no other layer."""
    by_node = {layer.node: layer for layer in layers}
    nearest: dict[ir.Value, set[Layer]] = {}
    steep: dict[ir.Value, set[Layer]] = {}
    for node in graph:
        if node in by_node:
            nearest[node.outputs[0]] = {by_node[node]}
            continue
        before, through = (
            {layer for value in _data_operands(node) for layer in found.get(value, ())}
            for found in (nearest, steep)
        )
        nearest |= dict.fromkeys(node.outputs, before)
        steep |= dict.fromkeys(node.outputs, before if _is_steep(node) else through)
    return {value: sources for value, sources in steep.items() if sources}

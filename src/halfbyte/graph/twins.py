"""Find parallel branches that compute the same function, as in a siamese network."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence

import onnx_ir as ir

from halfbyte.format.constants import contents
from halfbyte.graph.layers import Layer
from halfbyte.onnxkit.nodes import constant, reads


def _operation(node: ir.Node) -> Hashable:
    settings = sorted((name, repr(entry.value)) for name, entry in node.attributes.items())
    return node.domain, node.op_type, *settings


def alike(layers: Iterable[Layer], key: Callable[[Layer], Hashable]) -> list[list[Layer]]:
    """Divide `layers` into sets with the same key."""
    sets = defaultdict(list)
    for layer in layers:
        sets[key(layer)].append(layer)
    return list(sets.values())


def by_weight(layers: Iterable[Layer]) -> list[list[Layer]]:
    """Divide `layers` into sets with the same weight. Only look-alikes are read whole."""
    return [
        same
        for similar in alike(layers, lambda x: (x.weight.shape, x.weight.flat[:8].tobytes()))
        for same in (alike(similar, lambda x: contents(x.weight)) if similar[1:] else [similar])
    ]


def twin_layers(
    graph: ir.Graph, layers: Sequence[Layer], treatment: Callable[[Layer], Hashable]
) -> list[list[Layer]]:
    """Divide `layers` into sets that share weights, depth and `treatment`. Most hold one layer.

    Each set comes after all those that feed it.
    """
    nodes, depth = {layer.node for layer in layers}, dict[ir.Node | None, int]()
    for node in graph:
        before = (depth.get(value.producer(), 0) for value in reads(node))
        depth[node] = max(before, default=0) + (node in nodes)

    def form(x: Layer) -> Hashable:
        return depth[x.node], x.weight.shape, _operation(x.node), contents(x.bias), treatment(x)

    sets = [twins for similar in alike(layers, form) for twins in by_weight(similar)]
    if len(sets) == len(layers):
        return [[layer] for layer in layers]
    return sorted(sets, key=lambda twins: depth[twins[0].node])


def twin_values(graph: ir.Graph, twins: Iterable[Sequence[Layer]]) -> list[list[ir.Value]]:
    """Return the sets of values that are equal when twin layers' inputs are."""
    sets = [layers for layers in twins if len(layers) > 1]
    leader = {x.output: layers[0].output for layers in sets for x in layers}
    first: dict[Hashable, ir.Node] = {}
    for node in graph:
        if node.outputs[0] not in leader and any(value in leader for value in node.inputs):
            operands = (
                leader.get(value, value) if (array := constant(value)) is None else contents(array)
                for value in reads(node)
            )
            model = first.setdefault((_operation(node), len(node.outputs), *operands), node)
            leader.update(zip(node.outputs, model.outputs, strict=True))
    equal = defaultdict(list)
    for value, head in leader.items():
        equal[head].append(value)
    inputs = [[layer.input for layer in layers] for layers in sets]
    return inputs + [values for values in equal.values() if len(values) > 1]

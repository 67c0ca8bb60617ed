"""What a graph's operators say about comparing its outputs: selections and random draws."""

from collections.abc import Iterable, Iterator

import onnx
import onnx_ir as ir

# These choose positions, so what follows them may differ in order and length between two models.
SELECTIONS = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique", "ArgMax", "ArgMin",
              "Multinomial")  # fmt: skip
RANDOM = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli",
          "Multinomial", "Dropout")  # fmt: skip


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """Yield the nodes, and those in their If and Loop bodies."""
    for node in nodes:
        yield node
        yield from all_nodes(inner for entry in node.attribute for inner in entry.g.node)


def selected_values(graph: onnx.GraphProto) -> set[str]:
    """Return the values that come after a selection."""
    selected: set[str] = set()
    for node in graph.node:
        if any(
            x.op_type in SELECTIONS or selected.intersection(x.input) for x in all_nodes([node])
        ):
            selected.update(filter(None, node.output))
    return selected


def before_selection(model: onnx.ModelProto) -> onnx.ModelProto:
    """Return a copy with the convolutions' outputs in place of those that follow a selection."""
    probe, selected = onnx.ModelProto(), selected_values(model.graph)
    probe.CopyFrom(model)
    names = [value.name for value in model.graph.output]
    names += [node.output[0] for node in model.graph.node if node.op_type == "Conv"]
    if steady := [name for name in dict.fromkeys(names) if name not in selected]:
        del probe.graph.output[:]
        probe.graph.output.extend(onnx.ValueInfoProto(name=name) for name in steady)
    return probe


def draws_at_random(nodes: Iterable[onnx.NodeProto]) -> bool:
    return any(_draws(node.op_type, len(node.input)) for node in all_nodes(nodes))


def _draws(op_type: str, inputs: int) -> bool:
    return op_type in RANDOM and (op_type != "Dropout" or inputs > 2)  # Its third turns it on.


def seeded(model: ir.Model) -> ir.Model | None:
    """Return a copy whose random operators are seeded by their order, if it has any.

    Two forms of a model then draw the same numbers, each time that they are loaded.
    """

    def random_nodes(graph: ir.Graph) -> list[ir.Node]:
        return [node for node in graph.all_nodes() if _draws(node.op_type, len(node.inputs))]

    if not random_nodes(model.graph):
        return None
    for number, node in enumerate(random_nodes((model := model.clone()).graph), 1):
        kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes.add(kind("seed", 7919 * number))
    return model

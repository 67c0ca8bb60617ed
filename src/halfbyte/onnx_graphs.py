"""What a graph's operators say about comparing its outputs: selections and random draws."""

from collections.abc import Iterable, Iterator

import onnx

# These choose positions, so what follows them may differ in order and length between two models.
SELECTIONS = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique", "ArgMax", "ArgMin",
              "Multinomial")  # fmt: skip
_DRAWS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli",
          "Multinomial")  # fmt: skip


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


def random_nodes(nodes: Iterable[onnx.NodeProto]) -> list[onnx.NodeProto]:
    return [node for node in all_nodes(nodes) if draws(node.op_type, len(node.input))]


def draws(op_type: str, inputs: int) -> bool:
    """Say whether an operator draws random numbers. Dropout's third input may ask it to."""
    return op_type in _DRAWS or (op_type == "Dropout" and inputs > 2)


def seed_draws(nodes: Iterable[onnx.NodeProto], first: int = 0) -> None:
    """Seed random operators by their order, so that two forms of a model draw the same numbers."""
    for number, node in enumerate(random_nodes(nodes), first):
        seed = 7919 * (number + 1)
        others = [entry for entry in node.attribute if entry.name != "seed"]
        del node.attribute[:]
        own = onnx.helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed))
        node.attribute.extend([*others, own])

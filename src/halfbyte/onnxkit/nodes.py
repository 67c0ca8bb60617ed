"""Small helpers for reading and editing `onnx_ir` graphs."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
SEQUENCE_MAKERS = ("SplitToSequence", "SequenceConstruct", "SequenceEmpty", "SequenceInsert",
                   "SequenceErase", "SequenceMap")  # fmt: skip
_REARRANGING = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat",
                "Cast", "QuantizeLinear", "DequantizeLinear")  # fmt: skip


def name_of(item: ir.Value | ir.Node | None) -> str:
    return (item.name or "") if item is not None else ""


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return an input that the operator requires."""
    value = node.inputs[index]
    assert value is not None
    return value


def constant(value: ir.Value | None) -> np.ndarray | None:
    """Return the contents of a constant, or None for any other value."""
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return None if tensor is None else tensor.numpy()


def constant_input(node: ir.Node, index: int) -> np.ndarray | None:
    return constant(node.inputs[index]) if index < len(node.inputs) else None


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    return node.attributes[name].value if name in node.attributes else default


def take_attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    """Remove an attribute, and return its value."""
    return node.attributes.pop(name).value if name in node.attributes else default


def set_attributes(node: ir.Node, **attributes: Any) -> None:
    for entry in ir.convenience.convert_attributes(attributes):
        node.attributes.add(entry)


def window(node: ir.Node, name: str, rank: int) -> list[int]:
    """Return the strides or dilations of a convolution or pooling node."""
    return list(attribute(node, name) or [1] * rank)


def padding(node: ir.Node, sizes: Sequence[int], kernel: Sequence[int]) -> list[tuple[int, int]]:
    """Return the padding before and after each spatial axis, as ONNX Runtime takes it.

    With SAME and a stride over the kernel's size, it may skip the first positions: the padding
    before is then negative.
    """
    rank, mode = len(kernel), attribute(node, "auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        pads = (mode != "VALID" and attribute(node, "pads")) or [0] * 2 * rank
        return list(zip(pads[:rank], pads[rank:], strict=True))
    pairs = []
    steps = zip(window(node, "strides", rank), window(node, "dilations", rank), strict=True)
    for size, width, (stride, dilation) in zip(sizes, kernel, steps, strict=True):
        total = (math.ceil(size / stride) - 1) * stride + (width - 1) * dilation + 1 - size
        before = math.trunc(
            (total + (mode == "SAME_LOWER") + (total < 0 and is_op(node, "Conv"))) / 2
        )
        pairs.append((before, max(0, total - before)))
    return pairs


def is_op(node: ir.Node | None, *op_types: str) -> bool:
    return node is not None and node.domain == "" and node.op_type in op_types


def produced_by(value: ir.Value | None, *op_types: str) -> ir.Node | None:
    """Return the value's producer if it is one of these operators."""
    node = None if value is None else value.producer()
    return node if is_op(node, *op_types) else None


def is_probability(value: ir.Value | None) -> bool:
    """Say whether a value comes from a sigmoid."""
    if node := produced_by(value, *_REARRANGING):
        return all(map(is_probability, node.inputs[: None if node.op_type == "Concat" else 1]))
    return produced_by(value, "Sigmoid") is not None


def sole_consumer(value: ir.Value) -> ir.Node | None:
    """Return the node that alone reads `value`, if there is one."""
    uses = list(value.uses())
    if len(uses) != 1 or value.is_graph_output() or uses[0].node.graph is not value.graph:
        return None
    return uses[0].node


def reads(node: ir.Node) -> list[ir.Value]:
    """Return the values that a node reads, with those that its If or Loop bodies capture."""
    found = [value for value in node.inputs if value is not None]
    for entry in node.attributes.values():
        if entry.type == ir.AttributeType.GRAPH:
            body = entry.value
            inner = (value for child in body for value in reads(child))
            found += [value for value in inner if value.graph is not body]
    return list(dict.fromkeys(found))


def known_name(value: ir.Value) -> str:
    """Return the value's name, or for one that halfbyte added, that of the user's before it."""
    while name_of(value).startswith("_") and (node := value.producer()) and reads(node):
        value = reads(node)[0]
    return name_of(value)


def ancestors(targets: Iterable[ir.Value], known: Collection[str] = ()) -> set[ir.Node]:
    """Return the nodes needed to compute `targets` from the values named in `known`."""
    needed: set[ir.Node] = set()
    stack = list(targets)
    while stack:
        value = stack.pop()
        if value.name not in known and (node := value.producer()) and node not in needed:
            needed.add(node)
            stack += reads(node)
    return needed


def varies(value: ir.Value | None) -> bool:
    """Say whether a value depends on an input of the model, or of a Loop's body."""
    stack, seen = [value], set()
    while stack:
        if (value := stack.pop()) is not None and value.is_graph_input():
            return True
        if value is not None and (node := value.producer()) and node not in seen:
            seen.add(node)
            stack += reads(node)
    return False


def clamp_bounds(node: ir.Node | None) -> tuple[float, float] | None:
    """Return the bounds of a Relu, or of a Clip whose bounds are constant and in order."""
    if is_op(node, "Relu"):
        return 0.0, math.inf
    if node is None or not is_op(node, "Clip"):
        return None
    bounds = [-math.inf, math.inf]
    for index, value in enumerate(node.inputs[1:]):
        if value is not None:
            if (bound := constant(value)) is None:
                return None
            bounds[index] = float(bound.item())
    return (bounds[0], bounds[1]) if bounds[0] < bounds[1] else None


def after_clamp(value: ir.Value) -> ir.Value:
    """Step over a Relu, or a Clip from zero, that a grid from zero makes needless."""
    node = sole_consumer(value)
    bounds = clamp_bounds(node)
    return node.outputs[0] if node and bounds and bounds[0] == 0 else value


def set_inputs(node: ir.Node, inputs: Sequence[ir.Value | None]) -> None:
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)


def redirect(old: ir.Value, new: ir.Value, but: ir.Node | None = None) -> None:
    """Make the readers of `old`, except one, read `new`. A graph output keeps its name and type."""
    for node, index in list(old.uses()):
        if node is not but:
            node.replace_input_with(index, new)
    if old.is_graph_output() and (graph := old.graph) is not None:
        old.name, new.name = new.name, old.name
        new.type, new.shape = old.type, old.shape
        for index, output in enumerate(list(graph.outputs)):
            if output is old:
                graph.outputs[index] = new


def name_layers(graph: ir.Graph) -> None:
    """Give every node a name of its own. An unnamed layer is called after its weight."""
    taken: set[str] = set()
    for node in graph:
        weighted = is_op(node, *WEIGHTED)
        namesake = node.inputs[1] if weighted and not node.name else node.outputs[0]
        stem = name = node.name or name_of(namesake) or node.op_type
        while name in taken:
            name = f"{stem}_{len(taken)}" if name == stem else f"{name}_"
        taken.add(name)
        node.name = name


class Editor:
    """Adds constants and nodes to a graph under fresh names. Call `graph.sort()` when done."""

    def __init__(self, graph: ir.Graph) -> None:
        self.graph = graph
        self._taken = set(ir.convenience.create_value_mapping(graph))
        self._count = 0
        self._place: ir.Node | None = None
        self._shared: dict[tuple[np.dtype, tuple[int, ...], bytes], ir.Value] = {}

    def fresh_name(self) -> str:
        while (name := f"_{np.base_repr(self._count, 36)}") in self._taken:
            self._count += 1
        self._taken.add(name)
        return name

    def constant(self, array: np.ndarray | np.generic) -> ir.Value:
        value = ir.val(self.fresh_name(), const_value=ir.tensor(np.asarray(array)))
        self.graph.register_initializer(value)
        return value

    def shared_constant(self, array: np.ndarray | np.generic) -> ir.Value:
        """Like `constant`, but equal arrays are stored once."""
        key = (array.dtype, array.shape, array.tobytes())
        if key not in self._shared:
            self._shared[key] = self.constant(array)
        return self._shared[key]

    def node(
        self, op_type: str, *inputs: ir.Value | None, outputs: int = 1, **attributes: Any
    ) -> ir.Node:
        values = [ir.val(self.fresh_name()) for _ in range(outputs)]
        node = ir.node(op_type, inputs, attributes, outputs=values)
        if self._place is None:
            self.graph.append(node)
        else:
            self._place.prepend(node)
        return node

    def op(self, op_type: str, *inputs: ir.Value | None, **attributes: Any) -> ir.Value:
        return self.node(op_type, *inputs, **attributes).outputs[0]

    def integers(self, values: Any) -> ir.Value:
        return self.shared_constant(np.asarray(values, np.int64))

    def rewrite(self, rule: Callable[["Editor", ir.Node], ir.Value | None]) -> None:
        """Give `rule` each standard node, also within If and Loop bodies, to edit in place.

        The nodes that it adds go before that node. A value that it returns replaces the node.
        """
        for node in list(self.graph.all_nodes()):
            self._place = node
            if not node.domain and (new := rule(self, node)) is not None:
                assert node.graph is not None
                new.type, new.shape = node.outputs[0].type, node.outputs[0].shape
                redirect(node.outputs[0], new)
                node.graph.remove(node, safe=True)
        self._place = None

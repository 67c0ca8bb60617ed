"""Say where a file's bytes are."""

from collections.abc import Iterable

import onnx

from halfbyte.format.constants import MARK
from halfbyte.onnxkit.nodes import WEIGHTED

_GRIDS = ("QuantizeLinear", "DequantizeLinear")
_CODES = frozenset(
    getattr(onnx.TensorProto, name) for name in ("INT4", "UINT4", "INT8", "UINT8", "INT16")
)


def byte_counts(proto: onnx.ModelProto) -> dict[str, int]:
    """Return five parts that sum to the file's size.

    The weights include the tables that unpack them. The graph is the nodes, names and shapes.
    """
    graph = proto.graph
    tensors = {tensor.name: tensor for tensor in graph.initializer}
    sources = {name: {name} for name in tensors}  # The tensors that each constant is made of.
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].HasField("t"):
            tensors[node.output[0]] = node.attribute[0].t
            sources[node.output[0]] = {node.output[0]}
        elif all(name in sources for name in node.input if name):
            made_of = set().union(*(sources[name] for name in node.input if name))
            sources |= dict.fromkeys(node.output, made_of)

    def behind(values: Iterable[str]) -> set[str]:
        return {name for value in values for name in sources.get(value, ())}

    layers = [node for node in graph.node if node.op_type in WEIGHTED]
    products = {node.output[0] for node in layers if node.op_type == "MatMul"}
    sums = (x for x in graph.node if x.op_type == "Add" and products.intersection(x.input))
    scales = behind(name for x in graph.node if x.op_type in _GRIDS for name in x.input[1:])
    scales |= behind(name for node in layers for name in node.input[2:])
    scales |= behind(name for node in sums for name in node.input)
    pools = (x for x in graph.node if x.op_type == "Split" and x.name.startswith(MARK))
    scales |= behind(name for node in pools for name in node.input)
    weights: set[str] = set()
    for own in [behind(node.input[1:2]) - scales for node in layers]:
        codes = {name for name in own if tensors[name].data_type in _CODES}
        floats = {name for name in own if tensors[name].data_type == onnx.TensorProto.FLOAT}
        # Floats beside codes are the scales and offsets of a layer that runs in float.
        scales |= floats if codes else set()
        weights |= own - scales

    def size(names: Iterable[str]) -> int:
        return sum(len(tensors[name].raw_data) or tensors[name].ByteSize() for name in names)

    constants = {
        "weights": size(weights),
        "scales and biases": size(scales - weights),
        "other constants": size(tensors.keys() - weights - scales),
    }
    metadata = sum(entry.ByteSize() for entry in proto.metadata_props)
    rest = proto.ByteSize() - sum(constants.values()) - metadata
    return constants | {"graph": rest, "metadata": metadata}

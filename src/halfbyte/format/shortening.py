"""Names, attributes and shapes in few bytes. In a small model they outweigh the weights."""

import itertools
import string
from collections.abc import Iterator
from functools import cache

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from halfbyte.format import metadata
from halfbyte.format.constants import MARK
from halfbyte.format.packing import STREAM_PREFIX
from halfbyte.onnxkit.nodes import WEIGHTED, attribute, is_op, name_of

_LETTERS = string.digits + string.ascii_letters
_LONGEST_NAME = 48
_ALIAS = "#"
_CONV_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0}


def shorten_names(model: ir.Model, least_letters: int = 1) -> None:
    """Drop the names that nobody reads. The values that are read most get the shortest."""
    ClearMetadataAndDocStringPass()(model)
    graph = model.graph
    for node in graph:
        if not is_op(node, *WEIGHTED) and not name_of(node).startswith((STREAM_PREFIX, MARK)):
            node.name = None
    made = [value for node in graph for value in node.outputs if value.name]
    inner = [
        value
        for value in (*graph.initializers.values(), *made)
        if not value.is_graph_output() and not value.is_graph_input()
    ]
    inner.sort(key=lambda value: -len(value.uses()))
    taken = set(ir.convenience.create_value_mapping(graph)) - {value.name for value in inner}
    names = itertools.islice((x for x in _words(least_letters) if x not in taken), len(inner))
    for value in graph.initializers.values():  # Renaming would write through to a shared tensor.
        assert value.const_value is not None
        kind = ir.StringTensor if value.const_value.dtype.is_string() else ir.tensor
        value.const_value = kind(value.const_value.numpy(), name=value.name)
    ir.convenience.rename_values(inner, list(names))


def _words(least_letters: int) -> Iterator[str]:
    for length in itertools.count(least_letters):
        yield from map("".join, itertools.product(_LETTERS, repeat=length))


def alias_long_names(model: ir.Model) -> None:
    """Move long layer names to the metadata, where what they have in common is stored once."""
    layers = [node for node in model.graph if is_op(node, *WEIGHTED)]
    if moved := [x for x in layers if len(name_of(x)) > _LONGEST_NAME or name_of(x)[:1] == _ALIAS]:
        model.metadata_props[metadata.NAMES_KEY] = metadata.encode_names(list(map(name_of, moved)))
        for number, node in enumerate(moved):
            node.name = f"{_ALIAS}{number}"


def restore_names(model: ir.Model) -> None:
    """Undo `alias_long_names`."""
    if text := model.metadata_props.pop(metadata.NAMES_KEY, None):
        names = {f"{_ALIAS}{n}": name for n, name in enumerate(metadata.decode_names(text))}
        for node in model.graph:
            node.name = names.get(name_of(node), node.name)


def drop_default_attributes(model: ir.Model) -> None:
    """Leave out the attributes that say what a runtime would assume."""
    for node in (node for node in model.graph if not node.domain):
        defaults = _defaults(node.op_type, model.opset_imports[""])
        needless = [name for name, value in defaults.items() if attribute(node, name) == value]
        if is_op(node, "Conv"):
            needless += [k for k, x in _CONV_DEFAULTS.items() if {*attribute(node, k, ())} == {x}]
        for name in needless:
            del node.attributes[name]


@cache
def _defaults(op_type: str, opset: int) -> dict[str, object]:
    if not onnx.defs.has(op_type, opset):
        return {}
    declared = (x.default_value for x in onnx.defs.get_schema(op_type, opset).attributes.values())
    return {x.name: ir.serde.deserialize_attribute(x).value for x in declared if x.type}


def shorten_integers(graph: onnx.GraphProto) -> None:
    """Store shapes and sizes as varints, which take a byte or two in place of eight."""
    for tensor in graph.initializer:
        if tensor.data_type == onnx.TensorProto.INT64 and tensor.raw_data:
            numbers = np.frombuffer(tensor.raw_data, "<i8")
            varints = onnx.TensorProto(int64_data=numbers.tolist())
            if varints.ByteSize() < numbers.nbytes:
                tensor.ClearField("raw_data")
                tensor.MergeFrom(varints)

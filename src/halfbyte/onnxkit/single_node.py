"""Run one node on its own in ONNX Runtime."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from halfbyte._support.errors import HalfbyteError
from halfbyte.onnxkit.nodes import constant, name_of, reads
from halfbyte.onnxkit.runtime import open_session, run_session
from halfbyte.onnxkit.variation import draws_at_random, seeded


def as_feed(value: ir.Value) -> np.ndarray:
    """Return a constant as ONNX Runtime takes it. ONNX holds strings as bytes."""
    array = np.asarray(constant(value))
    if array.dtype.kind in "OS":
        return np.array([text.decode() for text in array.flat], object).reshape(array.shape)
    return array


class SingleNode:
    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self._model, self._node = model, node
        self._session: Any = None

    def run(self, inputs: Iterable[Any]) -> list[Any]:
        """Take a value for each that the node `reads`, and return those of its named outputs."""
        feeds = dict(zip(map(name_of, reads(self._node)), inputs, strict=True))
        try:
            self._session = self._session or self._open(feeds, shaped=False)
            return run_session(self._session, None, feeds)
        except HalfbyteError:  # Some operators are defined only for known shapes.
            self._session = self._open(feeds, shaped=True)
            return run_session(self._session, None, feeds)

    def _open(self, feeds: dict[str, Any], shaped: bool) -> Any:
        model, node = self._model, self._node
        own = ir.to_proto(node)
        # Each pass over the samples must meet the same draws, or a fit would average them away.
        if draws_at_random([own]) and (twin := seeded(model)):
            own = ir.to_proto(twin.graph[list(model.graph).index(node)])
        graph = helper.make_graph(
            [own],
            "node",
            [_declared(value, feeds[name_of(value)], shaped) for value in reads(node)],
            [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
        )
        opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
        alone = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
        return open_session(alone.SerializeToString(), 1)


def _declared(value: ir.Value, content: Any, shaped: bool) -> onnx.ValueInfoProto:
    if isinstance(content, np.ndarray) and not isinstance(value.type, ir.OptionalType):
        kind = helper.np_dtype_to_tensor_dtype(content.dtype)
        return helper.make_tensor_value_info(
            name_of(value), kind, content.shape if shaped else None
        )
    if value.type is not None:
        return ir.to_proto(ir.Value(name=value.name, type=value.type))
    kind = helper.np_dtype_to_tensor_dtype(content[0].dtype if content else np.dtype("f4"))
    return helper.make_tensor_sequence_value_info(name_of(value), kind, None)

"""Run one node on its own in ONNX Runtime."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from halfbyte.format.nodes import name_of, reads
from halfbyte.runtime import open_session, run_session


class LoneNode:
    def __init__(self, model: ir.Model, node: ir.Node) -> None:
        self._model, self._node = model, node
        self._session: Any = None

    def run(self, inputs: Iterable[Any]) -> list[Any]:
        """Take a value for each that the node `reads`, and return those of its named outputs."""
        model, node = self._model, self._node
        feeds = dict(zip(map(name_of, reads(node)), inputs, strict=True))
        if self._session is None:
            graph = helper.make_graph(
                [ir.to_proto(node)],
                "node",
                [_declared(value, feeds[name_of(value)]) for value in reads(node)],
                [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
            )
            opsets = [helper.make_opsetid(*entry) for entry in model.opset_imports.items()]
            alone = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
            self._session = open_session(alone.SerializeToString(), 1)
        return run_session(self._session, None, feeds)


def _declared(value: ir.Value, content: Any) -> onnx.ValueInfoProto:
    if isinstance(content, np.ndarray) and not isinstance(value.type, ir.OptionalType):
        kind = helper.np_dtype_to_tensor_dtype(content.dtype)
        return helper.make_tensor_value_info(name_of(value), kind, None)
    if value.type is not None:
        return ir.to_proto(ir.Value(name=value.name, type=value.type))
    kind = helper.np_dtype_to_tensor_dtype(content[0].dtype if content else np.dtype("f4"))
    return helper.make_tensor_sequence_value_info(name_of(value), kind, None)

"""Run a graph, or part of one, on torch tensors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.format.nodes import SEQUENCE_MAKERS, is_op, name_of, reads
from halfbyte.graph.operators import OPERATORS, laid_out
from halfbyte.runtime import open_session

Tensors = dict[str, Tensor]
Hook = Callable[[str, Tensor], Tensor]


def as_tensor(array: Any, device: torch.device | str = "cpu") -> Any:
    """Return an array as a tensor. ONNX's sequences stay lists of arrays."""
    if isinstance(array, list):
        return array
    # from_numpy warns of read-only arrays, and nothing here writes to one.
    return (torch.from_numpy if array.flags.writeable else torch.from_dlpack)(array).to(device)


def as_numpy(tensor: Any) -> Any:
    return tensor if isinstance(tensor, list) else tensor.numpy(force=True)


def _declared(name: str, value: Any) -> onnx.ValueInfoProto:
    helper = onnx.helper
    if isinstance(value, list):
        kind = helper.np_dtype_to_tensor_dtype(value[0].dtype if value else np.dtype("f4"))
        return helper.make_tensor_sequence_value_info(name, kind, None)
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), None)


class Executor:
    """Runs nodes of one model. `parameters` replaces the weight and bias of named layers."""

    def __init__(self, model: ir.Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self.parameters: dict[str, tuple[Tensor, Tensor]] = {}
        self._constants: dict[ir.Value, Tensor] = {}
        self._sessions: dict[ir.Node, Any] = {}

    def run(
        self,
        feeds: Mapping[str, Tensor],
        wanted: Sequence[str],
        hook: Hook | None = None,
        nodes: Sequence[ir.Node] | None = None,
    ) -> Tensors:
        """Return the wanted values. `hook` sees, and may replace, each value as it is made."""
        nodes = list(self.model.graph) if nodes is None else nodes
        values = dict(feeds)
        uses = Counter([*wanted, *(name_of(value) for node in nodes for value in reads(node))])
        for node in nodes:
            for output, tensor in zip(node.outputs, self._apply(node, values), strict=False):
                name = name_of(output)
                values[name] = hook(name, tensor) if hook else tensor
            for name in map(name_of, reads(node)):
                uses[name] -= 1
                if not uses[name]:
                    values.pop(name, None)
        constants = self.model.graph.initializers
        return {name: values[name] if name in values else self._constant(constants[name])
                for name in wanted}  # fmt: skip

    def _constant(self, value: ir.Value) -> Tensor:
        if value not in self._constants:
            assert value.const_value is not None
            self._constants[value] = laid_out(as_tensor(value.const_value.numpy(), self.device))
        return self._constants[value]

    def _apply(self, node: ir.Node, values: Tensors) -> Sequence[Tensor]:
        def fetch(value: ir.Value) -> Tensor:
            return values[name_of(value)] if value.name in values else self._constant(value)

        if operator := None if node.domain else OPERATORS.get(node.op_type):
            replaced = self.parameters.get(name_of(node), ())
            own = node.inputs[:1] if replaced else node.inputs
            result = operator(node, *(None if v is None else fetch(v) for v in own), *replaced)
            if result is not None:
                return [result] if isinstance(result, Tensor) else result
        inputs = [fetch(value) for value in reads(node)]
        if is_op(node, *SEQUENCE_MAKERS) or any(isinstance(x, list) for x in inputs):
            return self._run_in_runtime(node, inputs)
        return _Opaque.apply(lambda: self._run_in_runtime(node, inputs), *inputs)

    def _run_in_runtime(self, node: ir.Node, inputs: list[Tensor]) -> list[Tensor]:
        feeds = {name_of(v): as_numpy(x) for v, x in zip(reads(node), inputs, strict=True)}
        if node not in self._sessions:
            helper = onnx.helper
            graph = helper.make_graph(
                [ir.to_proto(node)],
                "node",
                [_declared(name, x) for name, x in feeds.items()],
                [onnx.ValueInfoProto(name=value.name) for value in node.outputs if value.name],
            )
            opsets = [helper.make_opsetid(*entry) for entry in self.model.opset_imports.items()]
            alone = helper.make_model(graph, opset_imports=opsets, ir_version=self.model.ir_version)
            self._sessions[node] = open_session(alone.SerializeToString(), 1)
        return [as_tensor(array, self.device) for array in self._sessions[node].run(None, feeds)]


class _Opaque(torch.autograd.Function):
    """An operator without a derivative. Its stand-in gradient is noise, sized on the assumption
    that the operator passes relative error on unchanged."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], list[Tensor]], *inputs: Tensor) -> Any:
        outputs = compute()
        context.save_for_backward(*inputs, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        saved, count = context.saved_tensors, len(gradients)
        pairs = zip(saved[-count:], gradients, strict=True)
        energy = sum(
            g.square().sum() * y.square().mean()
            for y, g in pairs
            if y.is_floating_point() and y.numel()
        )
        generator = torch.Generator().manual_seed(0)
        stand_ins = [
            torch.randn(x.shape, generator=generator).to(x)
            * (energy / (x.square().sum() + 1e-30)).sqrt()
            if needed
            else None
            for x, needed in zip(saved, context.needs_input_grad[1:], strict=False)
        ]
        return None, *stand_ins

"""Run a graph, or part of one, on torch tensors."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.graph.operators import laid_out, run_in_torch
from halfbyte.onnxkit.nodes import name_of, reads
from halfbyte.onnxkit.single_node import SingleNode, as_feed

Tensors = dict[str, Tensor]
Hook = Callable[[str, Tensor], Tensor]


def as_tensor(array: Any, device: torch.device | str = "cpu") -> Any:
    """Return an array as a tensor. Sequences, strings and empty optionals stay as they are."""
    if array is None or isinstance(array, list) or array.dtype.kind in "OU":
        return array
    array = array.view(array.dtype.str)  # torch knows only one of NumPy's two names for uint64.
    # from_numpy warns of read-only arrays, and nothing here writes to one.
    return (torch.from_numpy if array.flags.writeable else torch.from_dlpack)(array).to(device)


def as_numpy(tensor: Any) -> Any:
    return tensor.numpy(force=True) if isinstance(tensor, Tensor) else tensor


class Executor:
    """Runs nodes of one model."""

    def __init__(self, model: ir.Model, device: torch.device) -> None:
        self.model, self.device = model, device
        self._constants: dict[ir.Value, Tensor] = {}
        self._single_nodes: dict[ir.Node, SingleNode] = {}

    def run(
        self,
        feeds: Mapping[str, Tensor],
        wanted: Sequence[str],
        hook: Hook | None = None,
        nodes: Sequence[ir.Node] | None = None,
        parameters: Mapping[str, tuple[Tensor, Tensor]] | None = None,
    ) -> Tensors:
        """Return the wanted values. `hook` sees, and may replace, each value as it is made.

        `parameters` replaces the weight and bias of named layers.
        """
        nodes = list(self.model.graph) if nodes is None else nodes
        values = dict(feeds)
        uses = Counter([*wanted, *(name_of(value) for node in nodes for value in reads(node))])
        for node in nodes:
            names = [value.name for value in node.outputs if value.name]
            results = self._apply(node, values, (parameters or {}).get(name_of(node), ()))
            for name, tensor in zip(names, results, strict=False):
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
            tensor = as_tensor(as_feed(value), self.device)
            self._constants[value] = laid_out(tensor) if isinstance(tensor, Tensor) else tensor
        return self._constants[value]

    def _apply(
        self, node: ir.Node, values: Tensors, replaced: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        def fetch(value: ir.Value) -> Tensor:
            return values[name_of(value)] if value.name in values else self._constant(value)

        own = node.inputs[:1] if replaced else node.inputs
        operands = [*(None if value is None else fetch(value) for value in own), *replaced]
        if (result := run_in_torch(node, operands)) is not None:
            return result
        inputs = [fetch(value) for value in reads(node)]
        if node not in self._single_nodes:
            self._single_nodes[node] = SingleNode(self.model, node)
        outputs = [
            as_tensor(x, self.device) for x in self._single_nodes[node].run(map(as_numpy, inputs))
        ]
        tracked = [x for x in inputs if _is_float(x) and x.requires_grad]
        if floats := tracked and [y for y in outputs if _is_float(y)]:
            linked = iter(_Opaque.apply(floats, *tracked))
            return [next(linked) if _is_float(y) else y for y in outputs]
        return outputs


def _is_float(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point()


class _Opaque(torch.autograd.Function):
    """An operator without a derivative. Its stand-in gradient is noise, sized on the assumption
    that the operator passes relative error on unchanged."""

    @staticmethod
    def forward(context: Any, outputs: list[Tensor], *inputs: Tensor) -> Any:
        context.save_for_backward(*inputs, *outputs)
        return tuple(outputs)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Any:
        saved, count = context.saved_tensors, len(gradients)
        pairs = zip(saved[-count:], gradients, strict=True)
        energy = sum(g.square().sum() * _finite(y).square().mean() for y, g in pairs if y.numel())
        generator = torch.Generator().manual_seed(0)
        stand_ins = [
            torch.randn(x.shape, generator=generator, dtype=torch.float32).to(x)
            * (energy / (_finite(x).square().sum() + 1e-30)).sqrt()
            for x in saved[:-count]
        ]
        return None, *stand_ins


def _finite(x: Tensor) -> Tensor:
    """Masks of −inf say nothing of a tensor's size."""
    return x.float().nan_to_num(0, 0, 0)

"""Run a quantized network in torch: whole, or one layer at a time over many batches."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte._support.spill import MemoryBudget, SpillBuffer
from halfbyte.format.records import Quantization
from halfbyte.graph.executor import Executor, Tensors, as_numpy, as_tensor
from halfbyte.graph.operators import laid_out
from halfbyte.methods.grid import Grid
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import ancestors, name_of, reads
from halfbyte.simulate.recording import record_grid


class Simulation:
    """Computes what the written file should. Layers that have no record yet run in float.

    `watch` sees each value before it is rounded.
    """

    def __init__(
        self,
        quantization: Quantization,
        device: torch.device,
        watch: Callable[[str, Tensor], None] | None = None,
    ) -> None:
        self.quantization, self.device, self._watch = quantization, device, watch
        self.graph = quantization.model.graph
        self._grids = {
            name: record_grid(record, device) for name, record in quantization.activations.items()
        }
        self._executor = Executor(quantization.model, device)

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        names = [name_of(value) for value in self.graph.outputs]
        tensors = {name: as_tensor(array, self.device) for name, array in feeds.items()}
        outputs = self.run_nodes(tensors, names, list(self.graph))
        return [as_numpy(outputs[name]) for name in names]

    def run_nodes(self, feeds: Tensors, wanted: list[str], nodes: list[ir.Node]) -> Tensors:
        for node in nodes:
            name = name_of(node)
            if name in self.quantization.layers and name not in self._executor.parameters:
                self._executor.parameters[name] = self._parameters(node)
        return self._executor.run(feeds, wanted, self._snap, nodes)

    def _parameters(self, node: ir.Node) -> tuple[Tensor, Tensor]:
        layer = self.quantization.layers[name_of(node)]
        bias = layer.bias.astype(np.float32)
        if layer.integer:
            bias *= self.quantization.activations[name_of(node.inputs[0])].scale * layer.scale
        return laid_out(as_tensor(layer.weight(), self.device)), as_tensor(bias, self.device)

    def _snap(self, name: str, tensor: Tensor) -> Tensor:
        if self._watch:
            self._watch(name, tensor)
        grid = self.grid(name, tensor)
        return grid.snap(tensor) if grid else tensor

    def grid(self, name: str, tensor: Tensor) -> Grid | None:
        """Return a value's grid, shaped to broadcast against it."""
        if (grid := self._grids.get(name)) is None or not grid.scale.ndim:
            return grid
        return Grid(
            *(x.reshape(-1, *[1] * (tensor.ndim - 2)) for x in (grid.scale, grid.low, grid.high))
        )


class Frontier:
    """For every batch, the values that the rest of the graph still needs, as uint8 if quantized."""

    def __init__(
        self, simulation: Simulation, batches: Iterable[Feeds], budget: MemoryBudget
    ) -> None:
        self._simulation, self._budget = simulation, budget
        self._pending = list(simulation.graph)
        self._buffers = {name_of(value): SpillBuffer(budget) for value in simulation.graph.inputs}
        self._count = 0
        for feeds in batches:
            self._count += 1
            for name, array in feeds.items():
                self._buffers[name].append(array)

    def advance(self, target: ir.Value, as_stored: bool = True) -> Iterator[Tensor]:
        """Compute as far as `target`, and yield it for each batch: as it is stored, or in float."""
        needed = ancestors([target], self._buffers)
        nodes = [node for node in self._pending if node in needed]
        self._pending = [node for node in self._pending if node not in needed]
        live = {name_of(value) for node in self._pending for value in reads(node)}
        read = {name_of(value) for node in nodes for value in reads(node)}
        made = [name_of(value) for node in nodes for value in node.outputs if value.name in live]
        old, new = self._buffers, {name: SpillBuffer(self._budget) for name in made}
        self._buffers = {name: buffer for name, buffer in old.items() if name in live} | new
        for index in range(self._count):
            feeds = {name: self._decode(name, old[name][index]) for name in old if name in read}
            for name, tensor in self._simulation.run_nodes(feeds, made, nodes).items():
                new[name].append(self._encode(name, tensor))
            stored, device = self._buffers[name_of(target)][index], self._simulation.device
            yield as_tensor(stored, device) if as_stored else self._decode(name_of(target), stored)

    def _encode(self, name: str, tensor: Tensor) -> np.ndarray:
        if grid := self._simulation.grid(name, tensor):
            tensor = grid.steps(tensor).sub_(grid.low).to(torch.uint8)
        return as_numpy(tensor)

    def _decode(self, name: str, array: np.ndarray) -> Tensor:
        tensor = as_tensor(array, self._simulation.device)
        if grid := self._simulation.grid(name, tensor):
            return tensor.float().add_(grid.low).mul_(grid.scale)
        return tensor

"""Take many batches through a simulation together, one layer at a time."""

from collections.abc import Iterable, Iterator

import numpy as np
import onnx_ir as ir
from torch import Tensor

from halfbyte._support.heap import trimming
from halfbyte._support.spill import MemoryBudget, SpillBuffer
from halfbyte.graph.executor import as_numpy, as_tensor
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import ancestors, name_of, reads
from halfbyte.simulate.simulation import Simulation


class Frontier:
    """For every batch, the values that the rest of the graph still needs, as uint8 if quantized."""

    def __init__(
        self, simulation: Simulation, batches: Iterable[Feeds], budget: MemoryBudget
    ) -> None:
        self.simulation, self._budget = simulation, budget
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
        for index in trimming(range(self._count)):
            feeds = {name: self._decode(name, old[name][index]) for name in old if name in read}
            for name, tensor in self.simulation(feeds, made, nodes).items():
                new[name].append(self._encode(name, tensor))
            stored, device = self._buffers[name_of(target)][index], self.simulation.device
            yield as_tensor(stored, device) if as_stored else self._decode(name_of(target), stored)

    def _encode(self, name: str, tensor: Tensor) -> np.ndarray:
        if grid := self.simulation.grid(name, tensor):
            tensor = grid.encode(tensor)
        return as_numpy(tensor)

    def _decode(self, name: str, array: np.ndarray) -> Tensor:
        tensor = as_tensor(array, self.simulation.device)
        if grid := self.simulation.grid(name, tensor):
            return grid.decode(tensor)
        return tensor

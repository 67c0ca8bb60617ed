"""The quantized model as a torch module."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from halfbyte.format.records import DENSE, ActivationGrid, Quantization, QuantizedLayer
from halfbyte.graph.executor import Executor, Tensors, as_numpy, as_tensor
from halfbyte.graph.operators import laid_out
from halfbyte.methods.gradients import ChannelTap, snap
from halfbyte.methods.grid import Grid
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import is_op, name_of
from halfbyte.simulate.recording import grid_record, layer_record


def _parameter(array: np.ndarray, device: torch.device) -> nn.Parameter:
    return nn.Parameter(torch.tensor(array, dtype=torch.float32, device=device))


class SimulatedGrid(nn.Module):
    """An activation's grid. Its `scale` is a parameter, and its zero point stays."""

    def __init__(self, record: ActivationGrid, device: torch.device) -> None:
        super().__init__()
        self.scale = _parameter(record.scale, device)
        self.low = -as_tensor(record.zero_point, device).float()
        self.high = self.low + as_tensor(record.top_code, device)

    def forward(self, axes: int) -> Grid:
        """Return the grid, shaped to broadcast against a tensor of this many axes."""
        shape = (-1, *[1] * (axes - 2)) if self.scale.ndim else ()
        return Grid(*(x.reshape(shape) for x in (self.scale, self.low, self.high)))

    def record(self) -> ActivationGrid:
        return grid_record(Grid(self.scale.detach().clone(), self.low, self.high))


class SimulatedLayer(nn.Module):
    """A layer's record. Its `scale` and its `bias`, in the output's units, are parameters."""

    def __init__(
        self, record: QuantizedLayer, input_grid: ActivationGrid | None, device: torch.device
    ) -> None:
        super().__init__()
        bias = record.bias.astype(np.float32)
        if record.integer and input_grid:
            bias *= input_grid.scale * record.scale
        self.scale, self.bias = _parameter(record.scale, device), _parameter(bias, device)
        self._record = record
        self._kept: tuple[int, Tensor] | None = None

    def forward(self) -> tuple[Tensor, Tensor]:
        """Return the weight and bias. Their gradients come through `tapped`, unless there is an
        offset, so the weight is made once for each scale."""
        if torch.is_grad_enabled() and self._record.offset is not None:
            return self._weight(), self.bias
        if self._kept is None or self._kept[0] != self.scale._version:
            self._kept = self.scale._version, self._weight().detach()
        return self._kept[1], self.bias.detach()

    def tapped(self, output: Tensor, axis: int) -> Tensor:
        if not torch.is_grad_enabled() or self._record.offset is not None:
            return output
        return ChannelTap.apply(output, self.scale, self.bias, axis)

    def record(self, input_grid: ActivationGrid | None) -> QuantizedLayer:
        """Return the same codes with the present scale and bias."""
        old = self._record
        codes, bits = as_tensor(old.codes), as_tensor(old.bits)
        scale, bias = self.scale.detach().clone(), self.bias.detach().clone()
        offset = None if old.offset is None else as_tensor(old.offset)
        new = layer_record(codes, bits, scale, bias, input_grid if old.integer else None, offset)
        return replace(old, scale=new.scale, bias=new.bias)

    def _weight(self) -> Tensor:
        record, device = self._record, self.scale.device
        weight = as_tensor(record.codes, device) * record.by_channel(self.scale)
        if record.offset is not None:
            weight = weight + as_tensor(record.by_channel(record.offset), device)
        return laid_out(weight)


class Simulation(nn.Module):
    """Computes what the written file should. Layers that have no record yet run in float.

    Gradients pass straight through each rounding. `watch` sees each value before it is rounded.
    """

    def __init__(
        self,
        quantization: Quantization,
        device: torch.device,
        watch: Callable[[str, Tensor], None] | None = None,
    ) -> None:
        super().__init__()
        self.graph, self.device, self._watch = quantization.model.graph, device, watch
        self._start, self._records = quantization, quantization.activations
        self._executor = Executor(quantization.model, device)
        self._inputs = {
            name_of(node): name_of(node.inputs[0]) for node in self.graph if node.inputs
        }
        self._makers = {value.name: node for node in self.graph for value in node.outputs}
        # Equal grids stay equal, as pooling and twins need. torch takes no names with dots.
        keys = {name: tuple(x.tobytes() for x in astuple(y)) for name, y in self._records.items()}
        shared = {keys[name]: SimulatedGrid(x, device) for name, x in self._records.items()}
        self.grids = {name: shared[key] for name, key in keys.items()}
        self.layers: dict[str, SimulatedLayer] = {}
        self._parts = nn.ModuleDict({f"grid{k}": grid for k, grid in enumerate(shared.values())})
        firsts: dict[object, str] = {}
        for name, record in quantization.layers.items():
            key = record.scale.tobytes(), record.bias.tobytes(), keys.get(self._inputs[name])
            twin = firsts.setdefault(key, name)
            self.set_layer(name, record)
            if twin != name and np.array_equal(quantization.layers[twin].codes, record.codes):
                self.layers[name].scale = self.layers[twin].scale
                self.layers[name].bias = self.layers[twin].bias

    def quantization(self) -> Quantization:
        """Return the records that the parameters now stand for."""
        made = {grid: grid.record() for grid in self.grids.values()}
        grids = {name: made[grid] for name, grid in self.grids.items()}
        layers = {name: x.record(grids.get(self._inputs[name])) for name, x in self.layers.items()}
        return replace(self._start, layers=layers, activations=grids)

    def set_layer(self, name: str, record: QuantizedLayer) -> None:
        input_grid = self._records.get(self._inputs[name])
        layer = self.layers[name] = SimulatedLayer(record, input_grid, self.device)
        self._parts[f"layer{list(self.layers).index(name)}"] = layer

    def forward(
        self,
        feeds: Mapping[str, Tensor],
        wanted: Sequence[str] | None = None,
        nodes: Sequence[ir.Node] | None = None,
    ) -> Tensors:
        """Return the outputs by name, or the `wanted` values from running only these `nodes`."""
        wanted = list(map(name_of, self.graph.outputs)) if wanted is None else wanted
        names = map(name_of, self.graph if nodes is None else nodes)
        parameters = {name: self.layers[name]() for name in names if name in self.layers}
        return self._executor.run(feeds, wanted, self._snap, nodes, parameters)

    @torch.no_grad()  # Worker threads do not inherit that.
    def run(self, feeds: Feeds) -> list[np.ndarray]:
        outputs = self({name: as_tensor(array, self.device) for name, array in feeds.items()})
        return [as_numpy(outputs[name_of(value)]) for value in self.graph.outputs]

    def _snap(self, name: str, tensor: Tensor) -> Tensor:
        if (node := self._makers.get(name)) and (layer := self.layers.get(name_of(node))):
            tensor = layer.tapped(tensor, -1 if is_op(node, DENSE) else 1)
        if self._watch:
            self._watch(name, tensor)
        grid = self.grid(name, tensor)
        return snap(grid, tensor) if grid else tensor

    def grid(self, name: str, tensor: Tensor) -> Grid | None:
        """Return a value's grid, shaped to broadcast against it."""
        return self.grids[name](tensor.ndim) if name in self.grids else None

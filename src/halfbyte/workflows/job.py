"""What every recipe starts from, and the steps that they share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.nodes import after_clamp, name_of
from halfbyte.format.records import ActivationGrid, Quantization, QuantizedLayer
from halfbyte.graph.executor import as_tensor
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.graph.placement import Point, place_for_integer_kernels
from halfbyte.graph.simulation import grid_record
from halfbyte.grid import MIN_SCALE, Grid
from halfbyte.progress import Tracker
from halfbyte.runtime import Feeds, Session, fill_batch
from halfbyte.user_metric import Metric
from halfbyte.workflows.calibration import Calibration
from halfbyte.workflows.exam import Exam
from halfbyte.workflows.settings import FLOAT, Settings, Width

_EXAM_BATCH = 8
_BIAS_STEPS = 2**30  # Half of int32; the other half is for the sum of products.


@dataclass(frozen=True)
class Job:
    network: Network
    calibration: Calibration
    settings: Settings
    progress: Tracker

    @cached_property
    def widths(self) -> dict[str, Width]:
        names = [layer.name for layer in self.network.layers]
        return self.settings.widths(names, self.network.end_layers())

    @cached_property
    def layers(self) -> list[Layer]:
        """The layers to quantize, in the order they run."""
        return [layer for layer in self.network.layers if layer.name in self.widths]

    def batches(self, indices: Sequence[int] | None = None) -> Iterator[Feeds]:
        size, fixed = self.network.batch, self.network.fixed_batch
        batches = self.calibration.batches(indices or self.calibration.fitted, size)
        return (fill_batch(batch, size) if fixed else batch for batch in batches)

    def exam(
        self,
        indices: Sequence[int],
        reference: Session,
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> Exam:
        # Short batches spread evenly over threads and workers.
        size = self.network.fixed_batch or min(self.network.batch, _EXAM_BATCH)
        fixed = self.network.fixed_batch is not None
        return Exam(self.calibration, indices, reference, size, fixed, metric, labelled)

    @property
    def threads(self) -> int:
        return torch.get_num_threads()

    @property
    def accelerator(self) -> torch.device | None:
        """The device, unless it is the processor, where ONNX Runtime is faster than torch."""
        return None if self.network.device.type == "cpu" else self.network.device

    @property
    def batch_count(self) -> int:
        return -(-len(self.calibration.fitted) // self.network.batch)

    def tensor(self, array: np.ndarray) -> Tensor:
        return as_tensor(array, self.network.device)

    def activation_record(self, grid: Grid) -> ActivationGrid:
        return grid_record(grid.in_fixed_point() if self.settings.scales == "fixed-point" else grid)

    def place_points(self) -> list[Point]:
        """Prepare the graph for integer kernels, and return the activations to quantize."""
        if self.settings.activations == FLOAT:
            return []
        bits = {name: width.activations for name, width in self.widths.items()}
        return place_for_integer_kernels(self.network, self.layers, bits)


def integer_input(result: Quantization, layer: Layer) -> ActivationGrid | None:
    """Return the grid of the layer's input, if the layer gets an integer kernel."""
    coded = name_of(after_clamp(layer.output)) in result.activations
    suits = not layer.transposed and (coded or layer.node.op_type != "Conv")
    return result.activations.get(name_of(layer.input)) if suits else None


def least_scale(bias: Tensor, input_grid: ActivationGrid | None) -> Tensor:
    """Return the smallest weight scale at which `bias` still fits an int32."""
    if input_grid is None:
        return torch.full_like(bias, MIN_SCALE)
    return (bias.abs() / (float(input_grid.scale) * _BIAS_STEPS)).clamp(min=MIN_SCALE)


def layer_record(
    codes: Tensor,
    bits: Tensor,
    scale: Tensor,
    bias: Tensor,
    input_grid: ActivationGrid | None,
    offset: Tensor | None = None,
) -> QuantizedLayer:
    """Return a layer's record. With an `input_grid`, its bias suits integer kernels."""
    scales, biases = (
        x.numpy(force=True) for x in (scale.ravel() if scale.ndim else scale, bias.ravel())
    )
    if input_grid is not None:
        steps = np.rint(biases / (input_grid.scale * scales).astype(np.float64))
        biases = steps.clip(-1.5 * _BIAS_STEPS, 1.5 * _BIAS_STEPS).astype(np.int32)
    return QuantizedLayer(
        codes.to(torch.int8).contiguous().numpy(force=True),
        bits.ravel().to(torch.uint8).numpy(force=True),
        scales,
        biases,
        None if offset is None else offset.ravel().numpy(force=True),
    )


@contextmanager
def torch_settings(device: str, threads: int | None) -> Iterator[torch.device]:
    """Run in plain float32 with these threads, and leave the caller's settings as they were."""
    try:
        place = torch.empty(1, device=device).device
        torch.ones(1, device=place).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HalfbyteError(f"cannot use --device {device}: {brief(error)}; use cpu") from error
    before = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads or before[0])
    torch.set_default_dtype(torch.float32)
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    try:
        with torch.inference_mode(False), torch.no_grad(), exact:
            yield place
    finally:
        torch.set_num_threads(before[0])
        torch.set_default_dtype(before[1])

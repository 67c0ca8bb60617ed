"""What every recipe starts from, and the steps that they share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.format.records import ActivationGrid
from halfbyte.graph.executor import as_tensor
from halfbyte.graph.layers import Layer
from halfbyte.graph.network import Network
from halfbyte.graph.placement import Quantizer, place_for_integer_kernels
from halfbyte.methods.grid import Grid
from halfbyte.onnxkit.batching import Feeds, fill_batch
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.settings import FLOAT, Settings, Width
from halfbyte.scoring.evaluator import Evaluator
from halfbyte.scoring.user_metric import Metric
from halfbyte.simulate.recording import grid_record

_EXAM_BATCHES = 8  # To one of the network's own.


@dataclass(frozen=True)
class Job:
    """Jobs on the same model and samples may share `observed`, to run the float model only once."""

    network: Network
    calibration: Calibration
    settings: Settings
    progress: Tracker
    observed: dict[object, Any] | None = None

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

    def evaluator(
        self,
        indices: Sequence[int],
        reference: Session,
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> Evaluator:
        # Short batches spread evenly over threads and workers, and stay in one core's cache.
        size = self.network.fixed_batch or -(-self.network.batch // _EXAM_BATCHES)
        fixed = self.network.fixed_batch is not None
        return Evaluator(self.calibration, indices, reference, size, fixed, metric, labelled)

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

    def place_points(self) -> list[Quantizer]:
        """Prepare the graph for integer kernels, and return the activations to quantize."""
        if self.settings.activations == FLOAT:
            return []
        bits = {name: width.activations for name, width in self.widths.items()}
        return place_for_integer_kernels(self.network, self.layers, bits)

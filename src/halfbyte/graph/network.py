"""A tidy float model, with what one trial run tells about it."""

import copy
import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.data.calibration import Calibration
from halfbyte.graph.executor import Executor, Hook, Tensors, as_numpy, as_tensor
from halfbyte.graph.layers import Layer
from halfbyte.graph.tidy import is_layer, tidy
from halfbyte.onnxkit.batching import Feeds, Rows, fill_batch, is_one_row, try_rows
from halfbyte.onnxkit.nodes import (
    Editor,
    after_clamp,
    ancestors,
    attribute,
    constant,
    is_op,
    name_of,
    reads,
)
from halfbyte.onnxkit.runtime import fixed_batch, model_inputs
from halfbyte.onnxkit.variation import SELECTIONS, draws_at_random

# Batches are as long as keeps their largest tensor within this, and so within the cache.
_BATCH_BYTES = 28 << 20
# A backward pass holds nearly all tensors at once. Large weights need more samples to pay for being
# laid out at each call.
_ALL_BYTES, _PER_WEIGHT = 256 << 20, 8
_LONGEST_BATCH = 64


class Network:
    """`shapes` holds the shape of every float32 activation on the example.

    Up to `batch` samples run together. With a `fixed_batch`, every batch is filled to that length.
    """

    def __init__(self, proto: onnx.ModelProto, example: Feeds, device: torch.device) -> None:
        self.device, self.threads = device, torch.get_num_threads()
        self._adopt(tidy(proto))
        if not self.layers:
            raise HalfbyteError(
                "the model has no Conv, Gemm or MatMul with constant float weights outside If and "
                "Loop bodies, so there is nothing to quantize; export it with its weights included"
            )
        for layer in self.layers:
            if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
                raise HalfbyteError(f"layer {layer.name} has NaN or infinite weights; repair it")
        self.outputs = [name_of(value) for value in self.graph.outputs]
        self.is_random = draws_at_random(proto.graph.node)
        self.shapes: dict[str, tuple[int, ...]] = {}

        declared = fixed_batch(model_inputs(proto))
        rows = (declared or 1) if is_one_row(example) else 0
        trial = fill_batch(example, rows) if rows else example
        for name, tensor in self.tensors(trial).items():
            self._record_shape(name, tensor)
        self.run(trial, self._record_shape)
        free = bool(rows) and self._free_batch(example, declared)
        self.fixed_batch = rows if rows > 1 and not free else None
        largest = 4 * max(map(math.prod, self.shapes.values())) // (rows or 1)
        total = 4 * sum(map(math.prod, self.shapes.values())) // (rows or 1)
        room = max(_ALL_BYTES, _PER_WEIGHT * sum(layer.weight.nbytes for layer in self.layers))
        fitting = min(_BATCH_BYTES // max(largest, 1), room // max(total, 1))
        longest = max(1, min(fitting, _LONGEST_BATCH))
        self.batch = longest if free else self.fixed_batch or 1

    def _adopt(self, model: ir.Model) -> None:
        self.model, self.graph = model, model.graph
        self.layers = [Layer(node) for node in self.graph if is_layer(node)]
        self._layers = {layer.name: layer for layer in self.layers}
        self._values: dict[str, ir.Value] = {}
        # After a selection, as of boxes, a quantized model's rows are no longer the float model's.
        choices = [x for node in self.graph if is_op(node, *SELECTIONS) for x in node.outputs]
        self.after_selection = set(self._descendants(choices)) | {x.producer() for x in choices}

    def copy(self) -> "Network":
        """Return a network whose graph may be edited. The two share their weights' memory."""
        twin = copy.copy(self)
        twin.shapes = dict(self.shapes)
        twin._adopt(self.model.clone())
        return twin

    def layer(self, name: str) -> Layer:
        return self._layers[name]

    def value(self, name: str) -> ir.Value:
        if name not in self._values:
            self._values = ir.convenience.create_value_mapping(self.graph, include_subgraphs=False)
        return self._values[name]

    @property
    def accelerator(self) -> torch.device | None:
        """The device, unless it is the processor, where ONNX Runtime is faster than torch."""
        return None if self.device.type == "cpu" else self.device

    def batches(
        self, calibration: Calibration, indices: Sequence[int] | None = None
    ) -> Iterator[Feeds]:
        """Yield these samples, or else the fitted ones, in batches that the graph takes."""
        for feeds in calibration.batches(
            calibration.fitted if indices is None else indices, self.batch
        ):
            yield fill_batch(feeds, self.batch) if self.fixed_batch else feeds

    def run(self, feeds: Feeds, hook: Hook | None = None) -> list[np.ndarray]:
        """Return the outputs of the graph as it stands, computed in torch."""
        try:
            result = Executor(self.model, self.device).run(self.tensors(feeds), self.outputs, hook)
        except MemoryError:
            raise
        except Exception as error:  # Torch's errors and ONNX Runtime's share no narrower base.
            raise HalfbyteError(
                f"cannot run the model in pieces: {brief(error)}; export it with only numbers "
                "between its operators"
            ) from error
        return [np.atleast_1d(as_numpy(result[name])) for name in self.outputs]

    def tensor(self, array: np.ndarray) -> Tensor:
        return as_tensor(array, self.device)

    def tensors(self, feeds: Feeds) -> Tensors:
        return {name: as_tensor(array, self.device) for name, array in feeds.items()}

    def _record_shape(self, name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tensor) and tensor.dtype == torch.float32:
            self.shapes[name] = tuple(tensor.shape)
        return tensor

    def _free_batch(self, row: Feeds, declared: int | None) -> bool:
        """Say whether batches of any length work, once no Reshape names a fixed batch size."""
        editor = Editor(self.graph)
        for node in self.graph if declared else ():
            if is_op(node, "Reshape") and (shape := constant(node.inputs[1])) is not None:
                source = self.shapes.get(name_of(node.inputs[0]), ())
                if source[:1] == tuple(shape[:1]) == (declared,) and shape.all():
                    node.replace_input_with(1, editor.constant(np.append(0, shape[1:])))
                    if attribute(node, "allowzero"):
                        del node.attributes["allowzero"]
        return try_rows(self.run, row, None) is Rows.BATCHED

    def end_layers(self) -> set[str]:
        """Return the layers that have no layer before them, or none after them."""
        later = set(self._descendants([layer.output for layer in self.layers]))
        return self.last_layers() | {x.name for x in self.layers if x.node not in later}

    def last_layers(self) -> set[str]:
        inner = ancestors(layer.input for layer in self.layers)
        return {layer.name for layer in self.layers if layer.node not in inner}

    def steady_outputs(self, also_selected: bool = False) -> list[str]:
        """Return the values to compare with float: the outputs that follow no selection, and in
        place of any that do, the last layers before one. `also_selected` adds the last of all."""
        names = [name_of(x) for x in self.graph.outputs if x.producer() not in self.after_selection]
        if names == self.outputs:
            return names
        steady = [layer for layer in self.layers if layer.node not in self.after_selection]
        selecting = ancestors(x for x in self.graph.outputs if x.name not in names)
        for layers in (steady, self.layers)[: 1 + also_selected]:
            inner = ancestors(layer.input for layer in layers)
            last = (x for x in layers if x.node in selecting and x.node not in inner)
            names += [name_of(after_clamp(layer.output)) for layer in last]
        return list(dict.fromkeys(names)) or self.outputs

    def _descendants(self, sources: Sequence[ir.Value]) -> Iterator[ir.Node]:
        reached = set(sources)
        for node in self.graph:
            if reached.intersection(reads(node)):
                reached.update(node.outputs)
                yield node

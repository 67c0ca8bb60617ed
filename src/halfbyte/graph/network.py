"""A tidy float model, with what one trial run tells about it."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir
import torch
from torch import Tensor

from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.nodes import (
    Editor,
    after_clamp,
    ancestors,
    attribute,
    constant,
    is_op,
    name_of,
    reads,
)
from halfbyte.graph.executor import Executor, Tensors, as_tensor
from halfbyte.graph.layers import Layer
from halfbyte.graph.tidy import is_layer, tidy
from halfbyte.runtime import Feeds, fill_batch, model_inputs

# Batches are as long as keeps their largest tensor within this, and so within the cache.
_BATCH_BYTES = 28 << 20
_LONGEST_BATCH = 64
_SELECTIONS = ("NonMaxSuppression", "TopK", "NonZero", "Compress", "Unique", "ArgMax", "ArgMin")


class Network:
    """`shapes` holds the shape of every float32 activation on the example."""

    def __init__(self, proto: onnx.ModelProto, example: Feeds, device: torch.device) -> None:
        self.model = tidy(proto)
        self.graph = self.model.graph
        self.device = device
        self.layers = [Layer(node) for node in self.graph if is_layer(node)]
        if not self.layers:
            raise HalfbyteError(
                "the model has no Conv, Gemm or MatMul with constant float weights outside If and "
                "Loop bodies, so there is nothing to quantize; export it with its weights included"
            )
        for layer in self.layers:
            if not (np.isfinite(layer.weight).all() and np.isfinite(layer.bias).all()):
                raise HalfbyteError(f"layer {layer.name} has NaN or infinite weights; repair it")
        self.outputs = [name_of(value) for value in self.graph.outputs]
        # After a selection, as of boxes, a quantized model's rows are no longer the float model's.
        choices = [
            value for node in self.graph if is_op(node, *_SELECTIONS) for value in node.outputs
        ]
        self.after_selection = set(self._descendants(choices)) | {x.producer() for x in choices}
        self.shapes: dict[str, tuple[int, ...]] = {}

        declared = model_inputs(proto)[0].shape[0]
        trial = self.tensors(fill_batch(example, declared or 1))
        for name, tensor in trial.items():
            self._record_shape(name, tensor)
        try:
            result = Executor(self.model, device).run(trial, self.outputs, self._record_shape)
        except (RuntimeError, TypeError, AttributeError) as error:
            raise HalfbyteError(
                f"cannot run the model in pieces: {brief(error)}; export it with only numbers "
                "between its operators"
            ) from error
        self.fixed_batch = None if self._free_batch(trial, result) else declared or 1
        largest = 4 * max(map(math.prod, self.shapes.values())) // (declared or 1)
        self.batch = self.fixed_batch or max(1, min(_BATCH_BYTES // largest, _LONGEST_BATCH))

    def tensors(self, feeds: Feeds) -> Tensors:
        return {name: as_tensor(array, self.device) for name, array in feeds.items()}

    def _record_shape(self, name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, Tensor) and tensor.dtype == torch.float32:
            self.shapes[name] = tuple(tensor.shape)
        return tensor

    def _free_batch(self, trial: Tensors, result: Tensors) -> bool:
        """Stop Reshape nodes from naming the batch size, and see whether longer batches work."""
        editor, size = Editor(self.graph), len(next(iter(trial.values())))
        for node in self.graph:
            if is_op(node, "Reshape") and (shape := constant(node.inputs[1])) is not None:
                source = self.shapes.get(name_of(node.inputs[0]), ())
                if source[:1] == tuple(shape[:1]) == (size,) and shape.all():
                    node.replace_input_with(1, editor.constant(np.append(0, shape[1:])))
                    if attribute(node, "allowzero"):
                        del node.attributes["allowzero"]
        # A different sample goes first, to expose operators that mix samples.
        longer = {
            name: torch.cat([x / 2 if x.is_floating_point() else x, x]) for name, x in trial.items()
        }
        try:
            outputs = Executor(self.model, self.device).run(longer, self.outputs)
        except Exception:  # Whatever failed, the batch size is built in.
            return False
        return all(
            y.ndim
            and outputs[name].shape == (2 * size, *y.shape[1:])
            and (outputs[name][size:].double() - y.double()).norm() <= 1e-3 * y.double().norm()
            for name, y in result.items()
        )

    def end_layers(self) -> set[str]:
        """Return the layers that have no layer before them, or none after them."""
        inner = ancestors(layer.input for layer in self.layers)
        later = set(self._descendants([layer.output for layer in self.layers]))
        return {
            layer.name
            for layer in self.layers
            if layer.node not in inner or layer.node not in later
        }

    def steady_outputs(self, also_selected: bool = False) -> list[str]:
        """Return the values to compare with float: the outputs, or if one comes after a selection,
        the last layers before any. `also_selected` adds the last layers of all."""
        if not any(value.producer() in self.after_selection for value in self.graph.outputs):
            return self.outputs
        steady = [layer for layer in self.layers if layer.node not in self.after_selection]
        names: list[str] = []
        for layers in (steady, self.layers)[: 1 + also_selected]:
            inner = ancestors(layer.input for layer in layers)
            names += [name_of(after_clamp(x.output)) for x in layers if x.node not in inner]
        return list(dict.fromkeys(names)) or self.outputs

    def _descendants(self, sources: Sequence[ir.Value]) -> Iterator[ir.Node]:
        reached = set(sources)
        for node in self.graph:
            if reached.intersection(reads(node)):
                reached.update(node.outputs)
                yield node

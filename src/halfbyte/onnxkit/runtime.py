"""Run models in stock ONNX Runtime, the judge of every result."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.telemetry import switch_off
from halfbyte.onnxkit.batching import Feeds, Rows, batch_length, fill_batch, is_one_row, try_rows
from halfbyte.onnxkit.nodes import is_probability
from halfbyte.onnxkit.variation import before_selection, draws_at_random, seeded, selected_values

switch_off()  # Again, now that it has loaded: its Windows builds ignore the variable.

_INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}
_NUMBER_TYPES = set(onnx.helper.get_all_tensor_dtypes()) - {onnx.TensorProto.STRING}


@dataclass(frozen=True)
class Input:
    """One input of a model. None stands for any size."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.name} [{', '.join(str(size or '?') for size in self.shape)}]"

    def takes(self, shape: Sequence[int]) -> bool:
        pairs = zip(shape, self.shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (size, None) for size, own in pairs)


def model_inputs(model: onnx.ModelProto) -> list[Input]:
    """Return the inputs that a caller has to feed."""
    constants = {tensor.name for tensor in model.graph.initializer}
    constants |= {tensor.values.name for tensor in model.graph.sparse_initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        if not tensor.HasField("shape") or tensor.elem_type not in _NUMBER_TYPES:
            raise HalfbyteError(
                f"input {value.name} is not declared as numbers with a shape; export it that way"
            )
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs.append(Input(value.name, dtype, shape))
    if not inputs:
        raise HalfbyteError("the model has no input; export it with one")
    return inputs


def sigmoid_outputs(model: onnx.ModelProto) -> list[bool]:
    return list(map(is_probability, ir.from_proto(model).graph.outputs))


def fixed_batch(inputs: Sequence[Input]) -> int | None:
    """Return the length that the inputs' first axis must have, if any."""
    return next((spec.shape[0] for spec in inputs if spec.shape and spec.shape[0]), None)


def open_session(
    content: bytes, threads: int | None = None, optimized: Path | None = None, alone: bool = False
) -> onnxruntime.InferenceSession:
    """Load a serialized model. With `optimized`, also save the graph that will really run."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # Failures reach the user as exceptions.
    options.intra_op_num_threads = threads or 0
    if not alone:  # Idle threads that spin would slow down whatever runs between two calls.
        options.add_session_config_entry("session.force_spinning_stop", "1")
    if optimized:
        options.optimized_model_filepath = str(optimized)
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    try:
        session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors share no narrower base class.
        graph = onnx.load_from_string(content).graph
        custom = {node.op_type for node in graph.node if node.domain not in ("", "ai.onnx")}
        cause = f"it has custom operators ({', '.join(sorted(custom))})" if custom else brief(error)
        raise HalfbyteError(
            f"ONNX Runtime cannot load the model: {cause}; export it with standard operators"
        ) from error
    session.disable_fallback()
    session._model_bytes = None  # A whole copy, kept only to load it again on a fallback provider.
    return session


def run_session(
    session: onnxruntime.InferenceSession, names: Sequence[str] | None, feeds: Mapping[str, Any]
) -> list[np.ndarray]:
    try:
        return session.run(names, feeds)
    except Exception as error:  # Its errors share no narrower base class.
        raise HalfbyteError(
            f"the model does not run on this input: {brief(error)}; check its shape"
        ) from error


def integer_kernels(content: bytes) -> set[str]:
    """Ask ONNX Runtime which layers, by node name, it runs on integer kernels."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "optimized.onnx")
            open_session(content, 1, path)
            nodes = onnx.load(path).graph.node
    except (HalfbyteError, OSError, DecodeError) as error:
        open_session(content, 1)  # This raises if the model is at fault.
        raise HalfbyteError(
            "cannot write a temporary copy of the model; set TMPDIR to a folder with room for it"
        ) from error
    fused = (node.name for node in nodes if node.op_type in _INTEGER_KERNELS)
    return {name.removesuffix("/MatMulAddFusion") for name in fused}


class Runner:
    """A model in any form that can be run. `selected` says which outputs follow a selection."""

    inputs: list[Input]
    selected: Sequence[bool] = ()
    is_random = False
    _rows: Rows | None = None

    def call(self, feeds: Feeds) -> list[np.ndarray]:
        """Return the outputs for one feed that the model takes as it is."""
        raise NotImplementedError

    @property
    def sigmoids(self) -> Sequence[bool]:
        """Which outputs are known to come from a sigmoid."""
        return ()

    @property
    def fixed_batch(self) -> int | None:
        return fixed_batch(self.inputs)

    def rows(self, row: Feeds) -> Rows:
        """Return how the model treats rows such as this one. The trial is made once."""
        self._rows = self._rows or self._try_rows(row)
        return self._rows

    def _try_rows(self, row: Feeds) -> Rows:
        return try_rows(self.call, row, self.fixed_batch)

    def batches(self, sample: Feeds) -> bool:
        """Say whether samples such as this one may be joined along the first axis."""
        return is_one_row(sample) and self.rows(sample) is Rows.BATCHED

    def completed(self, sample: Feeds) -> Feeds:
        """Return a sample ready to run: one row is repeated if it needs a whole batch to itself."""
        size = self.fixed_batch or 1
        if size == 1 or not is_one_row(sample) or self.batches(sample):
            return sample
        if self.rows(sample) is Rows.GROUPED:
            self.call(fill_batch(sample, size))  # This raises if the model is at fault.
            raise HalfbyteError(
                f"the {size} rows of input {self.inputs[0]} affect each other; give --data as "
                "arrays in which each sample has that whole shape"
            )
        return fill_batch(sample, size)

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        """Return the outputs for one feed, or for any number of rows of a fixed batch."""
        size = self.fixed_batch
        if not size or all(spec.takes(feeds[spec.name].shape) for spec in self.inputs):
            return self.call(feeds)
        parts = []
        for start in range(0, batch_length(feeds), size):
            part = {name: array[start : start + size] for name, array in feeds.items()}
            outputs = self.call(fill_batch(part, size))
            parts.append([y[: batch_length(part)] if len(y) == size else y for y in outputs])
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]


class Session(Runner):
    """A model in ONNX Runtime. Its random operators draw the same numbers at every call, and in
    every form of the model, so that outputs can be compared."""

    def __init__(self, model: onnx.ModelProto, threads: int | None = None) -> None:
        content, self._model, self._threads = model.SerializeToString(), model, threads
        self._session, self.bytes = open_session(content, threads), len(content)
        self.inputs, after = model_inputs(model), selected_values(model.graph)
        self.selected = [value.name in after for value in model.graph.output]
        self.is_random, self._seeded = draws_at_random(model.graph.node), None
        if self.is_random and (fixed := seeded(ir.from_proto(model))):
            self._seeded = ir.to_proto(fixed).SerializeToString()

    def call(self, feeds: Feeds) -> list[np.ndarray]:
        # Only loading a model again restarts its generators.
        session = open_session(self._seeded, self._threads) if self._seeded else self._session
        outputs = run_session(session, None, feeds)
        if not all(isinstance(output, np.ndarray) for output in outputs):
            raise HalfbyteError("an output is not a tensor; export the model without it")
        return [np.atleast_1d(output) for output in outputs]

    @property
    def sigmoids(self) -> Sequence[bool]:
        return sigmoid_outputs(self._model)

    def timed(self, sample: Feeds) -> Callable[[], object]:
        """Return a call that runs the sample and does nothing else, to be timed."""
        size = self.fixed_batch if is_one_row(sample) else None
        return partial(
            run_session, self._session, None, fill_batch(sample, size) if size else sample
        )

    def _try_rows(self, row: Feeds) -> Rows:
        steady = cache(lambda: Session(before_selection(self._model), self._threads))
        run_steady = (lambda feeds: steady().call(feeds)) if any(self.selected) else None
        return try_rows(self.call, row, self.fixed_batch, run_steady)

"""Run models in stock ONNX Runtime, the judge of every result."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from halfbyte.errors import HalfbyteError, brief

Feeds = dict[str, np.ndarray]

_INTEGER_KERNELS = {"QLinearConv", "QGemm", "QLinearMatMul", "MatMulIntegerToFloat"}


@dataclass(frozen=True)
class Input:
    """One input of a model. Axis 0 is the batch, and None stands for any size."""

    name: str
    dtype: np.dtype
    shape: tuple[int | None, ...]

    def __str__(self) -> str:
        return f"{self.name} [{', '.join(str(size or '?') for size in self.shape)}]"


def model_inputs(model: onnx.ModelProto) -> list[Input]:
    """Return the inputs that a caller has to feed."""
    constants = {tensor.name for tensor in model.graph.initializer}
    inputs = []
    for value in model.graph.input:
        if value.name in constants:
            continue
        tensor = value.type.tensor_type
        if not tensor.shape.dim:
            raise HalfbyteError(
                f"input {value.name} declares no batch axis; export the model with one"
            )
        shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        inputs.append(Input(value.name, dtype, shape))
    return inputs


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
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimized.onnx")
        open_session(content, 1, path)
        nodes = onnx.load(path).graph.node
    fused = (node.name for node in nodes if node.op_type in _INTEGER_KERNELS)
    return {name.removesuffix("/MatMulAddFusion") for name in fused}


def batch_length(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def fill_batch(feeds: Feeds, size: int) -> Feeds:
    """Repeat samples until there are `size`, for a model whose batch size is fixed."""
    return {name: array[np.arange(size) % len(array)] for name, array in feeds.items()}


class Session:
    """A model in ONNX Runtime that takes batches of any length."""

    def __init__(self, model: onnx.ModelProto, threads: int | None = None) -> None:
        content = model.SerializeToString()
        self._session, self.bytes = open_session(content, threads), len(content)
        self.inputs = model_inputs(model)

    def run(self, feeds: Feeds) -> list[np.ndarray]:
        count = batch_length(feeds)
        size = self.inputs[0].shape[0] or count
        parts = []
        for start in range(0, count, size):
            part = {name: array[start : start + size] for name, array in feeds.items()}
            real = batch_length(part)
            filled = part if real == size else fill_batch(part, size)
            outputs = run_session(self._session, None, filled)
            if not all(isinstance(output, np.ndarray) for output in outputs):
                raise HalfbyteError("an output is not a tensor; export the model without it")
            arrays = map(np.atleast_1d, outputs)
            parts.append([array[:real] if len(array) == size else array for array in arrays])
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

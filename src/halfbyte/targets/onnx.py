"""The same integers as plain int8 QDQ, for old runtimes and NPU toolchains."""

from contextlib import suppress
from dataclasses import replace

import numpy as np
import onnx

from halfbyte._support.errors import HalfbyteError
from halfbyte.format import writer
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.opsets import older_forms
from halfbyte.onnxkit.runtime import open_session, run_session
from halfbyte.onnxkit.variation import draws_at_random

_TRIAL_SIZES = (320, 224, 32, 3, 1)  # For the axes that a model leaves free.
_MOST_TRIAL_VALUES = 1 << 21
# Kernels of different opsets may round differently, and later layers spread that.
_MOST_ERROR = 0.01


def check(records: Quantization) -> None:
    if not any(layer.integer for layer in records.layers.values()):
        raise HalfbyteError(
            "the model's grids have no int8 QDQ form; quantize with --method auto or nearest and "
            "--activations 8 or fewer"
        )


def write(records: Quantization, source: onnx.ModelProto) -> bytes:
    """Return the model with unpacked weights, at the oldest opset that gives the same results."""
    layers = {k: x.with_positive_scales() if x.integer else x for k, x in records.layers.items()}
    trial, is_random = _trial(source), draws_at_random(source.graph.node)
    for form in older_forms(writer.write(replace(records, layers=layers), packed=False)):
        if _repeats(content := form.SerializeToString(), trial, is_random):
            return content
    raise HalfbyteError(
        "the int8 form does not give the file's results in ONNX Runtime; quantize the float model "
        "again"
    )


def describe(content: bytes) -> dict[str, object]:
    opsets = onnx.load_from_string(content).opset_import
    return {"form": "int8 QDQ", "opset": next(x.version for x in opsets if not x.domain)}


def _trial(proto: onnx.ModelProto) -> tuple[Feeds, list[np.ndarray]] | None:
    """Return made-up input and the model's outputs for it, if a shape is found that it takes."""
    session, rng = open_session(proto.SerializeToString()), np.random.default_rng(0)
    kinds = {value.name: value.type.tensor_type.elem_type for value in proto.graph.input}
    for size in _TRIAL_SIZES:
        feeds = {}
        with suppress(HalfbyteError, KeyError):
            for port in session.get_inputs():
                shape = [n if isinstance(n, int) and n > 0 else size if axis else 1
                         for axis, n in enumerate(port.shape)]  # fmt: skip
                if np.prod(shape, dtype=float) > _MOST_TRIAL_VALUES and shape[1:] != port.shape[1:]:
                    break
                dtype = onnx.helper.tensor_dtype_to_np_dtype(kinds[port.name])
                # Wider integers are indices or sizes, for which 1 is the likeliest to do.
                low, high = (0, 1) if dtype.kind == "f" else (1, 128 if dtype.itemsize == 1 else 1)
                feeds[port.name] = np.asarray(rng.uniform(low, high, shape), dtype)
            else:
                return feeds, run_session(session, None, feeds)
    return None


def _repeats(content: bytes, trial: tuple[Feeds, list[np.ndarray]] | None, is_random: bool) -> bool:
    """Say whether a model loads, and gives the trial's outputs."""
    try:
        session = open_session(content)
        pairs = zip(run_session(session, None, trial[0]), trial[1], strict=True) if trial else ()
    except HalfbyteError:
        return False
    return is_random or all(_is_close(np.asarray(got), np.asarray(y)) for got, y in pairs)


def _is_close(got: np.ndarray, wanted: np.ndarray) -> bool:
    if got.shape != wanted.shape or wanted.dtype.kind not in "biuf":
        return np.array_equal(got, wanted)
    got, wanted = (np.nan_to_num(x.astype(float), posinf=0, neginf=0) for x in (got, wanted))
    return np.allclose(got, wanted) or np.square(got - wanted).mean() <= _MOST_ERROR * wanted.var()

"""The runtimes that `export` writes for. Each is one file, and one entry in `TARGETS`."""

from pathlib import Path
from typing import Protocol

from onnx import ModelProto

from halfbyte._support.files import PathLike
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.files import check_onnx_name
from halfbyte.targets import onnx


class Target(Protocol):
    """What a target's file provides."""

    def check(self, records: Quantization) -> None:
        """Raise, with the `quantize` options that would serve, unless the runtime takes these."""

    def write(self, records: Quantization, source: ModelProto) -> bytes:
        """Return the runtime's file, once it has given the results of the `source` there."""

    def describe(self, content: bytes) -> dict[str, object]:
        """Return what the command should say of the file: its `form`, and any other facts."""


TARGETS: dict[str, Target] = {".onnx": onnx}  # By the suffix of their files.


def target_for(path: PathLike | None) -> Target:
    """Return the target that a name asks for. One that promises no format gets ONNX."""
    if path is not None and (suffix := Path(path).suffix.lower()) in TARGETS:
        return TARGETS[suffix]
    check_onnx_name(path or "")
    return onnx

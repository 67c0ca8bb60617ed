"""Turn a trained convolutional network into a 4-bit ONNX file without retraining."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from halfbyte.errors import CollapseError, HalfbyteError

if TYPE_CHECKING:
    from halfbyte.metrics import Scores
    from halfbyte.model import QuantizedModel, load
    from halfbyte.workflows.evaluate import evaluate
    from halfbyte.workflows.export import export
    from halfbyte.workflows.inspect import Inspection, inspect
    from halfbyte.workflows.quantize import quantize

__all__ = [
    "CollapseError",
    "HalfbyteError",
    "Inspection",
    "QuantizedModel",
    "Scores",
    "evaluate",
    "export",
    "inspect",
    "load",
    "quantize",
]

# Imported on first use, so that the command starts at once.
_HOMES = {
    "Inspection": "workflows.inspect",
    "QuantizedModel": "model",
    "Scores": "metrics",
    "evaluate": "workflows.evaluate",
    "export": "workflows.export",
    "inspect": "workflows.inspect",
    "load": "model",
    "quantize": "workflows.quantize",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
    return getattr(import_module(f"halfbyte.{_HOMES[name]}"), name)

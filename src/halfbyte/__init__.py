"""Turn a trained convolutional network into a 4-bit ONNX file without retraining."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from halfbyte import telemetry
from halfbyte.errors import CollapseError, HalfbyteError
from halfbyte.text import printable_record

if TYPE_CHECKING:
    from halfbyte.engine.session import Engine
    from halfbyte.metrics import Scores
    from halfbyte.model import QuantizedModel, load
    from halfbyte.user_metric import Truth
    from halfbyte.workflows.bench import bench
    from halfbyte.workflows.evaluate import evaluate
    from halfbyte.workflows.evolve import evolve
    from halfbyte.workflows.export import export
    from halfbyte.workflows.inspect import Inspection, inspect
    from halfbyte.workflows.quantize import quantize
    from halfbyte.workflows.sensitivity import Sensitivity, sensitivity

telemetry.switch_off()
logging.getLogger("halfbyte").addFilter(printable_record)

__all__ = [
    "CollapseError",
    "Engine",
    "HalfbyteError",
    "Inspection",
    "QuantizedModel",
    "Scores",
    "Sensitivity",
    "Truth",
    "bench",
    "evaluate",
    "evolve",
    "export",
    "inspect",
    "load",
    "quantize",
    "sensitivity",
]

# Imported on first use, so that the command starts at once.
_HOMES = {
    "Engine": "engine.session",
    "Inspection": "workflows.inspect",
    "QuantizedModel": "model",
    "Scores": "metrics",
    "Sensitivity": "workflows.sensitivity",
    "Truth": "user_metric",
    "bench": "workflows.bench",
    "evaluate": "workflows.evaluate",
    "evolve": "workflows.evolve",
    "export": "workflows.export",
    "inspect": "workflows.inspect",
    "load": "model",
    "quantize": "workflows.quantize",
    "sensitivity": "workflows.sensitivity",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would take every misspelt name to exist.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
        return getattr(import_module(f"halfbyte.{_HOMES[name]}"), name)

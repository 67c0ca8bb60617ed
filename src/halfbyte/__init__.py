"""Turn a trained convolutional network into a 4-bit ONNX file without retraining."""

import logging
from importlib import import_module
from typing import TYPE_CHECKING, Any

from halfbyte._support import telemetry
from halfbyte._support.errors import HalfbyteError
from halfbyte._support.text import printable_record

if TYPE_CHECKING:
    from halfbyte.api.bench import bench
    from halfbyte.api.evaluate import evaluate
    from halfbyte.api.evolve import evolve
    from halfbyte.api.export import export
    from halfbyte.api.inspect import inspect
    from halfbyte.api.model import CollapseError, QuantizedModel, load
    from halfbyte.api.quantize import quantize
    from halfbyte.api.sensitivity import Sensitivity, sensitivity
    from halfbyte.engine.session import Engine
    from halfbyte.format.inspection import Inspection
    from halfbyte.scoring.evaluator import Scores
    from halfbyte.scoring.user_metric import Truth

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
    "CollapseError": "api.model",
    "Engine": "engine.session",
    "Inspection": "format.inspection",
    "QuantizedModel": "api.model",
    "Scores": "scoring.evaluator",
    "Sensitivity": "api.sensitivity",
    "Truth": "scoring.user_metric",
    "bench": "api.bench",
    "evaluate": "api.evaluate",
    "evolve": "api.evolve",
    "export": "api.export",
    "inspect": "api.inspect",
    "load": "api.model",
    "quantize": "api.quantize",
    "sensitivity": "api.sensitivity",
}


def __dir__() -> list[str]:
    return __all__


if not TYPE_CHECKING:  # A type checker would take every misspelt name to exist.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'halfbyte' has no attribute {name!r}")
        return getattr(import_module(f"halfbyte.{_HOMES[name]}"), name)

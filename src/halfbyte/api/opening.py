"""How the verbs that work on a float model begin, and how they write their report."""

import logging
import os
import reprlib
import shlex
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfbyte._support.errors import brief, needs_extra
from halfbyte._support.files import check_output, write_atomically
from halfbyte.api import ARGUMENTS
from halfbyte.api.options import Fitting
from halfbyte.api.sources import Source, check_data, input_files, open_model, preprocessing_of
from halfbyte.data.calibration import Calibration, Sampling, gather
from halfbyte.onnxkit.runtime import Session
from halfbyte.scoring.conventions import with_known_range
from halfbyte.scoring.user_metric import load_metric

if TYPE_CHECKING:
    from halfbyte.recipes.float_model import FloatModel

log = logging.getLogger("halfbyte")


class Opening:
    """Reads all that a verb was given, the cheapest first, so that bad input fails at once.

    `quantized` is a file that the verb starts from, and `files` are those never to overwrite.
    """

    def __init__(
        self, asked: Fitting, model: Any, data: Any, eval_data: Any = None, quantized: Any = None
    ) -> None:
        check_data(data, eval_data)
        self._asked, self._eval_data, self.metric = asked, eval_data, load_metric(asked.metric)
        preprocessing, self.quantized = preprocessing_of(asked), None
        self.files: tuple[Path, ...] = input_files(data, eval_data, metric=asked.metric)
        self._task = asked.task
        if quantized is not None:
            start: Source = open_model(quantized, preprocessing)[0]
            self.quantized, preprocessing = start.proto, start.preprocessing
            self.files, self._task = self.files + start.files, asked.task or start.task
        self.source, self._data = open_model(model, preprocessing, data)
        self.files += self.source.files
        if asked.report is not None:
            check_output(asked.report, self.files)
            with needs_extra():
                import_module("halfbyte.report.page")
        self.session = Session(self.source.proto, asked.threads)

    def gather(self, sampling: Sampling) -> Calibration:
        session, seed, progress = self.session, self._asked.seed, self._asked.progress
        preprocessing, data = with_known_range(session, self._data, self.source.preprocessing, seed)
        return gather(session, data, self._eval_data, preprocessing, sampling, seed, progress)

    @contextmanager
    def float_model(self, calibration: Calibration) -> Iterator["FloatModel"]:
        """Import torch, which takes seconds, and set it up while the verb works."""
        with needs_extra():
            from halfbyte.graph.device import torch_settings
            from halfbyte.recipes.float_model import FloatModel

        source = self.source
        with torch_settings(self._asked.device, self._asked.threads) as device:
            yield FloatModel(
                source.proto, self.session, source.module, calibration, device, self._task
            )

    def write_report(self, verb: str, sections: Callable[[], Mapping[str, Any]]) -> str | None:
        """Write any report that was asked for. If that fails, the work is kept; return why."""
        if self._asked.report is None:
            return None
        from halfbyte.report.page import render

        try:
            write_atomically(self._asked.report, render(verb, self._call(verb), sections()))
        except (Exception, KeyboardInterrupt) as error:
            log.warning("The report was not written: %s", brief(error))
            return brief(error)
        return None

    def _call(self, verb: str) -> str:
        """Return the command, or the call in Python, that was made."""
        if (arguments := ARGUMENTS.get()) is not None:
            return shlex.join(["halfbyte", *arguments])
        changed = [
            f"{field.name}={_shown(value)}"
            for field in sorted(fields(self._asked), key=lambda field: bool(field.kw_only))
            if type(value := getattr(self._asked, field.name)) is not type(field.default)
            or value != field.default
            if field.name != "progress"
        ]
        return f"halfbyte.{verb}({', '.join(changed)})"


def _shown(value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return repr(os.fspath(value))
    text = reprlib.repr(value) if isinstance(value, int | float | Mapping | tuple | list) else ""
    plain = text and "array(" not in text and "tensor(" not in text
    return text if plain else f"<{type(value).__name__}>"

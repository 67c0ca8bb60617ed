"""Open whatever was given as a model."""

import copy
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx

from halfbyte._support.errors import HalfbyteError, needs_extra
from halfbyte.api.model import QuantizedModel
from halfbyte.api.options import Images
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import check_path, sample_files
from halfbyte.format.integrity import notes_of
from halfbyte.onnxkit.files import is_checkpoint, read_onnx, standardized
from halfbyte.onnxkit.runtime import Runner, Session, model_inputs
from halfbyte.scoring.user_metric import metric_files

if TYPE_CHECKING:
    from halfbyte.graph.pytorch.module import Module


@dataclass(frozen=True)
class Source:
    """A model in ONNX form, with the preprocessing that it came with and the files it is in.

    `module` is the user's own, if the ONNX form was exported from one.
    """

    proto: onnx.ModelProto
    preprocessing: Preprocessing
    files: tuple[Path, ...] = ()
    module: Runner | None = None

    @property
    def task(self) -> str | None:
        """The task that a halfbyte file remembers."""
        return notes_of(self.proto).get("task")


def open_model(model: Any, given: Preprocessing, data: Any = None) -> tuple[Source, Any]:
    """Return the model, with `given` laid over its own preprocessing, and `data` to go on with."""
    if source := _open_onnx(model, given):
        return source, data
    module, preprocessing = _open_module(model, given)
    with needs_extra():
        from halfbyte.graph.pytorch.examples import find_example
        from halfbyte.graph.pytorch.exporting import export

        example, data = find_example(module, data, preprocessing)
        proto = export(module, example)
    module.inputs = model_inputs(proto)
    return Source(proto, preprocessing, module=module), data


def open_runner(
    model: Any, given: Preprocessing, data: Any, threads: int | None, beside: Runner | None = None
) -> tuple[Runner, Preprocessing, Any, str | None]:
    """Like `open_model`, to run the model only, and with the task it remembers. A module
    that is the reference `beside` another
    model runs as it is, unless they draw random numbers, which agree only within ONNX Runtime."""
    source = _open_onnx(model, given)
    if source is None and beside and not beside.is_random:
        module, preprocessing = _open_module(model, given)
        module.inputs, module.threads = beside.inputs, threads
        return module, preprocessing, data, None
    if source is None:
        source, data = open_model(model, given, data)
    session = Session(source.proto, threads)
    original = session if session.is_random else source.module or session
    return original, source.preprocessing, data, source.task


def _open_onnx(model: Any, given: Preprocessing) -> Source | None:
    if isinstance(model, QuantizedModel):
        return _onnx_source(model.to_onnx(), given, model.sources)
    if isinstance(model, onnx.ModelProto):
        # A copy, since passes may rename its tensors.
        return _onnx_source(standardized(copy.deepcopy(model)), given, ())
    named = isinstance(model, str | os.PathLike)
    if named and not (str(model).startswith("timm/") and _is_hub_name(Path(model))):
        if _is_hub_name(path := Path(model)) and path.name == model and not is_checkpoint(path):
            raise HalfbyteError(f"there is no file {model}; for a hub model, give timm/{model}")
        proto, files = read_onnx(model)
        return _onnx_source(proto, given, files)
    return None


def _open_module(model: Any, given: Preprocessing) -> tuple["Module", Preprocessing]:
    with needs_extra():
        from halfbyte.graph.pytorch.module import Module, download

        module = Module(download(str(model)) if isinstance(model, str | os.PathLike) else model)
    config = getattr(module.copy, "pretrained_cfg", None)
    return module, given.over(Preprocessing.from_hub(config)) if config else given


def _is_hub_name(path: Path) -> bool:
    return not path.exists() and path.suffix.lower() != ".onnx"


def _onnx_source(proto: onnx.ModelProto, given: Preprocessing, files: tuple[Path, ...]) -> Source:
    stored = Preprocessing(**notes_of(proto).get("preprocessing", {}))
    return Source(proto, given.over(stored), files)


def preprocessing_of(asked: Images) -> Preprocessing:
    return Preprocessing(
        asked.mean, asked.std, asked.resize, asked.crop, asked.bgr, letterbox=asked.letterbox
    )


def input_files(*data: Any, metric: Any = None) -> tuple[Path, ...]:
    """Return the files of the samples, their labels and the metric, which no output may replace."""
    return (*(file for source in data for file in sample_files(source)), *metric_files(metric))


def check_data(*sources: Any) -> None:
    """Raise now for a path with no samples, before a model is downloaded or loaded."""
    for source in sources:
        if isinstance(source, str | os.PathLike):
            check_path(Path(source))

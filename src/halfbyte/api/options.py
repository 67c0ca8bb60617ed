"""The arguments of each verb, with their defaults and checks, for Python and the command alike.

docs/reference.md describes them. Nothing heavy is imported here, so that --help answers at once.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from inspect import signature
from typing import Any, ParamSpec, TypeVar

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import PathLike
from halfbyte._support.options import Levels, Seeded, Size, check_amount, check_count
from halfbyte._support.progress import Tracker, untracked
from halfbyte.evolution.settings import EvolutionSettings
from halfbyte.recipes.settings import Grids, Settings

Arguments = ParamSpec("Arguments")
Asked = TypeVar("Asked")
Result = TypeVar("Result")


def takes(
    options: Callable[Arguments, Asked],
) -> Callable[[Callable[[Asked], Result]], Callable[Arguments, Result]]:
    """Give a function of one `options` object the signature of that class."""

    def decorate(verb: Callable[[Asked], Result]) -> Callable[Arguments, Result]:
        @wraps(verb)
        def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
            return verb(options(*arguments, **keywords))

        returned = signature(verb).return_annotation
        vars(call)["__signature__"] = signature(options).replace(return_annotation=returned)
        return call

    return decorate


@dataclass(frozen=True, kw_only=True)
class Images:
    """What every verb that feeds a model takes."""

    mean: Levels | None = None
    std: Levels | None = None
    resize: Size | None = None
    crop: Size | None = None
    bgr: bool | None = None
    letterbox: bool | None = None
    task: str | None = None
    threads: int | None = None


@dataclass(frozen=True, kw_only=True)
class Scoring(Images, Seeded):
    """What every verb that scores a model on samples takes."""

    samples: int | None = None
    metric: Any = None
    progress: Tracker = untracked

    def __post_init__(self) -> None:
        super().__post_init__()
        from halfbyte.tasks import check_names

        check_names(self.task)
        check_count("--samples", self.samples)
        check_count("--threads", self.threads)


@dataclass(frozen=True, kw_only=True)
class Fitting(Scoring):
    """What every verb that works on the float model takes."""

    report: PathLike | None = None
    device: str = "cpu"


@dataclass(frozen=True)
class Quantize(Fitting, Settings):
    model: Any
    data: Any = None
    _: KW_ONLY
    eval_data: Any = None
    max_drop: float | None = None
    allow_collapse: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        check_amount("--max-drop", self.max_drop)
        if self.max_drop is None:
            if self.metric is not None and self.report is None:
                raise HalfbyteError(
                    "--metric serves --max-drop and --report; add one, or use evaluate"
                )
        elif self.max_size is not None:
            raise HalfbyteError("--max-size and --max-drop are two budgets; give one")
        elif self.data is None and self.eval_data is None:
            raise HalfbyteError(
                "--max-drop is measured on real samples; give --data or --eval-data"
            )


@dataclass(frozen=True)
class Evolve(Fitting, EvolutionSettings):
    model: Any
    reference: Any
    data: Any
    _: KW_ONLY
    samples: int = 256
    checkpoint: PathLike | None = None
    ray: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.ray and self.fitness != "model":
            raise HalfbyteError("--ray scores whole models; add --fitness model")
        if self.data is None:
            raise HalfbyteError("evolution needs real samples; give --data")


@dataclass(frozen=True)
class Rank(Fitting, Grids):
    model: Any
    data: Any
    _: KW_ONLY
    samples: int = 128
    exact: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.data is None:
            raise HalfbyteError("sensitivity is measured on real samples; give --data")


@dataclass(frozen=True)
class Evaluate(Scoring):
    model: Any
    data: Any
    reference: Any = None


@dataclass(frozen=True)
class Bench:
    model: Any
    _: KW_ONLY
    batch: int | None = None
    size: Size | None = None
    layers: bool = False
    seconds: float = 3.0
    threads: int | None = None

    def __post_init__(self) -> None:
        check_count("--batch", self.batch)
        check_amount("--seconds", self.seconds, above_zero=True)

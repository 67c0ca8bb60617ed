"""What a model's outputs mean. Each task is one file, and one entry in `TASKS`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from halfbyte._support.errors import HalfbyteError
from halfbyte.tasks.classify import Classify
from halfbyte.tasks.detect import Detect
from halfbyte.tasks.detect_list import DetectList
from halfbyte.tasks.embed import Embed
from halfbyte.tasks.image import Restore
from halfbyte.tasks.multi_label import MultiLabel
from halfbyte.tasks.regress import Regress
from halfbyte.tasks.segment import Segment
from halfbyte.tasks.signal import Signal
from halfbyte.tasks.task import Array, Evidence, LossOnly, Task

if TYPE_CHECKING:
    from torch import Tensor

# The first that recognises some outputs is their task. Any one output is a signal.
TASKS: tuple[type[Task], ...] = (
    DetectList,
    Detect,
    Restore,
    Segment,
    MultiLabel,
    Embed,
    Regress,
    Classify,
    Signal,
)


class Part(NamedTuple):
    """A task, and the places of its outputs among the model's."""

    task: Task
    outputs: tuple[int, ...]

    def of(self, outputs: Sequence[Array]) -> list[Array]:
        return [outputs[index] for index in self.outputs]


@dataclass(frozen=True)
class Tasks:
    """The tasks of all of a model's outputs. The first part leads: its figures are those shown.

    If the user `named` the task, the outputs that do not suit it need no metric.
    """

    parts: Sequence[Part]
    named: bool = False

    @property
    def lead(self) -> Task:
        return self.parts[0].task

    @property
    def names(self) -> str:
        """One name, or else one for each output, as `--task` takes them."""
        own = sorted((index, part.task.name) for part in self.parts for index in part.outputs)
        names = [name for _, name in own]
        return ",".join(names if len(set(names)) > 1 else names[:1])

    @property
    def described(self) -> str:
        """The names, for people."""
        if not self.sure:
            guess = "" if self.lead.name == Signal.name else ", a guess"
            return f"{self.names}{guess} (--task says what the outputs mean)"
        return self.names + ("" if self.lead.measured else " (the boxes cannot be decoded)")

    @property
    def sure(self) -> bool:
        return all(part.task.sure for part in self.parts) and self.lead.name != Signal.name

    def by_loss(self) -> Tasks:
        """Return the tasks without the metrics that cost more to take than their losses."""
        parts = (Part(LossOnly(x) if x.distance == "loss" else x, own) for x, own in self.parts)
        return Tasks(list(parts))

    def probe(self, outputs: Sequence[Tensor], noise: Callable[[Tensor], Tensor]) -> list[Tensor]:
        """Return `Task.probe` of each part that has a gradient."""
        parts = ((part.task, part.of(outputs)) for part in self.parts)
        usable = ((x, own) for x, own in parts if any(y.requires_grad and y.numel() for y in own))
        return [task.probe([y.float() for y in own], noise) for task, own in usable]

    def divergence(self, got: Sequence[Tensor], wanted: Sequence[Tensor]) -> Tensor:
        """Return the sum of `Task.divergence` over the parts whose outputs are floats.

        Rows must pair up, so none of the outputs may follow a selection.
        """
        losses = [
            part.task.divergence(*([y.float() for y in part.of(x)] for x in (got, wanted)))
            for part in self.parts
            if any(y.is_floating_point() and y.numel() for y in part.of(got))
        ]
        return sum(losses, got[0].new_zeros(()).float())

    def require_metric(self, purpose: str) -> None:
        """Raise unless there is a metric to hold."""
        # A detector may give its raw heads beside the boxes that it decodes from them.
        others = (x for x, _ in self.parts if not x.name == self.lead.name == Detect.name)
        if self.lead.measured and (self.named or all(x.measured for x in others)):
            return
        if self.lead.name == Detect.name and not self.lead.measured:
            raise HalfbyteError(
                f"{purpose} needs a metric, and this detector's boxes cannot be decoded from its "
                "outputs alone; give --metric, or export it with its box decoding"
            )
        raise HalfbyteError(
            f"{purpose} needs a metric, and what the model's outputs mean is not known; give "
            f"--task {'|'.join(task_names())}, or --metric"
        )


def task_names() -> list[str]:
    return sorted({kind.name for kind in TASKS} - {Signal.name})


def check_names(names: str | None) -> None:
    if names is not None and not set(_split(names)) <= {*task_names(), Signal.name}:
        raise HalfbyteError(f"--task is {names}; give one of {', '.join(task_names())}")


def _split(names: str) -> list[str]:
    return str(names).lower().replace(",", " ").split() or [""]


def recognise(seen: Evidence, names: str | None = None) -> Tasks:
    """Return the tasks. `names` gives one for all outputs that suit it, or one for each output."""
    everything = tuple(range(len(seen.outputs)))
    asked: Sequence[str | None] = _split(names) if names else [None]
    if len(asked) not in (1, len(everything)):
        raise HalfbyteError(
            f"--task names {len(asked)} tasks and the model has {len(everything)} outputs; give "
            "one task, or one for each output"
        )
    parts = []
    for name in dict.fromkeys(asked):
        own = tuple(k for k in everything if asked[k % len(asked)] == name)
        found = _parts(replace(seen, named=bool(name)), own, name)
        if name and all(part.task.name != name for part in found):
            shapes = ", ".join(str(list(seen.outputs[k].shape[1:])) for k in own[:4])
            raise HalfbyteError(
                f"outputs of {shapes} do not suit --task {name}; name another, or give --metric"
            )
        parts += found

    def precedence(part: Part) -> tuple[bool, ...]:
        labelled = bool(seen.truth and part.task.takes(seen.truth[0]))
        return part.task.name in asked, part.task.measured, labelled

    return Tasks(sorted(parts, key=precedence, reverse=True), bool(names))


def _parts(seen: Evidence, indices: tuple[int, ...], name: str | None) -> list[Part]:
    """Try the outputs together, as a detector's are, then those of one rank, then each alone."""
    ranks = [seen.outputs[k].ndim for k in indices]
    alike = [tuple(k for k in indices if seen.outputs[k].ndim == rank) for rank in ranks]
    parts: list[Part] = []
    for group in dict.fromkeys([indices, *alike, *((index,) for index in indices)]):
        if any(set(group) & set(part.outputs) for part in parts):
            continue
        task = _first(seen.only(group), name)
        if task is None and name and len(group) == 1:
            task = _first(replace(seen.only(group), named=False), None)
        if task is not None:
            parts.append(Part(task, group))
    return sorted(parts, key=lambda part: part.outputs)


def _first(seen: Evidence, name: str | None) -> Task | None:
    tries = (kind.recognise(seen) for kind in TASKS if name in (None, kind.name))
    return next(filter(None, tries), None)


def unit(measure: str) -> str:
    """Return the words that follow a number of points in this measure."""
    kinds: list[type[Task]] = [*TASKS, LossOnly]
    units = {name: words for kind in kinds for name, words in kind.units.items()}
    return (units | {"metric": "points of your metric"}).get(measure) or f"points of {measure}"

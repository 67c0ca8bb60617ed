"""How long work reports progress without knowing of the terminal."""

from collections.abc import Iterable
from typing import Protocol, TypeVar

Item = TypeVar("Item")


class Tracker(Protocol):
    """Wraps a long loop. `rich.progress.track` fits."""

    def __call__(
        self, items: Iterable[Item], description: str, total: float | None = None, /
    ) -> Iterable[Item]: ...


def untracked(
    items: Iterable[Item], description: str, total: float | None = None, /
) -> Iterable[Item]:
    return items

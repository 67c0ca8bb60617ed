"""What the first axis of a model's inputs means, found by trial, and how feeds are joined."""

from collections.abc import Callable, Iterator, Sequence
from enum import Enum, auto

import numpy as np

from halfbyte._support.errors import HalfbyteError

Feeds = dict[str, np.ndarray]
Run = Callable[[Feeds], Sequence[np.ndarray]]

_TOLERANCE = 1e-3  # Sums may be taken in another order in a longer batch.


class Rows(Enum):
    """How a model treats the rows along the first axis of its inputs."""

    BATCHED = auto()  # Each is a sample, and has a row of its own in every output.
    SEPARATE = auto()  # Each is a sample, but runs by itself, as before a list of detections.
    MIXED = auto()  # They affect each other, as frames or pillars do, though one runs by itself.
    GROUPED = auto()  # They belong together, and one by itself is no feed.


def batch_length(feeds: Feeds) -> int:
    return len(next(iter(feeds.values())))


def is_one_row(feeds: Feeds) -> bool:
    return all(array.shape[:1] == (1,) for array in feeds.values())


def sample_count(feeds: Feeds, batch: int) -> int:
    """Return how many samples were joined into `feeds`, where at most `batch` may have been."""
    return batch_length(feeds) if batch > 1 else 1


def fill_batch(feeds: Feeds, size: int) -> Feeds:
    """Repeat rows until there are `size`, for a model whose batch size is fixed."""
    return {name: array[np.arange(size) % len(array)] for name, array in feeds.items()}


def try_rows(run: Run, row: Feeds, fixed: int | None, run_steady: Run | None = None) -> Rows:
    """Run one row by itself and between others, in a model whose first axis may be `fixed`.

    Outputs that follow a selection cannot show which row made them. If there are any,
    `run_steady` gives the other outputs and the convolutions' before the selection.
    """
    try:
        alone = run(fill_batch(row, fixed or 1))
    except HalfbyteError:
        return Rows.GROUPED
    by_row = all(output.shape[:1] == (fixed or 1,) for output in alone)
    try:
        if fixed == 1 or (axes := _row_axes(run, row, fixed, alone)) == {0}:
            return Rows.BATCHED if by_row else Rows.SEPARATE
        if None in axes and run_steady:
            axes = _row_axes(run_steady, row, fixed, run_steady(fill_batch(row, fixed or 1)))
    except HalfbyteError:  # A batch size is built in.
        return Rows.SEPARATE
    return Rows.SEPARATE if None not in axes else Rows.GROUPED if fixed else Rows.MIXED


def _row_axes(
    run: Run, row: Feeds, fixed: int | None, alone: Sequence[np.ndarray]
) -> set[int | None]:
    """Return the axes along which the outputs hold the row's result, whatever its neighbours.

    None stands for an output that does not, and −1 for one that needs no axis to.
    """
    size, found = fixed or 3, set()
    for place in {1, size - 2}:  # Of two rows, each takes its turn.
        among = {name: np.concatenate([*_among(x, place, size)]) for name, x in row.items()}
        if len(outputs := run(among)) != len(alone):  # A module may return a list by sample.
            return {-1}
        for wanted, got in zip(alone, outputs, strict=True):
            lengths = enumerate(zip(got.shape, wanted.shape, strict=False))
            axes = (k for k, (a, b) in lengths if a % size == 0 and a * (fixed or 1) == b * size)
            holding = (
                axis
                for axis in axes
                if _close(np.split(got, size, axis)[place], np.split(wanted, fixed or 1, axis)[0])
            )
            found.add(next(holding, -1 if _close(got, wanted) else None))
    return found


def _among(row: np.ndarray, place: int, size: int) -> Iterator[np.ndarray]:
    """Yield the row at `place`, and around it others that are smaller and larger."""
    for index in range(size):
        gain = (0.5 if index < place else 1.5) if row.dtype.kind == "f" else 1
        yield row if index == place else (np.flip(row) * gain).astype(row.dtype)


def _close(got: np.ndarray, wanted: np.ndarray) -> bool:
    if wanted.dtype.kind != "f" or got.shape != wanted.shape:
        return np.array_equal(got, wanted)
    a, b = (np.nan_to_num(x.astype(np.float64), posinf=0, neginf=0) for x in (got, wanted))
    # An offset that all values share would hide a change among them.
    size = np.linalg.norm(b - b.sum() / max(b.size, 1)) + 0.02 * np.linalg.norm(b)
    return bool(np.linalg.norm(a - b) <= _TOLERANCE * size)

"""Where a run stands, and its checkpoint on disk."""

import hashlib
import io
import json
import logging
import time
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypedDict

import numpy as np

from halfbyte._support.files import write_atomically
from halfbyte.evolution.candidates import Rescaling
from halfbyte.format.records import QuantizedLayer
from halfbyte.scoring.evaluator import Drop

_ARRAYS = {"codes": "stored", "scale": "scale", "bias": "bias"}  # By their names in the file.
_FACTS = ("step", "status", "order", "ranks", "history", "met")
_WORK_PER_SAVE = 20  # Saving takes at most this fraction of the run.

log = logging.getLogger("halfbyte")


@dataclass(frozen=True)
class State:
    """After `step` steps, `layers` holds the records that have changed.

    In the paper's loop, `order` lists layers from the least sensitive, and `survivors` are the
    parents of the next generation, with their `ranks`. The guided search keeps its own arrays in
    `search`, and the `rescaling` that applies on top of `layers`. `met` is whether `--max-drop`
    holds.
    """

    step: int = 0
    status: str = ""
    layers: Mapping[str, QuantizedLayer] = field(default_factory=dict)
    order: list[str] = field(default_factory=list)
    survivors: list[tuple[str, QuantizedLayer]] = field(default_factory=list)
    ranks: list[list[float]] = field(default_factory=list)
    history: list[dict[str, Any]] = field(default_factory=list)
    met: bool = False
    search: Mapping[str, np.ndarray] = field(default_factory=dict)
    rescaling: Rescaling | None = None

    @property
    def changed(self) -> bool:
        return bool(self.layers or self.rescaling)


class Figures(TypedDict):
    """A model's results on the samples that decide. It has a `kl` or else an `snr_db`."""

    score: float
    kl: float | None
    snr_db: float | None
    drop: Drop


class Outcome(TypedDict, total=False):
    """How a run went. It `stopped` as "finished", "time", "max-drop" or "interrupted"."""

    gained: bool
    stopped: str
    steps: int
    held_back: int
    before: Figures
    after: Figures
    criterion: str
    history: list[dict[str, Any]]


def fingerprint(parts: Iterable[bytes | np.ndarray | str]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        data: Any = np.ascontiguousarray(part) if isinstance(part, np.ndarray) else part
        digest.update(hashlib.sha256(data.encode() if isinstance(data, str) else data).digest())
    return digest.hexdigest()


class Checkpoint:
    """A .npz file of plain arrays. It is used only by a run with the same `key`."""

    def __init__(self, path: Path, key: str, start: Mapping[str, QuantizedLayer]) -> None:
        self._path, self._key, self._start = path, key, start
        self._due = 0.0

    def load(self) -> State:
        if not self._path.exists():
            return State()
        try:
            with self._path.open("rb") as file, np.load(file, allow_pickle=False) as stored:
                facts = json.loads(stored["facts"].tobytes())
                if facts["key"] != self._key:
                    raise ValueError
                records = [
                    (name, self._restored(name, *(stored[f"{a}{i}"] for a in _ARRAYS)))
                    for i, name in enumerate(facts["names"])
                ]
                search = {name: stored[f"search_{name}"] for name in facts.get("search", ())}
                rescaled = [stored[f"rescaled{i}"] for i in range(facts.get("rescaled", 0))]
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile):
            log.warning("%s is damaged or from another run: starting afresh.", self._path)
            return State()
        log.warning("Resuming after step %d from %s.", facts["step"], self._path)
        layers, survivors = dict(records[: facts["changed"]]), records[facts["changed"] :]
        state = State(layers=layers, survivors=survivors, **{k: facts[k] for k in _FACTS})
        return replace(state, search=search, rescaling=Rescaling(rescaled) if rescaled else None)

    def _restored(
        self, name: str, stored: np.ndarray, scale: np.ndarray, bias: np.ndarray
    ) -> QuantizedLayer:
        return replace(self._start[name].with_stored(stored), scale=scale, bias=bias)

    def save(self, state: State, now: bool = False) -> None:
        if (started := time.monotonic()) < self._due and not now:
            return
        records = [*state.layers.items(), *state.survivors]
        facts = {name: getattr(state, name) for name in _FACTS}
        facts |= {"key": self._key, "names": [n for n, _ in records], "changed": len(state.layers)}
        arrays = {
            f"{name}{i}": getattr(record, attribute)
            for i, (_, record) in enumerate(records)
            for name, attribute in _ARRAYS.items()
        }
        rescaled = state.rescaling.arrays if state.rescaling else ()
        facts |= {"search": list(state.search), "rescaled": len(rescaled)}
        arrays |= {f"search_{name}": x for name, x in state.search.items()}
        arrays |= {f"rescaled{i}": x for i, x in enumerate(rescaled)}
        file = io.BytesIO()
        np.savez(file, facts=np.frombuffer(json.dumps(facts).encode(), np.uint8), **arrays)
        write_atomically(self._path, file.getvalue())
        self._due = started + _WORK_PER_SAVE * (time.monotonic() - started)

"""Score candidates on Ray workers. The model and samples travel once, candidates as changes."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import onnx

from halfbyte.errors import HalfbyteError, brief, needs_extra
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.storage import Budget, FeedShelf
from halfbyte.workflows.calibration import MEMORY_BUDGET
from halfbyte.workflows.evolving.scoring import Change, LocalScorer
from halfbyte.workflows.exam import Exam, Marks

_RETRIES = 5


@contextmanager
def connected(address: str, threads: int | None) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller made is used and kept."""
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "local":  # Despite its name, this keeps Ray on loopback on every system.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Ray would otherwise try a wrong address for a quarter of an hour.
    os.environ.setdefault("RAY_gcs_server_request_timeout_seconds", "10")
    os.environ.setdefault("RAY_NUM_REDIS_GET_RETRIES", "2")
    with needs_extra():
        import ray

    if ray.is_initialized():
        yield ray
        return
    own = {"num_cpus": threads, "include_dashboard": False} if address == "local" else {}
    try:
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **own)
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise HalfbyteError(
            f"cannot reach Ray at {address}: {brief(error)}; check it with `ray status`, or give "
            "--ray local"
        ) from error
    try:
        yield ray
    finally:
        ray.shutdown()


class Worker:
    """Holds the model and one shard of the samples. Ray rebuilds it from these if it dies."""

    def __init__(self, references: list[Any], device: Any) -> None:
        """`references` are to the model, the key, and each batch with its float outputs."""
        import ray

        model, key, *shard = ray.get(references)
        budget = Budget(MEMORY_BUDGET)
        batches, answers = FeedShelf(budget), FeedShelf(budget)
        batches.extend(feeds for feeds, _ in shard)
        answers.extend(outputs for _, outputs in shard)
        network = read(onnx.load_from_string(model))
        self._scorer = LocalScorer(
            network, batches, replace(key, answers=answers), budget, 1, device
        )
        self._accepted = 0

    def marks(self, accepted: list[Any], *changes: Change) -> list[list[Marks]]:
        """`accepted` refers to every change accepted so far. Only the new ones are fetched."""
        import ray

        for change in ray.get(accepted[self._accepted :]):
            self._scorer.accept(change)
        self._accepted = len(accepted)
        return self._scorer.marks(changes)


class RayScorer:
    """Workers form a grid: each row takes some candidates, and each column some batches."""

    def __init__(
        self, ray: Any, network: Quantization, exam: Exam, population: int, device: Any
    ) -> None:
        self._ray, self._batches = ray, len(exam.batches)
        self._accepted: list[Any] = []
        processors = max(int(ray.available_resources().get("CPU", 1)), 1)
        rows = min(processors, population)
        columns = min(processors // rows, self._batches)
        actor = ray.remote(num_cpus=1, max_restarts=_RETRIES, max_task_retries=_RETRIES)(Worker)
        # These references must outlive the workers that may be rebuilt from them.
        self._model = ray.put(write(network, packed=False).SerializeToString())
        self._shards = [
            ray.put((exam.batches[b], exam.key.answers[b])) for b in range(self._batches)
        ]
        self._keys = [
            ray.put(exam.key.for_batches(slice(c, None, columns))) for c in range(columns)
        ]
        self.workers = [
            [
                actor.remote([self._model, key, *self._shards[c::columns]], device)
                for c, key in enumerate(self._keys)
            ]
            for _ in range(rows)
        ]

    def marks(self, changes: Sequence[Change]) -> list[list[Marks]]:
        ray, rows, columns = self._ray, len(self.workers), len(self.workers[0])
        sent = [ray.put(change) for change in changes]
        calls = [
            [worker.marks.remote(self._accepted, *sent[index::rows]) for worker in row]
            for index, row in enumerate(self.workers[: len(sent)])
        ]
        try:
            grid = [ray.get(row) for row in calls]
        except ray.exceptions.RayError as error:
            raise HalfbyteError(
                f"Ray's workers failed: {brief(getattr(error, 'cause', None) or error)}; check "
                "that every node has this version of halfbyte, then run the command again"
            ) from error
        return [
            [grid[i % rows][b % columns][i // rows][b // columns] for b in range(self._batches)]
            for i in range(len(changes))
        ]

    def accept(self, change: Change) -> None:
        self._accepted.append(self._ray.put(change))

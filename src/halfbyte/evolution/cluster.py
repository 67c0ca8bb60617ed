"""Score candidates on Ray workers. The model and samples travel once, candidates as changes."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import onnx

from halfbyte._support.errors import HalfbyteError, brief, install_line, needs_extra
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.data.calibration import MEMORY_BUDGET
from halfbyte.evolution.candidates import Candidate, Change, LocalScorer
from halfbyte.evolution.ray_settings import confined, impatient
from halfbyte.format.reader import read
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.scoring.evaluator import BatchResult
from halfbyte.scoring.sample_set import Answers, SampleSet

_RETRIES = 5
_OLDEST_RAY = (2, 61)  # `confined` rests on this release's source.


@contextmanager
def connected(address: str, threads: int | None) -> Iterator[Any]:
    """Yield the `ray` module, connected. A connection that the caller made is used and kept."""
    with needs_extra():
        import ray

    if ray.is_initialized():
        yield ray
        return
    if tuple(map(int, ray.__version__.split(".")[:2])) < _OLDEST_RAY:
        raise HalfbyteError(f"Ray {ray.__version__} is too old; run: {install_line('ray')}")
    local = address == "local"
    with confined(threads) if local else impatient() as options, ExitStack() as ending:
        ending.callback(ray.shutdown, wait_for_processes=True)  # Before their token goes.
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (OSError, ValueError, RuntimeError, ImportError, ray.exceptions.RayError) as error:
            raise HalfbyteError(
                f"cannot start Ray: {brief(error)}; leave out --ray"
                if local
                else f"cannot reach Ray at {address}: {brief(error)}; check it with `ray status`, "
                "or give --ray local"
            ) from error
        yield ray


class Worker:
    """Holds the model and one shard of the samples. Every call says where to find all that it
    lacks, so one that Ray has restarted carries on."""

    def __init__(self, device: Any) -> None:
        self._device, self._accepted = device, 0
        self._scorer: LocalScorer | None = None

    def results(self, references: list[Any], *changes: Candidate) -> list[list[BatchResult]]:
        """The first reference is to the worker's share, and the rest to the accepted changes."""
        import ray

        share, *accepted = references
        if self._scorer is None:
            model, bare, *shard = ray.get(ray.get(share))
            budget = MemoryBudget(MEMORY_BUDGET)
            batches, answers = FeedBuffer(budget), FeedBuffer(budget)
            batches.extend(feeds for feeds, _ in shard)
            answers.extend(outputs for _, outputs in shard)
            network, own = read(onnx.load_from_string(model)), replace(bare, outputs=answers)
            self._scorer = LocalScorer(network, batches, own, 1, self._device)
        for change in ray.get(accepted[self._accepted :]):
            self._scorer.accept(change)
        self._accepted = len(accepted)
        return self._scorer.results(changes)


class RayScorer:
    """Workers form a grid: each row takes some candidates, and each column some batches."""

    def __init__(
        self, ray: Any, network: Quantization, samples: SampleSet, population: int, device: Any
    ) -> None:
        self._ray, self._batches = ray, len(samples.batches)
        self._accepted: list[Any] = []
        processors = max(int(ray.available_resources().get("CPU", 1)), 1)
        rows = min(processors, population)
        columns = min(processors // rows, self._batches)
        actor = ray.remote(num_cpus=1, max_restarts=_RETRIES, max_task_retries=_RETRIES)(Worker)
        model = ray.put(write(network, packed=False).SerializeToString())
        batches = [
            ray.put((samples.batches[b], samples.answers.outputs[b])) for b in range(self._batches)
        ]
        bare = replace(samples.answers, outputs=FeedBuffer(MemoryBudget(0)))

        def share(own: slice) -> Answers:
            truths = [truth and list(truth) for truth in bare.truths[own]]
            return replace(bare, counts=bare.counts[own], truths=truths)

        self._shares = [
            ray.put([model, ray.put(share(own)), *batches[own]])
            for own in (slice(column, None, columns) for column in range(columns))
        ]
        self.workers = [[actor.remote(device) for _ in range(columns)] for _ in range(rows)]

    def results(self, changes: Sequence[Candidate]) -> list[list[BatchResult]]:
        ray, rows, columns = self._ray, len(self.workers), len(self.workers[0])
        sent = [ray.put(change) for change in changes]
        calls = [
            [
                worker.results.remote([share, *self._accepted], *sent[index::rows])
                for worker, share in zip(row, self._shares, strict=True)
            ]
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

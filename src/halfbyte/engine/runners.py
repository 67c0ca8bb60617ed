"""Run or time one segment of a graph: on kernels, or in ONNX Runtime."""

import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np

from halfbyte._support.timing import median_milliseconds
from halfbyte.engine.isa import InstructionSet
from halfbyte.engine.lowering import Lowering, Segment, WeightCache, is_coded
from halfbyte.engine.plan import Plan
from halfbyte.engine.tensors import NoKernel
from halfbyte.format.pieces import Piece, in_runtime
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import name_of

_KEPT_SHAPES = 8
_PART_ELEMENTS = 640_000


@dataclass(frozen=True)
class StepTime:
    """`products` counts the multiplications really needed: Winograd saves five in nine."""

    name: str
    kernel: str
    milliseconds: float
    products: int


def coded_names(network: Quantization) -> set[str]:
    """Return the values that pass between segments as uint8 codes."""
    graph = network.model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return {name_of(value) for value in values if is_coded(network, value)}


def runtime_runner(network: Quantization, segment: Segment, threads: int) -> Piece:
    load = partial(in_runtime, threads=threads)
    return Piece(network, segment.inputs, segment.outputs, coded_names(network), load)


class KernelRunner:
    """Keeps plans for recent input shapes. Shapes that the kernels decline go to ONNX Runtime."""

    def __init__(
        self,
        network: Quantization,
        segment: Segment,
        isa: InstructionSet,
        threads: int,
        pool: Executor | None,
        cache: WeightCache,
    ) -> None:
        self._network, self.segment, self._threads, self.pool = network, segment, threads, pool
        self._fallback = runtime_runner(network, segment, threads)
        self._isa, self._weights = isa, cache
        whole = (k.needs_whole_batch(x.node) for x in segment.operations for k in x.kernels)
        self._divisible = not any(whole)
        self._idle: dict[object, list[Plan] | None] = {}
        self._lock = threading.Lock()

    def feeds(self, values: Feeds) -> Feeds:
        return {name: np.require(values[name], requirements="C") for name in self.segment.inputs}

    def run(self, values: Feeds) -> Feeds:
        """Kernels treat each index of axis 0 alone, so a long one runs in parts that fit in cache.

        It does not where inputs differ in that axis, as when one is broadcast over it.
        """
        feeds, parts = self.feeds(values), []
        lengths = {array.shape[:1] for array in feeds.values()}
        divisible = self._divisible and len(lengths) == 1 and () not in lengths
        count = max(lengths)[0] if divisible else 0
        size = max(1, _PART_ELEMENTS * count // max(sum(x.size for x in feeds.values()), 1))
        for start in range(0, max(count, 1), size):
            part = {k: x[start : start + size] for k, x in feeds.items()} if size < count else feeds
            with self.borrowed(part) as plan:
                if plan is None:
                    return self._fallback.run(feeds)
                parts.append(plan.run(part, self.pool))
        if len(parts) == 1:
            return parts[0]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    @contextmanager
    def borrowed(self, feeds: Feeds) -> Iterator[Plan | None]:
        key = tuple((x.dtype, x.shape) for x in feeds.values())
        with self._lock:
            idle = self._idle.pop(key, [])
            plan = None if idle is None else idle.pop() if idle else self._new_plan(feeds)
            self._idle[key] = idle if plan else None
            if len(self._idle) > _KEPT_SHAPES:
                del self._idle[next(iter(self._idle))]
        yield plan
        if plan and idle is not None:
            idle.append(plan)

    def _new_plan(self, feeds: Feeds) -> Plan | None:
        for name, array in feeds.items():
            if array.dtype != (np.uint8 if name in self._network.activations else np.float32):
                return None
        shapes = {name: array.shape for name, array in feeds.items()}
        try:
            with np.errstate(all="ignore"):
                lowered = Lowering(self.segment, shapes, self._isa, self._weights)
        except NoKernel:
            return None
        return Plan(lowered, self._threads)


def time_steps(runner: KernelRunner | Piece, values: Feeds, rounds: int) -> list[StepTime]:
    if isinstance(runner, KernelRunner):
        feeds = runner.feeds(values)
        with runner.borrowed(feeds) as plan:
            if plan:
                plan.run(feeds, runner.pool)  # Points the plan at these arrays.
                each = (slice(index, index + 1) for index in range(len(plan.steps)))
                calls = [partial(plan.run_steps, x, runner.pool) for x in each]
                return [
                    StepTime(x.name, x.kernel.name, ms, round(x.products * x.kernel.product_share))
                    for x, ms in zip(plan.steps, median_milliseconds(calls, rounds), strict=True)
                ]
    (milliseconds,) = median_milliseconds([partial(runner.run, values)], rounds)
    return [StepTime("other nodes", "ONNX Runtime", milliseconds, 0)]

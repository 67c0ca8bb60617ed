"""Run one segment of a graph: on kernels, or in ONNX Runtime."""

import threading
from collections.abc import Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import Any

import numpy as np

from halfbyte.engine.lowering import Lowering, WeightCache
from halfbyte.engine.operations import Segment, coded_grid
from halfbyte.engine.plan import Plan
from halfbyte.engine.tensors import NoKernel, require
from halfbyte.errors import HalfbyteError, brief
from halfbyte.format.nodes import name_of
from halfbyte.format.pieces import cut, is_sizes
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.runtime import Feeds, open_session

_KEPT_SHAPES = 8
_PART_ELEMENTS = 640_000


def coded_names(network: Quantization) -> set[str]:
    """Return the values that pass between segments as uint8 codes."""
    graph = network.model.graph
    values = (*graph.inputs, *(value for node in graph for value in node.outputs))
    return {name_of(value) for value in values if coded_grid(network, value)}


def run_session(session: Any, names: list[str] | None, feeds: Feeds) -> list[np.ndarray]:
    try:
        return session.run(names, feeds)
    except Exception as error:  # Its errors share no narrower base class.
        raise HalfbyteError(
            f"the model does not run on this input: {brief(error)}; check its shape"
        ) from error


class RuntimeRunner:
    def __init__(self, network: Quantization, segment: Segment, threads: int) -> None:
        self._network, self.segment, self._threads = network, segment, threads
        self._sessions: dict[object, Any] = {}

    def run(self, values: Feeds) -> Feeds:
        feeds = {name: values[name] for name in self.segment.inputs}
        layouts = {
            k: (x.dtype, x.shape if is_sizes(x) else (None,) * x.ndim) for k, x in feeds.items()
        }
        if (key := tuple(layouts.values())) not in self._sessions:
            try:
                piece = cut(
                    self._network, layouts, self.segment.outputs, coded_names(self._network)
                )
                content = write(piece, packed=False).SerializeToString()
            except (ValueError, TypeError, IndexError, KeyError, AssertionError) as error:
                raise HalfbyteError(
                    f"the file is damaged ({brief(error)}); quantize again"
                ) from error
            self._sessions[key] = open_session(content, self._threads)
        return dict(
            zip(self.segment.outputs, run_session(self._sessions[key], None, feeds), strict=True)
        )


class KernelRunner:
    """Keeps plans for recent input shapes. Shapes that the kernels decline go to ONNX Runtime."""

    def __init__(
        self,
        network: Quantization,
        segment: Segment,
        threads: int,
        pool: Executor | None,
        cache: WeightCache,
    ) -> None:
        self._network, self.segment, self._threads, self.pool = network, segment, threads, pool
        self._fallback = RuntimeRunner(network, segment, threads)
        self._weights = cache
        self._idle: dict[object, list[Plan] | None] = {}
        self._lock = threading.Lock()

    def feeds(self, values: Feeds) -> Feeds:
        return {name: np.require(values[name], requirements="C") for name in self.segment.inputs}

    def run(self, values: Feeds) -> Feeds:
        """Kernels treat each image alone, so a long batch runs in parts that fit the cache."""
        feeds, parts = self.feeds(values), []
        lengths = {array.shape[:1] for array in feeds.values()}
        count = max(lengths)[0] if len(lengths) == 1 and () not in lengths else 0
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
        try:
            for name, array in feeds.items():
                require(
                    array.dtype == (np.uint8 if name in self._network.activations else np.float32)
                )
            with np.errstate(all="ignore"):
                shapes = {name: array.shape for name, array in feeds.items()}
                lowered = Lowering(self._network, self.segment, shapes, self._weights)
        except (
            NoKernel,
            TypeError,
            ValueError,
            AttributeError,
        ):  # The others: a malformed attribute.
            return None
        return Plan(lowered, self.segment.inputs, self.segment.outputs, self._threads)

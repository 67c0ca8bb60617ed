"""Time a file in the engine beside stock runtimes, on this machine."""

import math
import platform
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.timing import median_milliseconds
from halfbyte.api.options import Bench, takes
from halfbyte.api.sources import open_model
from halfbyte.data.preprocessing import Preprocessing, image_layout
from halfbyte.engine.session import Engine
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.runtime import open_session

_TURNS = 5
_MOST_INPUT_ELEMENTS = 1 << 29


class Timings(TypedDict):
    """`milliseconds` is by runtime. The last two are there if `layers` was asked for."""

    processor: str
    instructions: str
    threads: int
    inputs: dict[str, list[int]]
    milliseconds: dict[str, float]
    peak_products: NotRequired[float]
    layers: NotRequired[list[dict[str, Any]]]


@takes(Bench)
def bench(asked: Bench) -> Timings:
    """Return the median milliseconds of a call in each runtime, on random input.

    `size` sets the image's sides where the model leaves them free. With `layers`, each step of the
    engine is timed too, beside the multiplier's measured peak.
    """
    source = open_model(asked.model, Preprocessing(crop=asked.size))[0]
    engine = Engine(source.proto, asked.threads)
    feeds = _random_feeds(engine, source.preprocessing, asked.batch, asked.size is not None)
    calls = {"halfbyte": partial(engine.run, None, feeds)}
    calls["halfbyte"]()
    content = source.proto.SerializeToString()
    facts: Timings = {
        "processor": processor(),
        "instructions": engine.instructions,
        "threads": engine.threads,
        "inputs": {name: list(array.shape) for name, array in feeds.items()},
        "milliseconds": in_turns(
            calls | stock_runtimes(content, feeds, engine.threads), asked.seconds
        ),
    }
    if asked.layers and (steps := engine.profile(feeds)):
        facts["peak_products"] = peak = engine.peak_products()
        facts["layers"] = [
            asdict(step) | {"share_of_peak": 1e3 * step.products / step.milliseconds / peak}
            for step in steps
        ]
    return facts


def stock_runtimes(content: bytes, feeds: Feeds, threads: int) -> dict[str, Callable[[], Any]]:
    """Return a call for ONNX Runtime, and for OpenVINO if it is installed and takes the file."""
    calls = {"ONNX Runtime": partial(open_session(content, threads, alone=True).run, None, feeds)}
    if find_spec("openvino"):
        # Importing it would otherwise load its converter, which reports usage over the network.
        sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
        import openvino

        with suppress(RuntimeError):
            core = openvino.Core()
            model = core.read_model(content)
            model.reshape({name: list(array.shape) for name, array in feeds.items()})
            hints = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
            request = core.compile_model(model, "CPU", hints).create_infer_request()
            request.infer(feeds)
            calls["OpenVINO"] = partial(request.infer, feeds, share_inputs=True)
    return calls  # type: ignore[return-value]


def in_turns(calls: Mapping[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """Return each call's median milliseconds. Each takes several turns of many calls."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for name, call in [*calls.items()] * _TURNS:
        time.sleep(0.1)  # The last runtime's idle threads spin for a while.
        (once,) = median_milliseconds([call], 1)
        rounds = int(1e3 * seconds / (_TURNS * len(calls) * once))
        times[name] += median_milliseconds([call], max(rounds, 1))
    return {name: float(np.median(turns)) for name, turns in times.items()}


def processor() -> str:
    with suppress(OSError, IndexError):
        return Path("/proc/cpuinfo").read_text().split("model name")[1].split("\n")[0].strip("\t :")
    return platform.processor() or platform.machine()


def _random_feeds(engine: Engine, images: Preprocessing, batch: int | None, sized: bool) -> Feeds:
    rng, feeds = np.random.default_rng(0), {}
    free = any(spec.shape[:1] == (None,) for spec in engine.inputs)
    for spec in engine.inputs:
        shape = list(spec.shape)
        if shape and not (free and shape[0]):  # Beside a batch, a fixed axis is something else.
            shape[0] = batch or shape[0] or 1
        if (
            (layout := image_layout(spec))
            and (sized or None in shape)
            and (sides := images.size(spec))
        ):
            shape[slice(1, 3) if layout[3] else slice(2, 4)] = sides
        if None in shape:
            raise HalfbyteError(
                f"input {spec} has free sizes; give --size HEIGHT,WIDTH for an image"
            )
        if math.prod(filter(None, shape)) > _MOST_INPUT_ELEMENTS:
            raise HalfbyteError(f"an input of {shape} is over 2 GiB; lower --batch or --size")
        feeds[spec.name] = rng.random(shape, np.float32).astype(spec.dtype)  # type: ignore[arg-type]
    return feeds

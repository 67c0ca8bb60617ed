"""Improve a model that is already quantized, keeping its size, widths and kind of scales."""

import inspect
import math
import time as clock
from collections.abc import Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from halfbyte._support.errors import HalfbyteError, needs_extra
from halfbyte._support.files import PathLike, check_output
from halfbyte._support.memory import reusing_memory
from halfbyte._support.progress import Tracker, untracked
from halfbyte.api.model import QuantizedModel
from halfbyte.api.reports import prepare_report, write_report
from halfbyte.api.sources import check_data, input_files, open_model
from halfbyte.data.calibration import Calibration, Sampling, gather
from halfbyte.data.preprocessing import Levels, Preprocessing, Size
from halfbyte.evolution.cluster import connected
from halfbyte.evolution.settings import Plan
from halfbyte.evolution.state import Checkpoint, State, fingerprint
from halfbyte.format.foreign import read_foreign
from halfbyte.format.integrity import notes_of
from halfbyte.format.reader import is_unpacked
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.settings import check_amount, check_count
from halfbyte.scoring.evaluator import Evaluator, Grade
from halfbyte.scoring.user_metric import Metric, load_metric

_LEAST_HELD_BACK = 4


@reusing_memory()
def evolve(
    model: Any,
    reference: Any,
    data: Any,
    *,
    fitness: str = "layer",
    samples: int = 256,
    held_back: float = 0.2,
    generations: int | None = None,
    population: int = 4,
    mutation_rate: float = 0.02,
    steps: Sequence[int] = (1, 2),
    seeding: bool = True,
    metric: Any = None,
    max_drop: float | None = None,
    time: float | None = None,
    checkpoint: PathLike | None = None,
    ray: str | None = None,
    report: PathLike | None = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    bgr: bool | None = None,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    progress: Tracker = untracked,
) -> QuantizedModel:
    """Evolve the codes of a halfbyte file, or of another tool's QDQ file, towards `reference`.

    Returns the start unchanged unless held-back samples show a gain; `findings` tells which.
    KeyboardInterrupt ends the run with the best so far. The arguments are the command's options,
    which docs/reference.md describes. The caller removes the `checkpoint` once the result is saved.
    """
    given = dict(locals())
    started = clock.monotonic()
    repeats = fitness == "model" and time is not None and generations is None
    plan = Plan(fitness, generations, population, mutation_rate, tuple(steps), seeding, held_back,
                max_drop, repeats, seed)  # fmt: skip
    check_count("--samples", samples)
    check_count("--threads", threads)
    check_amount("--time", time, above_zero=True)
    if ray and fitness != "model":
        raise HalfbyteError("--ray scores whole models; add --fitness model")
    if data is None:
        raise HalfbyteError("evolution needs real samples; give --data")
    check_data(data)
    metric, named = load_metric(metric), metric
    source = open_model(model, Preprocessing(mean, std, resize, crop, bgr))[0]
    _check_start(source.proto)
    original, data = open_model(reference, source.preprocessing, data)
    sources = (*source.files, *original.files, *input_files(data, metric=named))
    command = prepare_report(report, sources, evolve, given)
    if checkpoint is not None:
        check_output(checkpoint, sources)
    start, judge = Session(source.proto, threads), Session(original.proto, threads)
    if len({tuple((x.name, x.shape[1:]) for x in side.inputs) for side in (start, judge)}) > 1:
        raise HalfbyteError(
            f"the file takes {start.inputs[0]} and the reference {judge.inputs[0]}; give the float "
            "model that the file was quantized from"
        )
    spare = math.ceil(samples * held_back / (1 - held_back))
    wanted = Sampling(samples, spare, held_back, top_up=seeding, labelled=True)
    calibration = gather(judge, data, None, original.preprocessing, wanted, seed, progress)
    if held_back and len(calibration.held_out) < _LEAST_HELD_BACK:
        raise HalfbyteError(
            f"fewer than {_LEAST_HELD_BACK} held-back samples cannot show a gain; give at least "
            f"{math.ceil(_LEAST_HELD_BACK / held_back)} samples, or raise --held-back"
        )

    with needs_extra():
        from halfbyte.evolution.layer_fitness import LayerEvolution
        from halfbyte.evolution.run import Run
        from halfbyte.graph.device import torch_settings
        from halfbyte.recipes.verification import check_conversion, write_checked

    content = source.proto.SerializeToString()
    checks: dict[str, Any] = {}
    cluster = connected(ray, threads) if ray else nullcontext()
    with torch_settings(device, threads) as place, cluster as connection:
        evolution = LayerEvolution.of(
            source.proto, original.proto, calibration, place, seed, progress
        )
        job, run = (
            evolution.job,
            Run(evolution, plan, judge, metric, connection, report is not None),
        )
        check_conversion(job, judge, original.module)
        before, saved = run.judge.sit(start), None
        if checkpoint is not None:
            # A metric may close over values that its text does not show, but its results do.
            scores = run.judge.reference.score, before.score
            facts = plan, version("halfbyte"), place, job.threads, _identity(metric), scores
            models = content, original.proto.SerializeToString()
            key = fingerprint([*models, repr(facts), fingerprint(_contents(calibration))])
            saved = Checkpoint(Path(checkpoint), key, evolution.start.layers)
        state, stopped = run.until(started + (time or math.inf), saved)
        after = run.grade(state) if state.layers else before
        gained = bool(state.layers) and (not run.guarded or run.judge.improves(after, before))
        if max_drop is not None:
            gained |= state.met and run.judge.drop(before).points > max_drop
            if (drop := run.judge.drop(after if gained else before)).points > max_drop:
                raise drop.refusal(max_drop, "at these widths")
        kind = "held-back samples" if run.guarded else "fitted samples"
        if gained:
            evolved = evolution.network(state.layers)
            content, checks = write_checked(evolved, job, judge, original.module, kind)
        findings = checks | {
            "gained": gained,
            "stopped": stopped,
            "steps": state.step,
            "held_back": len(calibration.held_out),
            "before": _figures(run.judge, before),
            "after": _figures(run.judge, after if gained else before),
            "criterion": run.judge.criterion,
            "history": [run.trace(State()) if report is not None else {}, *state.history],
        }
        result = QuantizedModel(content, sources, findings)
        if report is not None:
            from halfbyte.report.facts import model_page

            names = {name: layer.name for name, layer in evolution.pairs.items()}
            page = partial(model_page, result, job, judge, metric, kind, command, names)
            findings.update(write_report(report, page))
    return result


def _check_start(proto: onnx.ModelProto) -> None:
    if not notes_of(proto):
        read_foreign(proto)
    elif is_unpacked(proto):
        raise HalfbyteError("the file is an int8 export; evolve the file it came from, then export")


def _figures(evaluator: Evaluator, grade: Grade) -> dict[str, Any]:
    kl, snr_db = evaluator.closeness(grade)
    return {"score": grade.score, "kl": kl, "snr_db": snr_db, "drop": asdict(evaluator.drop(grade))}


def _contents(calibration: Calibration) -> Iterator[np.ndarray | str]:
    yield repr((calibration.origins, calibration.fitted, calibration.held_out))
    for index in range(len(calibration.samples)):
        for array in calibration.samples[index].values():
            yield from (repr(array.shape), array)


def _identity(metric: Metric | None) -> str:
    """Return the metric's name, and the text of its file if it has one."""
    if metric is None:
        return ""
    code = metric if inspect.isroutine(metric) else type(metric)
    with suppress(OSError, TypeError):
        return code.__qualname__ + Path(inspect.getfile(code)).read_text(errors="replace")
    return code.__qualname__

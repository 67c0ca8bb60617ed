"""Improve a model that is already quantized, keeping its size, widths and kind of scales."""

import math
import time
from contextlib import nullcontext
from functools import partial

import onnx

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import check_output
from halfbyte.api.model import Findings, QuantizedModel
from halfbyte.api.opening import Opening
from halfbyte.api.options import Evolve, takes
from halfbyte.data.calibration import Calibration, Sampling
from halfbyte.evolution.cluster import connected
from halfbyte.format.foreign import read_foreign
from halfbyte.format.integrity import notes_of
from halfbyte.format.reader import is_unpacked
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.screening import without_wild_readings

_LEAST_HELD_BACK = 4


@takes(Evolve)
def evolve(asked: Evolve) -> QuantizedModel:
    """Evolve a halfbyte file, or another tool's QDQ file, towards `reference`.

    Returns the start unchanged unless held-back samples show a gain; `findings` tells which.
    KeyboardInterrupt ends the run with the best so far. The arguments are the command's options,
    which docs/reference.md describes. The caller removes the `checkpoint` once the result is saved.
    """
    deadline = time.monotonic() + (asked.time or math.inf)
    opening = Opening(asked, asked.reference, asked.data, quantized=asked.model)
    proto = opening.quantized
    assert proto is not None
    start, calibration = _start(asked, opening, proto), _samples(asked, opening)
    cluster = connected(asked.ray, asked.threads) if asked.ray else nullcontext()
    with opening.float_model(calibration) as model, cluster as ray:
        from halfbyte.evolution.layer_fitness import LayerEvolution
        from halfbyte.evolution.run import Run
        from halfbyte.recipes.closing_check import write_checked
        from halfbyte.report.facts import model_sections

        layers = LayerEvolution(proto, model, calibration, asked.seed, asked.progress)
        run = Run(layers, model, calibration, opening.metric, asked, asked.progress)
        before, saved = run.evaluate(start), None
        if asked.checkpoint is not None:
            saved = run.checkpoint(asked.checkpoint, before, (proto, opening.source.proto))
        evolved, outcome = run.complete(before, deadline, saved, ray, asked.report is not None)
        content, findings = proto.SerializeToString(), Findings(**outcome)
        checked_on = "held-back samples" if calibration.held_out else "fitted samples"
        if evolved:
            checked = write_checked(evolved, model, calibration, asked.progress, checked_on)
            findings |= {"milliseconds": checked.milliseconds, "left_float": checked.left_float}
            content = checked.content
        result = QuantizedModel(content, opening.files, findings)
        facts = result.to_onnx, findings, model, calibration, opening.metric, checked_on
        sections = partial(
            model_sections, layers.plan.settings, *facts, asked.progress, layers.float_names
        )
        if error := opening.write_report("evolve", sections):
            findings["report_error"] = error
    return result


def _start(asked: Evolve, opening: Opening, proto: onnx.ModelProto) -> Session:
    """Return the file in ONNX Runtime, or raise if it cannot be evolved."""
    if not notes_of(proto):
        read_foreign(proto)
    elif is_unpacked(proto):
        raise HalfbyteError("the file is an int8 export; evolve the file it came from, then export")
    if asked.checkpoint is not None:
        check_output(asked.checkpoint, opening.files)
    start, reference = Session(proto, asked.threads), opening.session
    if len({tuple((x.name, x.shape[1:]) for x in side.inputs) for side in (start, reference)}) > 1:
        raise HalfbyteError(
            f"the file takes {start.inputs[0]} and the reference {reference.inputs[0]}; give the "
            "float model that the file was quantized from"
        )
    return start


def _samples(asked: Evolve, opening: Opening) -> Calibration:
    share = asked.held_back
    spare = math.ceil(asked.samples * share / (1 - share))
    calibration = opening.gather(
        Sampling(asked.samples, spare, share, asked.seeding, labelled=True)
    )
    if share and len(calibration.held_out) < _LEAST_HELD_BACK:
        raise HalfbyteError(
            f"fewer than {_LEAST_HELD_BACK} held-back samples cannot show a gain; give at least "
            f"{math.ceil(_LEAST_HELD_BACK / share)} samples, or raise --held-back"
        )
    return without_wild_readings(calibration)

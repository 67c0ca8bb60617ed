from dataclasses import asdict
from typing import Any

import halfbyte
from halfbyte.api.options import Quantize
from halfbyte.cli.display import Facts, checks, drop, figures, progress_bars, say, show, size, some
from halfbyte.cli.options import Json, Model, Output, with_options
from halfbyte.cli.outputs import OutputFile
from halfbyte.cli.process import prepare_for_long_work


@with_options(Quantize)
def quantize(model: Model, output: Output, json: Json = False, **options: Any) -> int:
    """Quantize a model, check it in ONNX Runtime, and write it. With no --data, it is calibrated
    on synthetic images.

    \b
    halfbyte quantize timm/resnet18.tv_in1k -o r18.onnx
    halfbyte quantize resnet18.onnx --data photos/ -o r18.onnx
    halfbyte quantize resnet18.onnx --data photos/ --max-size 4 -o r18.onnx
    """
    file = OutputFile(output, model, options)
    prepare_for_long_work(options["device"])
    with progress_bars() as progress:
        result = halfbyte.quantize(model, progress=progress, **options)
    distance = {name: x for name, x in asdict(result.distance).items() if x is not None}
    show(
        {**file.save(result), **result.notes, **result.findings, "distance": distance}, _show, json
    )
    interrupted = result.findings.get("stopped") == "interrupted"
    return 130 if interrupted else int("report_error" in result.findings)


def _show(facts: Facts) -> None:
    settings, distance = facts["settings"], facts["distance"]
    ratio = facts["float_bytes"] / facts["bytes"]
    change = f"{ratio:.1f}x smaller" if ratio > 1 else "no smaller"
    say(
        f"Wrote {facts['output']} (W{settings['weights']}A{settings['activations']}, "
        f"{settings['method']}) in {facts['seconds']:.0f} s"
    )
    say(f"Size: {size(facts['float_bytes'])} -> {size(facts['bytes'])}, {change}")
    say(f"Task: {facts['task']}")
    say(f"Against float on {distance['samples']} {facts['checked_on']}: {figures(distance)}")
    if (lost := facts.get("drop")) and "max_drop" not in facts:
        say(drop(lost))
    elif lost:
        say(f"{drop(lost)}, with {len(facts['left_wide'])} layers left at 8 bits")
        if lost["points"] + lost["uncertainty"] > facts["max_drop"]:
            say("That interval reaches past --max-drop; more --eval-data would narrow it.")
    if facts["wide"]:
        say(f"Activations in float, since 8 bits cost most there: {some(facts['wide'])}")
    checks(facts)
    if facts["collapsed"]:
        say("The model has collapsed: its outputs no longer resemble the float model's.")

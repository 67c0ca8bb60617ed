from dataclasses import asdict
from typing import Any

import halfbyte
from halfbyte.api.options import Evaluate
from halfbyte.cli.display import Facts, figures, progress_bars, say, show
from halfbyte.cli.options import Json, Model, with_options
from halfbyte.cli.process import prepare_for_long_work


@with_options(Evaluate)
def evaluate(model: Model, json: Json = False, **options: Any) -> None:
    """Score a file in ONNX Runtime: accuracy, and distance from a reference.

    \b
    halfbyte evaluate r18.onnx --data validation/ --reference timm/resnet18.tv_in1k
    """
    prepare_for_long_work()
    with progress_bars() as progress:
        scores = halfbyte.evaluate(model, progress=progress, **options)
    show(asdict(scores), _show, json)


def _show(facts: Facts) -> None:
    say(f"{facts['samples']} samples: {figures(facts)}")

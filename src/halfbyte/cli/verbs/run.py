import json as json_format
import os
import shutil
import sys
import tempfile
import textwrap
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.files import check_output
from halfbyte.api.options import Images
from halfbyte.cli.display import Facts, say, show
from halfbyte.cli.options import File, Json, with_options

Inputs = Annotated[
    list[Path], typer.Argument(metavar="INPUT...", help="Images, folders or arrays.")
]
Saved = Annotated[
    str | None,  # A Path would lose the slash that marks a folder.
    typer.Option(
        "--output",
        "-o",
        metavar="PATH",
        help="Save outputs as .npy or .npz, or draw them into a .png, a .jpg or a FOLDER/.",
    ),
]
Top = Annotated[int, typer.Option(min=1, help="How many classes to show.")]
MinScore = Annotated[float, typer.Option(help="The least score of a box to show.")]

_SPOOLED_BYTES = 1 << 20


@with_options(Images)
def run(
    file: File,
    inputs: Inputs,
    output: Saved = None,
    top: Top = 5,
    min_score: MinScore = 0.25,
    json: Json = False,
    **options: Any,
) -> None:
    """Run a file in the engine, and show, draw or save its answers.

    \b
    halfbyte run r18.onnx cat.jpg dog.jpg
    halfbyte run detector.onnx street.jpg -o boxes.jpg
    halfbyte run detector.onnx photos/ -o outputs.npz
    """
    from halfbyte.api import run_files
    from halfbyte.api.run import Predictor
    from halfbyte.api.sources import check_data, input_files, preprocessing_of

    images = preprocessing_of(Images(**options))
    check_data(*inputs)
    if not 0 <= min_score <= 1:
        raise HalfbyteError(f"--min-score is {min_score:g}; give 0 to 1")
    target = Path(output or "")
    folder = output and (output.endswith(("/", os.sep)) or target.is_dir())
    arrays = not folder and target.suffix.lower() in (".npy", ".npz")
    if folder:
        run_files.check_folder(target, inputs)
    elif output and not (arrays or target.suffix.lower() in (".png", *run_files.JPEG_SUFFIXES)):
        raise HalfbyteError(
            f"end {output} in .npy or .npz for arrays, .png or .jpg for a picture, or / for several"
        )
    model = Predictor(file, images, options["task"], options["threads"])
    answers = model.answers(inputs, min_score)
    if not output:
        (_show_json if json else _show_lines)(answer.facts(top) for answer in answers)
        return
    files = [*model.files, *input_files(*inputs)]
    if folder:
        count = run_files.save_pictures(answers, target, files)
    else:
        check_output(target, files)
        if arrays:
            count = run_files.save_arrays(model, inputs, target)
        else:
            count = run_files.save_picture(answers, target)
    what = f"the outputs of {count} samples" if arrays else f"{count} picture{'s' * (count > 1)}"
    show({"output": str(target), "samples": count}, lambda _: say(f"Wrote {target}: {what}"), json)


def _show_lines(rows: Iterable[Facts]) -> None:
    from halfbyte.report.answers import label, phrases

    for row in rows:
        say(f"{row['input']}: {', '.join(phrases(row))}")
        for box in row.get("boxes", ()):
            corners = ", ".join(f"{x:.0f}" for x in box["corners"])
            say(f"  {label(box['class'], box.get('name'))} ({box['score']:.1%}) at {corners}")


def _show_json(rows: Iterable[Facts]) -> None:
    """The rows wait on disk, so that memory stays flat and an error leaves no half of a JSON."""
    with tempfile.SpooledTemporaryFile(_SPOOLED_BYTES, "w+") as spool:
        for index, row in enumerate(rows):
            spool.write(",\n" if index else '{\n  "results": [\n')
            spool.write(textwrap.indent(json_format.dumps(row, indent=2), "    "))
        spool.write("\n  ]\n}\n")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout)

from pathlib import Path
from typing import Annotated, Any

import typer

import halfbyte
from halfbyte._support.files import check_output, write_atomically
from halfbyte.api.options import Images
from halfbyte.cli.display import Facts, say, show
from halfbyte.cli.options import File, Json, with_options

Inputs = Annotated[
    list[Path], typer.Argument(metavar="INPUT...", help="Images, folders or arrays.")
]
Saved = Annotated[Path | None, typer.Option("--output", "-o", help="Save outputs as .npy or .npz.")]
Top = Annotated[int, typer.Option(min=1, help="How many classes to show.")]


@with_options(Images)
def run(
    file: File,
    inputs: Inputs,
    output: Saved = None,
    top: Top = 5,
    json: Json = False,
    **options: Any,
) -> None:
    """Run a file in the engine, and show its top classes or save its outputs.

    \b
    halfbyte run r18.onnx cat.jpg dog.jpg
    halfbyte run detector.onnx photos/ -o outputs.npz
    """
    from halfbyte.api.run import as_file, predict, top_classes
    from halfbyte.api.sources import check_data, input_files, preprocessing_of

    images = preprocessing_of(Images(**options))
    check_data(*inputs)
    if output:
        if output.suffix.lower() not in (".npy", ".npz"):
            raise halfbyte.HalfbyteError(f"outputs are arrays; end {output} in .npy or .npz")
        check_output(output, [file, *input_files(*inputs)])
    engine = halfbyte.Engine(file, options["threads"])
    predictions = predict(engine, inputs, images)
    if output:
        names, done = [port.name for port in engine.get_outputs()], list(predictions)
        write_atomically(output, as_file(done, names, output.suffix.lower()))
        show({"output": str(output), "samples": len(done)}, _show_saved, json)
    else:
        show({"results": [top_classes(*x, top) for x in predictions]}, _show_classes, json)


def _show_saved(facts: Facts) -> None:
    say(f"Wrote {facts['output']}: the outputs of {facts['samples']} samples")


def _show_classes(facts: Facts) -> None:
    for row in facts["results"]:
        pairs = zip(row["classes"], row["probabilities"], strict=True)
        say(f"{row['input']}: {', '.join(f'{number} ({share:.1%})' for number, share in pairs)}")

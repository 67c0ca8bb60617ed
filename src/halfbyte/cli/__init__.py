"""The `halfbyte` command. Heavy modules load inside its verbs, so that --help answers at once."""

import atexit
import gc
import logging
import re
import sys
from collections.abc import Sequence
from typing import Annotated, NoReturn

import typer

from halfbyte.cli.making import evolve, quantize, sensitivity
from halfbyte.cli.using import bench, evaluate, export, inspect, run
from halfbyte.errors import HalfbyteError
from halfbyte.workflows.invocation import ARGUMENTS

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["--help", "-h"]},
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    help="""Turn a trained convolutional network into a 4-bit ONNX file without retraining.

    \b
    halfbyte quantize timm/resnet18.tv_in1k -o r18.onnx
    halfbyte quantize model.onnx --data photos/ --max-size 4 -o small.onnx --report small.html
    halfbyte run r18.onnx cat.jpg
    """,
)
for command in (quantize, evolve, sensitivity, evaluate, inspect, export, run, bench):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("halfbyte", version("halfbyte"))
        raise typer.Exit


@app.callback()
def _general(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. Bad input ends in one line on stderr and a non-zero exit."""
    atexit.register(gc.freeze)  # Collecting torch's objects at exit would take half a second.
    logging.basicConfig(format="%(message)s")
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    token = ARGUMENTS.set(arguments)
    try:
        sys.exit(app(arguments, prog_name="halfbyte", standalone_mode=False))
    except HalfbyteError as error:
        message, status = str(error), 1
    except typer.TyperException as error:
        cause, status = error.format_message().rstrip("."), error.exit_code
        spaced = re.search(r"extra argument\S* \([\d.]", cause)
        message = f"{cause}; {'join numbers with commas and no spaces' if spaced else 'see --help'}"
    except MemoryError:
        message, status = "out of memory; use smaller samples or a larger machine", 1
    finally:
        ARGUMENTS.reset(token)
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)

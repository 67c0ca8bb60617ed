"""The `halfbyte` command. Heavy modules load inside its verbs, so that --help answers at once."""

import atexit
import gc
import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from halfbyte.cli.making import evolve, quantize, sensitivity
from halfbyte.cli.using import bench, evaluate, export, inspect, run
from halfbyte.errors import HalfbyteError
from halfbyte.workflows.invocation import ARGUMENTS

app = typer.Typer(
    add_completion=False,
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


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. Bad input ends in one line on stderr and a non-zero exit."""
    atexit.register(gc.freeze)  # Collecting torch's objects at exit would take half a second.
    logging.basicConfig(format="%(message)s")
    token = ARGUMENTS.set(list(sys.argv[1:] if arguments is None else arguments))
    try:
        sys.exit(app(arguments, prog_name="halfbyte", standalone_mode=False))
    except HalfbyteError as error:
        message, status = str(error), 1
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}; see --help", error.exit_code
    except MemoryError:
        message, status = "out of memory; use smaller samples or a larger machine", 1
    finally:
        ARGUMENTS.reset(token)
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)

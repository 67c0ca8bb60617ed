"""The `halfbyte` command. Heavy modules load inside its verbs, so that --help answers at once."""

import atexit
import errno
import gc
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Annotated, NoReturn

import typer

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.api import ARGUMENTS
from halfbyte.cli import streams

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
for verb in ("quantize", "evolve", "sensitivity", "evaluate", "inspect", "export", "run", "bench"):
    app.command()(getattr(import_module(f"halfbyte.cli.verbs.{verb}"), verb))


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
    streams.prepare()
    arguments = list(sys.argv[1:] if arguments is None else arguments) or ["--help"]
    token = ARGUMENTS.set(arguments)
    try:
        status = app(arguments, prog_name="halfbyte", standalone_mode=False)
        print(end="", flush=True)
    except Exception as error:
        message, status = _explained(error)
        streams.finish(message)
    finally:
        ARGUMENTS.reset(token)
    sys.exit(status)


def _explained(error: Exception) -> tuple[str, int]:
    """Return the line to show, if any, and the exit status. A fault of our own is raised again."""
    if _interrupted(error):
        return "", 130
    match error:
        case HalfbyteError():
            return str(error), 1
        case typer.Abort():  # Typer's name for an EOFError.
            return "an input ends too soon; copy it again", 1
        case typer.TyperException():
            cause = error.format_message().rstrip(".")
            spaced = re.search(r"extra argument\S* \([\d.]", cause)
            remedy = "join numbers with commas and no spaces" if spaced else "see --help"
            return f"{cause}; {remedy}", error.exit_code
        case MemoryError():
            return "out of memory; use smaller samples or a larger machine", 1
        case BrokenPipeError():  # The reader, such as `head`, has all that it wants.
            return "", 1
        case OSError():
            cause = ": ".join(map(str, filter(None, [error.filename, error.strerror])))
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            remedy = "make room for the output and in TMPDIR" if full else "check the paths"
            return f"{cause or brief(error)}; {remedy}", 1
    raise error


def _interrupted(error: BaseException | None) -> bool:
    """Ctrl-C inside an import or a compiled library comes out as another error."""
    return error is not None and (
        isinstance(error, KeyboardInterrupt) or _interrupted(error.__cause__ or error.__context__)
    )

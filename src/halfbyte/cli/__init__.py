"""The `halfbyte` command."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from halfbyte.cli.commands import app
from halfbyte.errors import HalfbyteError
from halfbyte.workflows.invocation import ARGUMENTS


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. Bad input ends in one line on stderr and a non-zero exit."""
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

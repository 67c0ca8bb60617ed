"""The `halfbyte` command."""

import logging
import sys
from collections.abc import Sequence
from typing import NoReturn

import typer

from halfbyte.cli.commands import app
from halfbyte.errors import HalfbyteError


def main(arguments: Sequence[str] | None = None) -> NoReturn:
    """Run one command. Bad input ends in one line on stderr and a non-zero exit."""
    logging.basicConfig(format="%(message)s")
    try:
        sys.exit(app(arguments, prog_name="halfbyte", standalone_mode=False))
    except HalfbyteError as error:
        message, status = str(error), 1
    except typer.TyperException as error:
        message, status = f"{error.format_message().rstrip('.')}; see --help", error.exit_code
    except MemoryError:
        message, status = "out of memory; use smaller samples or a larger machine", 1
    print("error:", " ".join(message.split()), file=sys.stderr)
    sys.exit(status)

"""Fill the template. Everything that it is given is escaped."""

from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jinja2

from halfbyte._support.text import decimals, printable
from halfbyte.report import charts
from halfbyte.tasks import unit


def render(verb: str, command: str, sections: Mapping[str, Any]) -> bytes:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("halfbyte.report", "."),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    absent = dict.fromkeys(["ship", "layers", "evolution"])
    facts = {"verb": verb, "command": command, "version": version("halfbyte"), **absent, **sections}
    helpers = {"charts": charts, "unit": unit, "decimals": decimals}
    page = environment.get_template("page.html").render(**helpers, **facts)
    return page.encode(errors="replace")

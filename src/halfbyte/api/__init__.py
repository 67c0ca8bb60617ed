"""One function for each verb."""

from contextvars import ContextVar

# The command's arguments while it runs a verb, for the report to show.
ARGUMENTS: ContextVar[list[str] | None] = ContextVar("arguments", default=None)

"""What Ray is set to while halfbyte uses it. Everything is put back afterwards."""

import os
import re
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

_RAYS = ("RAY_", "PYTHONBREAKPOINT")  # The variables that Ray reads or sets.
# Of the user's variables, a local Ray sees only those on room. Others name servers and tokens.
_ON_ROOM = re.compile("RAY_(TMPDIR$|memory_|OBJECT_STORE_|DEFAULT_OBJECT_STORE_)")


@contextmanager
def confined(threads: int | None) -> Iterator[dict[str, Any]]:
    """Yield the options of `ray.init` for a Ray that stays on loopback and asks for a token."""
    from ray._private import ray_constants, services

    variables = {name: value for name, value in _variables().items() if _ON_ROOM.match(name)} | {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),  # With none, Ray would write one to ~/.ray.
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name: loopback on every system.
    }
    with (
        _environment(variables),
        # Read once, on import. Under `uv run`, the second would have workers install packages.
        patch.multiple(
            ray_constants, ENABLE_RAY_CLUSTER=False, RAY_ENABLE_UV_RUN_RUNTIME_ENV=False
        ),
        # With no dashboard this server only gathers usage statistics. Even when they are off, it
        # asks three clouds' metadata addresses where it is, and no option stops that.
        patch.object(services, "start_api_server", return_value=(None, None)),
    ):
        # Ray would ask Google's metadata address about any TPU that it found.
        yield {"num_cpus": threads, "include_dashboard": False, "resources": {"TPU": 0}}


@contextmanager
def impatient() -> Iterator[dict[str, Any]]:
    """Likewise for the user's cluster. Ray would try a wrong address for a quarter of an hour."""
    from ray._private import ray_constants

    seconds, tries = "RAY_gcs_server_request_timeout_seconds", "RAY_NUM_REDIS_GET_RETRIES"
    variables = {seconds: "10", tries: "2", "RAY_USAGE_STATS_ENABLED": "0"} | _variables()
    with (
        _environment(variables),
        patch.multiple(
            ray_constants,
            GCS_SERVER_REQUEST_TIMEOUT_SECONDS=int(variables[seconds]),
            NUM_REDIS_GET_RETRIES=int(variables[tries]),
        ),
    ):
        yield {}


def _variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith(_RAYS)}


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    before = _variables()
    try:
        _replace_variables(variables)
        yield
    finally:
        _replace_variables(before)


def _replace_variables(variables: Mapping[str, str]) -> None:
    compiled = import_module("ray._raylet")
    for name in _variables():
        del os.environ[name]
    os.environ.update(variables)
    # Ray's C++ half keeps what it first read.
    compiled.Config.initialize("")
    compiled.AuthenticationTokenLoader.instance().reset_cache()

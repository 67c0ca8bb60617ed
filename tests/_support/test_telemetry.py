import os
import runpy
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import onnxruntime
import pytest
from huggingface_hub import constants

from halfbyte._support import telemetry

VARIABLES = ("ORT_DISABLE_TELEMETRY", "HF_HUB_DISABLE_TELEMETRY")


def test_it_is_off_before_either_library_loads():
    script = f"""import os, sys, halfbyte
assert not {{"onnxruntime", "huggingface_hub"}} & sys.modules.keys()
print(*map(os.environ.get, {VARIABLES}))"""
    bare = {name: value for name, value in os.environ.items() if name not in VARIABLES}
    assert subprocess.check_output([sys.executable, "-c", script], env=bare).split() == [b"1"] * 2


@pytest.mark.parametrize(("given", "off"), [("", True), ("1", True), ("0", False)])
def test_libraries_that_have_loaded_are_told_unless_the_user_chose(monkeypatch, given, off):
    monkeypatch.setattr(onnxruntime, "disable_telemetry_events", call := Mock())
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", False)
    monkeypatch.setattr(os, "environ", dict.fromkeys(VARIABLES, given))
    telemetry.switch_off()
    assert call.called == constants.HF_HUB_DISABLE_TELEMETRY == off


def test_the_guard_of_the_ray_tests_stops_and_notes(tmp_path, monkeypatch):
    """The guard is handed events, so no socket is opened."""
    monkeypatch.setenv("OFFLINE_LOG", str(tmp_path / "log"))
    monkeypatch.setattr(sys, "addaudithook", (hooks := []).append)
    runpy.run_path(str(Path(__file__).parents[1] / "offline" / "sitecustomize.py"))
    (guard,) = hooks
    guard("socket.connect", (None, ("127.0.0.1", 80)))
    for event, details in [
        ("socket.connect", (None, ("host.invalid", 80))),
        ("socket.getaddrinfo", ("host.invalid", 80)),
    ]:
        with pytest.raises(PermissionError):
            guard(event, details)
    assert (tmp_path / "log").read_text().count("stopped socket") == 2

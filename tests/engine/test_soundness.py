"""The check of new kernels, with a child process whose kernels misbehave."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import pictures, run

import halfbyte
from halfbyte.engine import known_answers, soundness, steps
from halfbyte.engine.target import BLOCK, TARGET
from halfbyte.format.reader import read
from halfbyte.simulate.rerun import fastest_device


@pytest.fixture
def unchecked(monkeypatch, tmp_path):
    """Forget the verdict. Return a function that makes the child run a statement as its kernel."""
    assert soundness.kernels_are_sound()
    soundness._decide.cache_clear()
    monkeypatch.setattr(soundness, "_record", lambda: tmp_path / "verdict")

    def replace_kernel(statement):
        faulty = (
            "import ctypes, os, time; from halfbyte.engine import plan\n"
            f"def work(steps, *others):\n {statement}\n"
            "real, plan.work, soundness._EXAMPLE_SECONDS = plan.work, work, 1\n"
            "soundness.examine()"
        )
        child = soundness._CHILD.replace("soundness.examine()", faulty)
        monkeypatch.setattr(soundness, "_CHILD", child)

    yield replace_kernel
    soundness._decide.cache_clear()


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [
        ("while True: pass", "hung"),
        ("ctypes.string_at(0)", "crashed"),
        ("steps['items'] -= steps['items'] == 9; real(steps, *others)", "gave wrong answers"),
    ],
)
def test_faulty_kernels_never_run(unchecked, statement, verdict, quantized, caplog, monkeypatch):
    unchecked(statement)
    caplog.clear()
    engine, x = halfbyte.Engine(quantized, 1, everywhere=True), pictures(4)
    assert engine.instructions == "ONNX Runtime"
    np.testing.assert_array_equal(engine.run(None, {"input": x})[0], run(quantized, x))
    assert fastest_device(read(quantized.to_onnx()), None) is None
    (line,) = caplog.messages
    assert verdict in line and "ONNX Runtime runs the model" in line and "\n" not in line

    soundness._decide.cache_clear()  # As in a later process, which needs no child.
    monkeypatch.delattr(soundness, "_ask_child")
    assert not soundness.kernels_are_sound() and caplog.messages == [line, line]


@pytest.mark.parametrize(
    ("statement", "seconds"),
    [("time.sleep(60)", 1), ("os.kill(os.getpid(), 9)", 60)],
)
def test_other_trouble_is_not_held_against_them(unchecked, statement, seconds, monkeypatch, caplog):
    unchecked(statement)
    monkeypatch.setattr(soundness, "_CHILD_SECONDS", seconds)
    assert not soundness.kernels_are_sound() and not soundness._record().exists()
    assert len(caplog.messages) == 1


def test_the_child_imports_nothing_from_the_current_folder(unchecked, tmp_path, monkeypatch):
    for name in ("halfbyte", "numba", "typing", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path), *sys.path])
    soundness._record().write_bytes(b"\xff")
    assert soundness.kernels_are_sound() and soundness._record().read_text() == "passed"


def test_the_examples_reach_every_kind_of_step_and_remainder():
    seen, channels = set(), set()
    for example in known_answers.examples():
        plan = example.plan()
        for step, record in zip(plan.steps, plan._table, strict=True):
            channels.add((step.kind, record["channels"] % BLOCK))
            if step.kind in (steps.DIRECT, steps.WINOGRAD):
                forms = {(b - a > 1, packed) for _, a, b, packed in step.arrays["panels"].tolist()}
                seen |= {(step.kind, *form, record["items"]) for form in forms}
    assert len(channels) == len(steps.NAMES) * BLOCK
    for kind, packed in ((steps.DIRECT, 0), (steps.DIRECT, 1), (steps.WINOGRAD, 0)):
        counts = range(1, 1 + 2 * (4 if packed else TARGET.rows))
        assert {(kind, several, packed, n) for several in (0, 1) for n in counts} <= seen


def test_a_read_only_install_compiles_once_in_a_private_folder(tmp_path):
    package, scratch = tmp_path / "site" / "halfbyte", tmp_path / "temp"
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(halfbyte.__file__).parent, package, ignore=skip)
    scratch.mkdir()
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").write_text("A file in the way stops even root.")
    (script := tmp_path / "unguarded.py").write_text(
        "from halfbyte.engine import known_answers, soundness\n"
        "assert soundness.kernels_are_sound() and known_answers.every_kernel(2, 2).is_answered()\n"
        "assert soundness.work.stats.cache_hits and not soundness.work.stats.cache_misses\n"
        "print(oct(soundness._record().parents[1].stat().st_mode & 0o777))"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(script / "home"))
    variables = os.environ | homes | {"PYTHONPATH": str(package.parent), "TMPDIR": str(scratch)}
    said = subprocess.check_output([sys.executable, script], env=variables, text=True, timeout=300)
    assert said == "0o700\n" and not list(scratch.glob("halfbyte-*"))

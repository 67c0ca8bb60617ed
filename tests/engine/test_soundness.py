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
from halfbyte.engine import soundness
from halfbyte.engine.isa import available, choose
from halfbyte.format.reader import read
from halfbyte.simulate.rerun import fastest_device

FASTEST = choose()


@pytest.fixture
def unchecked(monkeypatch, tmp_path):
    """Forget the verdict. Return a function that makes the child run a statement as its kernel."""
    assert soundness.kernels_are_sound(FASTEST)
    soundness._decide.cache_clear()
    monkeypatch.setattr(soundness, "_record", lambda _: tmp_path / "verdict")

    def replace_kernel(statement):
        faulty = (
            "import ctypes, os, time; from halfbyte.engine import plan\n"
            f"def work(isa, steps, *others):\n {statement}\n"
            "real, soundness._EXAMPLE_SECONDS = plan.kernel(plan.work, sys.argv[2]), 1\n"
            "plan.kernel = lambda *_: work\n"
            "soundness.examine("
        )
        child = soundness._CHILD.replace("soundness.examine(", faulty)
        monkeypatch.setattr(soundness, "_CHILD", child)

    yield replace_kernel
    soundness._decide.cache_clear()


@pytest.mark.parametrize(
    ("statement", "verdict"),
    [
        ("while True: pass", "hung"),
        ("ctypes.string_at(0)", "crashed"),
        ("steps['items'] -= steps['items'] == 9; real(isa, steps, *others)", "gave wrong answers"),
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
    assert not soundness.kernels_are_sound(FASTEST) and caplog.messages == [line, line]


@pytest.mark.parametrize(
    ("statement", "seconds"),
    [("time.sleep(60)", 1), ("os.kill(os.getpid(), 9)", 60)],
)
def test_other_trouble_is_not_held_against_them(unchecked, statement, seconds, monkeypatch, caplog):
    unchecked(statement)
    monkeypatch.setattr(soundness, "_CHILD_SECONDS", seconds)
    assert not soundness.kernels_are_sound(FASTEST) and not soundness._record(FASTEST).exists()
    assert len(caplog.messages) == 1


def test_the_child_imports_nothing_from_the_current_folder(unchecked, tmp_path, monkeypatch):
    for name in ("halfbyte", "numba", "typing", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("import os; os._exit(3)")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", ["", ".", str(tmp_path), *sys.path])
    soundness._record(FASTEST).write_bytes(b"\xff")
    assert (
        soundness.kernels_are_sound(FASTEST) and soundness._record(FASTEST).read_text() == "passed"
    )


def test_each_instruction_set_has_its_own_verdict():
    assert len({soundness._record(isa) for isa in available()}) == len(available())


def test_a_read_only_install_compiles_once_in_a_private_folder(tmp_path):
    package, scratch = tmp_path / "site" / "halfbyte", tmp_path / "temp"
    skip = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(halfbyte.__file__).parent, package, ignore=skip)
    scratch.mkdir()
    for folder in {path.parent for path in package.rglob("*.py")}:
        (folder / "__pycache__").write_text("A file in the way stops even root.")
    (script := tmp_path / "unguarded.py").write_text(
        "from halfbyte.engine import soundness as s\n"
        "assert s.kernels_are_sound(isa := s.choose())\n"
        "example, plan = next(s.planned_examples(s.KERNELS[0], isa))\n"
        "assert example.is_answered_by(plan.run(example.feeds, None))\n"
        "stats = s.kernel(s.work, isa.name).stats\n"
        "assert stats.cache_hits and not stats.cache_misses\n"
        "print(oct(s._record(isa).parents[1].stat().st_mode & 0o777))"
    )
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(script / "home"))
    variables = os.environ | homes | {"PYTHONPATH": str(package.parent), "TMPDIR": str(scratch)}
    said = subprocess.check_output([sys.executable, script], env=variables, text=True, timeout=300)
    assert said == "0o700\n" and not list(scratch.glob("halfbyte-*"))

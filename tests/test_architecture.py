"""Each worked example on the architecture page serves with no more than its line in a table."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import numpy as np
import onnx
import pytest
from models import noise, parsed, pictures, run, weights
from qdq import built, grid

import halfbyte
from halfbyte import targets, tasks
from halfbyte.cli import main
from halfbyte.recipes import auto


def source(heading):
    page = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    return re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.S)[1]


def example(heading):
    module = ModuleType("example")
    exec(source(heading), vars(module))
    return module


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def call(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert not stop.value.code
        return capsys.readouterr().out

    return call


def test_a_task(command, monkeypatch):
    monkeypatch.setattr(tasks, "TASKS", (example("A task").Mask, *tasks.TASKS))
    text = """g (float[N,3,8,8] x) => (float[N,1,8,8] y) {
        a = Conv(x, u)  b = Relu(a)  c = Conv(b, v)  d = Relu(c)  y = Conv(d, w) }"""
    shapes = {"u": (8, 3, 1, 1), "v": (8, 8, 1, 1), "w": (1, 8, 1, 1)}
    model = parsed(text, **{name: weights(*shape) for name, shape in shapes.items()})
    onnx.save(model, "float.onnx")
    np.save("data.npy", noise(32, 3, 8, 8))
    np.save("eval.npy", unseen := noise(32, 3, 8, 8, seed=1))
    given = "float.onnx --data data.npy"
    line = f"quantize {given} --eval-data eval.npy --max-drop 20 --report r.html -o q.onnx --json"
    drop = json.loads(command(line))["drop"]
    flipped = (run(onnx.load("q.onnx"), unseen) > 0) != (run(model, unseen) > 0)
    assert 0 < drop["points"] == pytest.approx(100 * flipped.mean())
    assert "points of mask agreement" in Path("r.html").read_text()
    assert "points of mask agreement" in command(f"sensitivity {given}")


def test_a_stage(residual, quantized, monkeypatch):
    stages, added = auto.stages, example("A stage").spare_input
    monkeypatch.setattr(auto, "stages", lambda *x: [stages(*x)[0], added, *stages(*x)[1:]])
    spared = halfbyte.quantize(residual, pictures(96), samples=64)
    first = next(iter(spared.layers))
    assert quantized.layers[first].integer and not spared.layers[first].integer
    assert "its input was spared" in spared.findings["left_float"][first]


def test_a_target(command, quantized, monkeypatch):
    monkeypatch.setitem(targets.TARGETS, ".npz", example("A target"))
    quantized.save("q.onnx")
    assert command("export q.onnx -o q.npz").endswith(", NumPy arrays\n")
    with np.load("q.npz") as arrays:
        for name, layer in quantized.layers.items():
            np.testing.assert_array_equal(arrays[f"{name}.codes"], layer.codes)


def test_a_kernel(tmp_path):
    """The table is compiled as a whole, so this edits a copy of the package."""
    package, caches = Path(halfbyte.__file__).parent, shutil.ignore_patterns("__pycache__")
    kernels = shutil.copytree(package, tmp_path / "halfbyte", ignore=caches) / "engine/kernels"
    (kernels / "maximum.py").write_text(source("A kernel"))
    table = (kernels / "__init__.py").read_text()
    entry = "from . import maximum\n\nKERNELS = (maximum.Maximum(),"
    (kernels / "__init__.py").write_text(re.sub(r"KERNELS: .* = \(", entry, table))
    grids = dict.fromkeys("aby", grid(0.02, 128))
    model = built("b = LeakyRelu<alpha = -2.0>(a)  y = Max(a, b)", grids)
    onnx.save(model, tmp_path / "q.onnx")
    np.save(tmp_path / "x.npy", x := noise(2, 19, 3, 5))
    script = """if True:
        import halfbyte, numpy
        engine, feeds = halfbyte.Engine("q.onnx", 1, everywhere=True), {"x": numpy.load("x.npy")}
        numpy.save("y.npy", engine.run(None, feeds)[0])
        print([step.kernel for step in engine.profile(feeds, 1)])"""
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}, "text": True}
    assert "'maximum'" in subprocess.check_output([sys.executable, "-c", script], **options)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), run(model, x), atol=1e-6)

"""The examples in the docs and under examples/ run."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from models import Residual, exported, pictures, settled
from PIL import Image

from halfbyte.cli import main

ROOT = Path(__file__).parents[1]


def test_the_examples_in_the_docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module, x = settled(Residual), torch.from_numpy(pictures(48))
    module.head[2].bias.detach()[0] += 1  # An untrained model's classes are all but tied.
    onnx.save(exported(module), "model.onnx")
    for seed, folder in enumerate(map(Path, ("photos", "validation"))):
        folder.mkdir()
        for index, picture in enumerate((pictures(24, seed) * 60 + 128).clip(0, 255)):
            Image.fromarray(picture.transpose(1, 2, 0).astype("u1")).save(folder / f"{index}.jpg")
    loader = torch.utils.data.DataLoader(list(zip(x, module(x).argmax(1), strict=True)), 16)
    count = 0
    for page in ("docs/guide.md", "README.md", "docs/engine.md", "docs/methods.md"):
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S):
            if language == "python":
                exec(block, {"module": module, "loader": loader})
                count += 1
            for line in re.findall(r"^halfbyte (?!.*timm/)(.*)", block, re.M):
                with pytest.raises(SystemExit) as stop:
                    main(shlex.split(line, comments=True))
                assert not stop.value.code, line
                count += 1
    assert count >= 16


def test_the_detection_metric_scores_known_boxes(tmp_path):
    metric = runpy.run_path(f"{ROOT}/examples/detection.py")["mean_precision"]
    (tmp_path / "eval_boxes").mkdir()
    (tmp_path / "eval_boxes/a.txt").write_text("3 0.25 0.5 0.5 0.5\n7 0.8 0.8 0.1 0.1\n")
    output = np.zeros((1, 85, 4, 4), "f4")
    output[0, [0, 5 + 3], 2, 1] = 1  # Finds the first box, and misses the second.
    truth = type("Truth", (), {"names": [str(tmp_path / "eval/a.jpg")]})
    assert metric([output], truth) == pytest.approx(50)


def test_the_autoencoder_keeps_its_f1(tmp_path, capsys):
    (tmp_path / "valve").mkdir()
    table = np.random.default_rng(0).normal(size=(560, 11))
    table[:, 9] = np.arange(560) >= 480
    table[480:, 1:9] += 30
    np.savetxt(tmp_path / "valve/0.csv", table, delimiter=";", header="titles")
    runpy.run_path(f"{ROOT}/examples/anomaly.py")["main"](tmp_path)
    pairs = re.findall(r"F1 (\S+) \(float (\S+)\)", capsys.readouterr().out)
    assert len(pairs) == 6 and all(abs(float(a) - float(b)) < 2 < 90 < float(b) for a, b in pairs)

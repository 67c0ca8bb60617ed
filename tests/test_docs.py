"""The examples in the docs and under examples/ run, and the files they write are sound."""

import re
import runpy
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
import squares
import torch
from models import Residual, error, exported, pictures, run, settled
from PIL import Image

import halfbyte
from halfbyte.cli import main

ROOT = Path(__file__).parents[1]


def tinted(count, seed):
    """Return pictures in -1..1, and as their labels the colour that each is tinted with."""
    labels = np.arange(count) % 3
    tints = np.eye(3, dtype="f4")[labels, :, None, None] - 0.5
    return (0.1 * pictures(count, seed) + tints).clip(-1, 1), labels


def tint_classifier():
    """Return a network whose last layer is fitted to tell the tints apart by a wide margin."""
    module, (x, labels) = settled(Residual), tinted(96, seed=3)
    last, module.head[2] = module.head[2], torch.nn.Identity()
    with torch.no_grad():
        features, scores = module(torch.from_numpy(x)), 8 * torch.eye(10)[labels]
        ridge = features.T @ features + torch.eye(32)
        last.weight[:], last.bias[:] = torch.linalg.solve(ridge, features.T @ scores).T, 0
    module.head[2] = last
    return module.eval()


def save_detector_and_its_data():
    onnx.save(squares.detector(), "yolo.onnx")
    for folder in ("street", "dataset/images", "dataset/labels"):
        Path(folder).mkdir(parents=True)
    for index, (picture, truth) in enumerate(squares.scenes(32)):
        picture.save(f"street/{index}.jpg" if index < 16 else f"dataset/images/{index}.png")
        x, y = (truth["boxes"][0, :2] + 4) / 64
        if index >= 16:
            Path(f"dataset/labels/{index}.txt").write_text(f"{index % 2} {x} {y} 0.125 0.125")


def examples():
    """Yield the language and text of each Python block and each command that needs no download."""
    for page in ("docs/guide.md", "README.md", "docs/engine.md", "docs/methods.md"):
        for language, block in re.findall(r"```(\w+)\n(.*?)```", (ROOT / page).read_text(), re.S):
            if language == "python":
                yield language, block
            yield from (("sh", x) for x in re.findall(r"^halfbyte (?!.*timm/)(.*)", block, re.M))


def test_the_examples_in_the_docs(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    module, (unseen, labels) = tint_classifier(), tinted(48, seed=4)
    onnx.save(model := exported(module), "model.onnx")
    for seed, folder in enumerate(map(Path, ("photos", "validation"))):
        folder.mkdir()
        for index, picture in enumerate((tinted(24, seed)[0] + 1) * 127.5):
            Image.fromarray(picture.transpose(1, 2, 0).astype("u1")).save(folder / f"{index}.jpg")
    save_detector_and_its_data()
    loader = torch.utils.data.DataLoader(list(zip(*tinted(48, seed=2), strict=True)), 16)
    found = list(examples())
    assert len(found) >= 16
    for language, text in found:
        written = [Path(x) for x in re.findall(r'(?: -o | --report |\.save\(")([\w.-]+)', text)]
        for file in written:  # Several examples write the same file.
            file.unlink(missing_ok=True)
        if language == "python":
            exec(text, {"module": module, "loader": loader})
        else:
            with pytest.raises(SystemExit) as stop:
                main(shlex.split(text, comments=True))
            assert not stop.value.code, text
        printed = capsys.readouterr().out
        assert printed or (language == "python" and "print(" not in text), text
        for file in written:
            assert file.stat().st_size, text
            if file.name == "detector.onnx":
                assert halfbyte.evaluate(file, "dataset").metric > 90, text
            elif file.suffix == ".onnx":
                assert (run(onnx.load(file), unseen).argmax(1) == labels).all(), text
                assert 0 < error(onnx.load(file), model, unseen) < 0.005, text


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

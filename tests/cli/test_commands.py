import contextlib
import json
import signal
import subprocess
import sys
import time
from importlib.metadata import version

import numpy as np
import pytest
from models import pictures, run
from PIL import Image

from halfbyte.cli import main


@pytest.fixture
def halfbyte(model_file, monkeypatch, capsys):
    """Run the command in a folder that holds float.onnx, data.npy and photos/."""
    monkeypatch.chdir(model_file.parent)
    np.save("data.npy", pictures(40))
    (model_file.parent / "photos").mkdir()
    for index, picture in enumerate((pictures(40, side=20) * 50 + 128).clip(0, 255)):
        Image.fromarray(picture.transpose(1, 2, 0).astype(np.uint8)).save(f"photos/{index}.jpg")

    def call(line):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        return stop.value.code or 0, *capsys.readouterr()

    return call


def test_the_verbs_work_together(halfbyte, tmp_path):
    status, out, _ = halfbyte(
        "quantize float.onnx --data photos --mean .5 --std 64/255 -o q.onnx --json"
    )
    summary = json.loads(out)
    assert (status, summary["bytes"]) == (0, (tmp_path / "q.onnx").stat().st_size)
    assert summary["real_samples"] + summary["distance"]["samples"] == 40
    # The file remembers its preprocessing.
    scores = json.loads(halfbyte("evaluate q.onnx --data photos --reference float.onnx --json")[1])
    assert scores["samples"] == 40 and scores["snr_db"] > 20
    assert "8 of 8 layers run on integer kernels" in halfbyte("inspect q.onnx")[1]
    assert "opset 13" in halfbyte("export q.onnx -o int8.onnx")[1]
    assert (
        "x smaller" in halfbyte("quantize float.onnx --data data.npy -o q.onnx --method nearest")[1]
    )


def test_help_and_version(halfbyte):
    assert halfbyte("") == halfbyte("-h") and "halfbyte run r18.onnx" in halfbyte("")[1]
    assert halfbyte("--version")[:2] == (0, f"halfbyte {version('halfbyte')}\n")


def test_sensitivity_evolve_and_a_metric_from_a_file(halfbyte, tmp_path):
    (tmp_path / "own.py").write_text(
        "def score(y, truth): return -abs(y[0] - truth.reference[0]).mean()"
    )
    table = halfbyte("sensitivity float.onnx --data data.npy --metric own:score")[1]
    assert table.count("±") == 8 and "by metric on 40 samples" in table
    halfbyte("quantize float.onnx --data data.npy -o q.onnx --method nearest --scales tensor")
    status, out, _ = halfbyte("evolve q.onnx --reference float.onnx --data data.npy -o e.onnx")
    assert status == 0 and "On 8 held-back samples" in out
    assert not list(tmp_path.glob("*checkpoint"))
    line = "--data data.npy --reference float.onnx --metric own.py:score --json"
    before, after = (json.loads(halfbyte(f"evaluate {x}.onnx {line}")[1]) for x in "qe")
    assert before["metric"] < after["metric"] < after["reference_metric"] == 0
    out = halfbyte("quantize float.onnx --data data.npy -o q.onnx --samples 20 --max-drop 6")[1]
    assert "(95% interval, 20 samples)" in out and "reaches past --max-drop" in out


def test_ctrl_c_writes_the_best_so_far_and_the_same_command_resumes(halfbyte, tmp_path, caplog):
    halfbyte("quantize float.onnx --data data.npy -o q.onnx --method nearest")
    line = "evolve q.onnx --reference float.onnx --data data.npy -o e.onnx --fitness model --time"
    with subprocess.Popen(
        [sys.executable, "-m", "halfbyte", *line.split(), "120"],
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # Shells may ignore it.
    ) as process:
        while process.poll() is None and not list(tmp_path.glob("e.onnx*checkpoint")):
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        assert b"when interrupted" in process.communicate()[0]
    assert process.returncode == 130 and halfbyte("inspect e.onnx")[0] == 0
    assert halfbyte(f"{line} 0.1")[0] == 0 and "Resuming after step" in caplog.text


def test_run_and_bench(halfbyte, quantized):
    quantized.save("q.onnx")
    wanted = run(quantized, np.load("data.npy"))
    rows = json.loads(halfbyte("run q.onnx data.npy photos/3.jpg --mean 0 --top 2 --json")[1])
    *arrays, photo = rows["results"]
    assert [row["classes"][0] for row in arrays] == wanted.argmax(1).tolist()
    assert photo["input"] == "photos/3.jpg" and len(photo["probabilities"]) == 2
    halfbyte("run q.onnx data.npy -o out.npz")
    np.testing.assert_allclose(np.load("out.npz")["output"], wanted, atol=0.02 * wanted.std())
    assert "also an input" in halfbyte("run q.onnx data.npy -o data.npy")[2]
    out = halfbyte("bench q.onnx --layers --batch 3 --seconds 0.1")[1]
    assert "3x3x16x16" in out and "halfbyte's time" in out
    assert "convert or reshape" in halfbyte("bench q.onnx --size 32")[2]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("missing.onnx", "No such file"),
        ("cut.onnx", "cut short"),
        ("data.npy", "not an ONNX model"),
        ("empty.onnx", "not an ONNX model"),
        ("weights.pt", "checkpoint"),
        ("timm/no_such_model", "cannot get timm/no_such_model"),
        ("float.onnx", "input range is not known"),
        ("float.onnx --data photos", "input range is not known"),
        ("float.onnx --data nowhere", "does not exist"),
        ("float.onnx --data empty", "holds no images"),
        ("float.onnx --data broken --mean 0", "broken/a.jpg"),
        ("float.onnx --data shape.npy", "[3, 9, 9]"),
        ("float.onnx --data nan.npy", "NaN"),
        ("float.onnx --data cut.npy", "not a whole .npy"),
        ("float.onnx --data none.npy", "no samples"),
        ("float.onnx --weights 9", "2 to 8"),
        ("float.onnx --weights four", "--weights"),
        ("float.onnx --activations 1", "2 to 8"),
        ("float.onnx --samples 0", "--samples"),
        ("float.onnx --method best", "auto, aciq, nearest"),
        ("float.onnx --scales row", "channel, tensor, fixed-point"),
        ("float.onnx --max-size nan", "--max-size"),
        ("float.onnx --max-size 4GHz", "256kB"),
        ("float.onnx --data data.npy --max-size 2KiB", "--max-size 0.002048 cannot"),
        ("float.onnx --mean 0.4 0.5 0.6", "with commas"),
        ("resnet18", "timm/resnet18"),
        ("float.onnx --max-drop 1", "real samples"),
        ("float.onnx --mean 127.5", "divide"),
        ("float.onnx --std 1/0", "--std"),
        ("float.onnx --keep body", "PATTERN=BITS"),
        ("float.onnx --data data.npy --keep nothing=8", "matches no layer"),
        ("float.onnx --data data.npy --device abacus", "--device"),
        ("float.onnx -o nowhere/out.onnx", "cannot write"),
        ("float.onnx -o photos", "not a regular file"),
        ("float.onnx -o float.onnx", "also an input"),
    ],
)
def test_bad_input_gets_one_line_and_loses_nothing(halfbyte, tmp_path, arguments, cause):
    np.save("shape.npy", pictures(2, side=9))
    np.save("nan.npy", pictures(2) * np.nan)
    np.save("none.npy", pictures(2)[:0])
    for folder in ("empty", "broken"):
        (tmp_path / folder).mkdir()
    for name, content in {
        "out.onnx": b"precious",
        "empty.onnx": b"",
        "broken/a.jpg": b"text",
        "cut.onnx": (tmp_path / "float.onnx").read_bytes()[:5000],
        "cut.npy": (tmp_path / "data.npy").read_bytes()[:5000],
    }.items():
        (tmp_path / name).write_bytes(content)
    before = {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()}
    status, out, err = halfbyte(f"quantize -o out.onnx {arguments}")
    assert status != 0 and not out
    assert err.count("\n") == 1 and cause in err
    assert {path: path.read_bytes() for path in tmp_path.iterdir() if path.is_file()} == before


@pytest.mark.parametrize("victim", ["photos/3.jpg", "photos/labels.txt", "own.py", "linked.jpg"])
@pytest.mark.parametrize(
    "line",
    [
        "quantize float.onnx --max-drop 9 -o",
        "quantize float.onnx -o q.onnx --report",
        "evolve q.onnx --reference float.onnx -o",
        "evolve q.onnx --reference float.onnx -o e.onnx --report",
        "sensitivity float.onnx --report",
    ],
)
def test_no_output_replaces_a_sample_its_labels_or_the_metric(
    halfbyte, quantized, tmp_path, line, victim
):
    quantized.save("q.onnx")
    (tmp_path / "own.py").write_text("def score(y, truth): return 0")
    (tmp_path / "photos/labels.txt").write_text("".join(f"{k}.jpg 0\n" for k in range(40)))
    (tmp_path / "photos/0.jpg").symlink_to(
        (tmp_path / "photos/0.jpg").rename("linked.jpg").resolve()
    )
    before = (tmp_path / victim).read_bytes()
    status, _, err = halfbyte(f"{line} {victim} --data photos --mean 0 --metric own.py:score")
    assert (status, (tmp_path / victim).read_bytes()) == (1, before) and "also an input" in err


def test_a_failed_report_keeps_the_model(halfbyte, tmp_path, caplog):
    (tmp_path / "own.py").write_text("def score(y, truth): return 1 / 0")
    line = "quantize float.onnx --data data.npy -o q.onnx --report q.html --metric own.py:score"
    assert halfbyte(line)[0] == 1 and "report was not written" in caplog.text
    assert halfbyte("inspect q.onnx")[0] == 0


def test_a_full_temporary_folder_is_not_blamed_on_the_model(halfbyte, monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryDirectory", lambda: contextlib.nullcontext("nowhere"))
    assert "set TMPDIR" in halfbyte("inspect float.onnx")[2]


def test_class_folders_that_do_not_match_give_no_accuracy(halfbyte, tmp_path):
    for name in ("cat", "dog"):
        (tmp_path / "pets" / name).mkdir(parents=True)
        Image.new("RGB", (16, 16)).save(tmp_path / "pets" / name / "a.png")
    status, _, err = halfbyte("evaluate float.onnx --data pets --mean 0")
    assert status == 1 and "2 class folders do not match the model's 10" in err


def test_the_base_install_needs_no_torch(halfbyte, quantized):
    quantized.save("q.onnx")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'timm', 'onnxscript']));"
        "from halfbyte.cli import main; main()"
    )

    def bare(line):
        return subprocess.run(
            [sys.executable, "-c", script, *line.split()], capture_output=True, text=True
        )

    for line in (
        "inspect q.onnx",
        "run q.onnx data.npy",
        "export q.onnx -o e.onnx",
        "evaluate q.onnx --data data.npy --reference float.onnx",
    ):
        assert bare(line).returncode == 0
    refusal = bare("quantize float.onnx --data data.npy -o r.onnx").stderr
    assert f'{sys.executable} -m pip install "halfbyte[quantize]==' in refusal

import base64
import html
import io
import re

import numpy as np
import onnx
import pytest
import squares
from models import noise, parsed, pictures, run, weights
from PIL import Image
from squares import PIXELS

import halfbyte
from halfbyte.format.sizes import byte_counts
from halfbyte.report import verdict
from halfbyte.report.drawing import colour

SCENES = squares.scenes(12)
IMAGES = [image for image, _ in SCENES]


@pytest.fixture
def report(tmp_path, monkeypatch):
    """Return a model, quantized by rounding, and the sections of its page by their last word."""
    for chart in ("sensitivity", "bits", "clipping"):  # They take most of a page's time.
        monkeypatch.setattr(f"halfbyte.report.charts.{chart}", lambda *_: "")

    def make(model, data, **options):
        options = {"method": "nearest", "eval_data": data, "allow_collapse": True} | options
        result = halfbyte.quantize(model, data, report=tmp_path / "r.html", **options)
        assert "report_error" not in result.findings
        parts = re.split(r"<h2>.*?(\w+)\??</h2>", (tmp_path / "r.html").read_text())
        return result, dict(zip(parts[1::2], parts[2::2], strict=True))

    return make


def table(section):
    rows = (re.findall("<td.*?>(.*?)</td>", x, re.S) for x in section.split("<tr")[1:])
    return {row[0]: row[1:] for row in rows if row}


def images(section):
    found = re.findall(r'alt="([^"]*)" src="data:image/\w+;base64,([^"]*)', section)
    return [(title, Image.open(io.BytesIO(base64.b64decode(text)))) for title, text in found]


def test_the_verdict_and_the_worst_samples_match_what_the_files_do(report, residual):
    data = pictures(24)
    labels = run(residual, data).argmax(1)
    result, page = report(residual, (data, labels), weights=2)
    int8 = halfbyte.quantize(residual, data, eval_data=data, method="nearest", weights=8)
    rows = table(page["this"])
    assert rows["Float"][:2] == ["100.00", "–"]
    for title, model in (("Plain int8", int8), ("This file", result)):
        right = 100 * (run(model, data).argmax(1) == labels).mean()
        assert rows[title][0] == f"{right:.2f}"
        assert float(rows[title][1].split()[0]) == pytest.approx(100 - right, abs=0.01)
        assert float(rows[title][2].split()[0]) == pytest.approx(len(model.content) / 1e3, abs=0.4)
    p, q = (
        y - np.log(np.exp(y).sum(1))[:, None] for y in (run(x, data) for x in (residual, result))
    )
    worst = np.argsort(-(np.exp(p) * (p - q)).sum(1))[:4]
    assert re.findall(r"<h3>Sample (\d+)", page["worst"]) == list(map(str, worst))
    assert f"<b>Labels</b><br>{labels[worst[0]]}<" in page["worst"].split("<h3>")[1]
    counts = [int(row[0].replace(",", "")) for row in table(page["bytes"]).values()]
    assert sum(counts[:-1]) == counts[-1] == len(result.content)


def test_boxes_are_drawn_beside_their_labels(report):
    _, page = report(squares.detector("['<b>red', 'green']"), SCENES, **PIXELS)
    assert "points of mAP," in page["this"] and "do not subtract" not in page["this"]
    assert "holds pictures of your samples" in page["worst"]
    truth = SCENES[int(re.search(r"<h3>Sample (\d+)", page["worst"])[1])][1]
    left, top, _, bottom = truth["boxes"][0] * 400 / 64
    drawn = images(page["worst"])
    assert [title for title, _ in drawn] == ["Float", "This file", "Labels"] * 4
    for _, image in drawn[:3]:  # JPEG blurs the left edge's colour.
        edge = np.asarray(image)[int(0.3 * top + 0.7 * bottom), max(int(left) - 3, 0) :][:8]
        wanted = Image.new("RGB", (1, 1), colour(truth["labels"][0])).convert("L").getpixel((0, 0))
        assert np.abs(edge @ [0.299, 0.587, 0.114] - wanted).min() < 12


def test_without_labels_a_detectors_drop_is_called_an_estimate(report):
    _, page = report(squares.detector(), IMAGES, **PIXELS)
    assert "do not subtract" in page["this"] and table(page["this"])["Float"][0] == "–"


def test_masks_and_restored_pictures(report):
    masks = [(x, 1 * (np.asarray(x)[..., 0] == 255)) for x in IMAGES]
    _, page = report(squares.segmenter(), masks, **PIXELS)
    assert "<th>mIoU</th>" in page["this"] and ": 0 (98.4%), " in page["worst"]
    assert [title for title, _ in images(page["worst"])[:3]] == ["Float", "This file", "Labels"]
    _, page = report(squares.enlarger(), IMAGES, **PIXELS)
    theirs, ours, change = (np.asarray(x, int) for _, x in images(page["worst"])[:3])
    assert "dB of PSNR" in page["this"] and (8 * abs(ours - theirs) == change).all()


def test_other_outputs_get_a_table_and_int8_may_fail(report, monkeypatch):
    def refuse(*_):
        raise halfbyte.HalfbyteError("no <room>")

    monkeypatch.setattr(verdict, "_plain_int8", refuse)
    text = "g (float[N,4,9] x) => (float[N,2,9] y) { a = Conv(x, u)  b = Relu(a)  y = Conv(b, v) }"
    model, data = parsed(text, u=weights(8, 4, 1), v=weights(2, 8, 1)), noise(12, 4, 9)
    result, page = report(model, data)
    assert html.unescape(table(page["this"])["Plain int8"][0]) == "could not be made: no <room>"
    assert "no known metric" in page["this"] and "<img" not in page["worst"]
    first = page["worst"].split("<h3>Sample ")[1]
    theirs, ours = (run(x, data)[int(first.split()[0])] for x in (model, result))
    place = np.unravel_index(abs(ours - theirs).argmax(), ours.shape)
    wanted = "{}, {}".format(*place), [f"{x[place]:.4g}" for x in (theirs, ours)]
    assert next(iter(table(first).items())) == wanted


@pytest.mark.parametrize("options", [{}, {"activations": 32}, {"keep": {"body": 32}}])
def test_bytes_are_those_of_the_records(residual, options):
    result = halfbyte.quantize(residual, pictures(8), method="nearest", **options)
    counts, layers = byte_counts(result.to_onnx()), result.layers.values()
    floats = 2 * 16 * 16 * 9 * 4 if "keep" in options else 0
    assert counts["weights"] == sum(x.weight_bytes for x in layers) + floats
    halves = (x for x in result.to_onnx().graph.initializer if x.data_type == x.FLOAT16)
    saved = sum(len(x.raw_data) for x in halves)
    stored = sum(x.scale.nbytes + x.bias.nbytes for x in layers) - saved
    assert stored <= counts["scales and biases"] < stored + 300 and counts["other constants"] < 50
    assert min(counts.values()) >= 0 and sum(counts.values()) == len(result.content)


def test_bytes_of_a_float_file():
    model = squares.detector("['a', 'b']")
    head = model.graph.initializer.pop(1)
    model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [head.name], value=head))
    wanted = [4 * (2 * 3 * 64 + 7 * 2), 4 * 7, 8 * 3 + 4 * (7 + 64 * 7)]
    assert list(byte_counts(model).values())[:3] == wanted

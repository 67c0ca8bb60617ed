import json
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import onnx
import pytest
import squares
from models import parsed
from PIL import Image
from squares import GREEN, PIXELS, RED, picture

import halfbyte
from halfbyte.cli import main
from halfbyte.format.inspection import class_names
from halfbyte.report.drawing import colour

# Letterboxing takes this to a quarter, and moves it down by 16: each square then fills one cell.
WIDE = picture((256, 128), (RED, (32, 64, 64, 96)), (GREEN, (192, 0, 224, 32)))


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run a model in a folder that holds wide.png, and return what is printed."""
    monkeypatch.chdir(tmp_path)
    WIDE.save("wide.png")

    def call(model, line, status=0):
        onnx.save(model, "m.onnx")
        with pytest.raises(SystemExit) as stop:
            main(f"run m.onnx --mean 0 --std 1 --threads 1 {line}".split())
        out, error = capsys.readouterr()
        assert (stop.value.code or 0) == status, error
        if status:
            assert error.count("\n") == 1 and not out
            return error
        return json.loads(out) if "--json" in line else out

    return call


def remembering(model, **notes):
    model.metadata_props.add(key="halfbyte", value=json.dumps({"format": 1, **notes}))
    return model


def test_boxes_are_in_the_pictures_own_pixels(run):
    data = [image for image, _ in squares.scenes(12)]
    model = squares.detector("{0: 'red\\x1b[2J', 1: 'green'}")
    model = halfbyte.quantize(model, data, method="nearest", letterbox=True, **PIXELS).to_onnx()
    assert run(model, "wide.png").splitlines()[0] == "wide.png: 2 boxes"
    assert re.search(r"\n  0 red\\x1b\[2J \(9\d\.\d%\) at 32, 64, 64, 96\n", run(model, "wide.png"))
    red, green = run(model, "wide.png --json")["results"][0]["boxes"]
    assert (red["class"], green["class"], green["name"]) == (0, 1, "green")
    wanted = [[32, 64, 64, 96], [192, 0, 224, 32]]
    np.testing.assert_allclose([red["corners"], green["corners"]], wanted, atol=1.5)


def test_min_score(run):
    picture((64, 64), (RED, (8, 8, 16, 16)), (GREEN, (32, 8, 40, 16))).save("two.png")
    assert run(squares.detector(), "two.png --min-score 0.87").splitlines() == [
        "two.png: 2 boxes",
        "  0 (98.2%) at 8, 8, 16, 16",  # The sigmoid of 4.
        "  1 (88.1%) at 32, 8, 40, 16",
    ]
    assert run(squares.detector(), "two.png --min-score 0.89").startswith("two.png: 1 box\n")


def test_a_list_of_boxes_may_be_empty(run):
    picture((64, 64)).save("bare.png")
    model = remembering(squares.listing_detector(), task="detect")
    rows = run(model, "bare.png wide.png bare.png --letterbox --json")["results"]
    assert [[box["class"] for box in row["boxes"]] for row in rows] == [[], [0, 1], []]


def test_boxes_are_drawn_where_they_are(run):
    assert "1 picture" in run(squares.detector(), "wide.png --letterbox -o out.png")
    drawn = Image.open("out.png")
    assert drawn.size == WIDE.size and drawn.getpixel((48, 80)) == RED
    assert [drawn.getpixel(x) for x in ((32, 80), (208, 32))] == [colour(0), colour(1)]
    run(squares.detector(), "wide.png --letterbox -o out.JPG")
    assert Image.open("out.JPG").format == "JPEG"


def test_masks_leave_the_padding_out(run):
    row = run(squares.segmenter(), "wide.png --letterbox --json")["results"][0]
    assert row["classes"] == [0, 1, 2] and row["shares"] == [30 / 32, 1 / 32, 1 / 32]
    assert run(squares.segmenter(), "wide.png --letterbox").startswith("wide.png: 0 (93.8%), 1 (")
    run(squares.segmenter(), "wide.png --letterbox -o out.png")
    tinted = (np.asarray(Image.open("out.png")) != np.asarray(WIDE)).any(2)
    assert (tinted == (np.asarray(WIDE)[..., 2] == 0)).all()


def test_a_restored_picture_has_its_colours_and_no_padding(run):
    run(squares.enlarger(), "wide.png --bgr --letterbox --resize 256 -o out.png")
    wanted = np.asarray(WIDE).repeat(2, 0).repeat(2, 1)
    np.testing.assert_array_equal(Image.open("out.png"), wanted)
    assert "give -o OUT.png" in run(squares.enlarger(), "wide.png", 1)


@pytest.mark.parametrize(
    ("levels", "greys"), [("--mean 0.5 --std 0.5", (150, 240)), ("--std 1/255", (1, 3))]
)
def test_a_bright_or_dark_picture_keeps_the_inputs_range(run, levels, greys):
    given = picture((32, 32), ((greys[0],) * 3, (0, 0, 16, 16)), background=(greys[1],) * 3)
    given.save("grey.png")
    run(squares.enlarger(), f"grey.png {levels} -o out.png")
    np.testing.assert_array_equal(np.asarray(Image.open("out.png"))[::2, ::2], given)


def test_vectors(run):
    picture((64, 64), background=RED).save("red.png")

    def row(model, options=""):
        return run(model, f"red.png --json {options}")["results"][0]

    logits = [[2, 0, 0], [0, 0, 0]]
    chances = pytest.approx([0.8808, 0.5], abs=1e-4)
    assert row(squares.pooled(logits, "Sigmoid"))["probabilities"] == chances
    several = remembering(squares.pooled(logits), task="classify", metric=["F1", 90, 91])
    assert row(several)["probabilities"] == chances
    one = row(squares.pooled(logits[:1]), "--task classify")
    assert one["classes"] == [1, 0] and one["probabilities"][0] == pytest.approx(0.8808, abs=1e-4)
    assert "give -o OUT.npz" in run(squares.pooled(logits[:1]), "red.png", 1)

    matrix = np.linspace([-1, 0, 0], [1, 0, 0], 128)  # It could be an embedding.
    assert row(squares.pooled(matrix), "--top 2").keys() == {"input", "classes", "probabilities"}
    assert row(squares.pooled(matrix), "--top 2")["classes"] == [127, 126]
    embedder = remembering(squares.pooled(matrix), task="embed")
    np.testing.assert_allclose(row(embedder)["values"], matrix[:, 0], atol=1e-4)
    assert run(embedder, "red.png").endswith(", ... (128 values)\n")
    assert len(row(squares.pooled(matrix, "LpNormalization"))["values"]) == 128


def test_classes_with_no_batch_axis_or_beside_another_output(run, caplog):
    picture((8, 8), background=GREEN).save("green.png")
    doubled = 2 * np.eye(3)[..., None, None]
    body = "{ a = Conv(x, w)  b = GlobalAveragePool(a)  c = Squeeze(b)  y = Softmax(c) }"
    for outputs in ("float[3] y", "float[1,3,1,1] b, float[3] y"):
        model = parsed(f"g (float[1,3,8,8] x) => ({outputs}) {body}", w=doubled)
        assert run(model, "green.png green.png --top 1") == "green.png: 1 (78.7%)\n" * 2
    assert caplog.messages == ["Showing only output y; give -o OUT.npz to save them all."]


def test_a_folder_gets_a_picture_for_each_sample(run):
    for name in ("a/x.png", "a/x.bmp", "a/x-2.png", "a/b/X.jpg"):
        Path(name).parent.mkdir(exist_ok=True)
        WIDE.save(name)
    np.save("rows.npy", np.zeros((2, 3, 64, 64), "f4"))
    assert run(squares.detector(), "a rows.npy -o new/out/ --json")["samples"] == 6
    names = {path.name for path in Path("new/out").iterdir()}
    assert names == {"X.jpg", "x-2.png", "x-3.png", "x-4.png", "rows-0.png", "rows-1.png"}


@pytest.mark.parametrize(
    "line, words",
    [
        ("wide.png -o wide.png", "also an input"),
        ("wide.png -o ./", "among the input pictures"),
        (". -o out/", "among the input pictures"),
        ("wide.png -o m.onnx/", "not a folder"),
        ("wide.png -o links", "also an input"),
        ("wide.png wide.png -o out.png", "give -o FOLDER/"),
        ("wide.png -o out.txt", ".png or .jpg"),
        ("wide.png --min-score 25", "give 0 to 1"),
        ("wide.png --task boxes", "give one of"),
        ("wide.png --task regress -o out/", "can be drawn"),
    ],
)
def test_a_refusal_writes_nothing(run, line, words):
    Path("links").mkdir()
    Path("links/wide.png").symlink_to(Path("wide.png").absolute())
    before = Path("wide.png").read_bytes()
    assert words in run(squares.detector(), line, 1)
    assert Path("wide.png").read_bytes() == before and not list(Path().glob("out*"))


def test_a_bad_picture_leaves_no_half_of_a_json(run):
    Path("bad.png").write_text("no picture")
    assert "bad.png" in run(squares.detector(), f"{'wide.png ' * 6} bad.png --json", 1)


def test_printing_holds_only_a_few_samples(run):
    def peak(count):
        tracemalloc.start()
        try:
            run(squares.segmenter(), f"{'wide.png ' * count} --letterbox --json")
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)
    assert peak(80) - peak(10) < 500_000  # Each sample's input and output take 100 kB.


def test_drawing_needs_only_the_base_install(run):
    onnx.save(squares.detector(), "m.onnx")
    script = (
        "import sys; sys.modules.update(dict.fromkeys(['torch', 'jinja2', 'matplotlib']));"
        "from halfbyte.cli import main; main()"
    )
    line = "run m.onnx wide.png --mean 0 --letterbox -o out.png"
    subprocess.run([sys.executable, "-c", script, *line.split()], check=True)
    assert Image.open("out.png").getpixel((32, 80)) == colour(0)


@pytest.mark.parametrize(
    "text, wanted",
    [
        ("{0: 'cat', 2: 'dog'}", {0: "cat", 2: "dog"}),
        ("['cat', 'dog']", {0: "cat", 1: "dog"}),
        ("cat, dog", {}),
        ("{0: str(1)}", {}),
        ("7", {}),
        pytest.param("[" * 5000, {}, id="deep"),
        pytest.param(str(["cat"] * 100_000), {}, id="long"),
    ],
)
def test_class_names_are_only_read(text, wanted):
    assert class_names(squares.detector(text)) == wanted

import base64
import html
import re
import shutil
import subprocess
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from models import pictures, run

import halfbyte
from halfbyte.cli import main

HOSTILE = "<script>document.title='run'</script>$x^$"
DATA = pictures(48)


@pytest.fixture(scope="module")
def pages(residual, tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("reports"), onnx.ModelProto()
    model.CopyFrom(residual)
    [node for node in model.graph.node if node.op_type == "Conv"][1].name = HOSTILE
    onnx.save(model, folder / "float.onnx")
    np.savez(folder / "data.npz", x=DATA, labels=run(model, DATA).argmax(1))
    common = f"--data {folder}/data.npz --samples 32 --report {folder}"
    for line in (
        f"quantize {folder}/float.onnx -o {folder}/q.onnx --method nearest {common}/quantize.html",
        f"evolve {folder}/q.onnx --reference {folder}/float.onnx -o {folder}/e.onnx "
        f"{common}/evolve.html",
    ):
        with pytest.raises(SystemExit) as stop:
            main(line.split())
        assert not stop.value.code
    halfbyte.sensitivity(model, DATA, weights=3, report=folder / "sensitivity.html")
    return folder


def test_the_page_answers_in_order_and_fetches_nothing(pages):
    page = (pages / "evolve.html").read_text()
    titles = [title.split()[-1] for title in re.findall("<h2>(.*?)</h2>", page)]
    assert titles == ["this?", "worst?", "bytes?", "hurt?", "go?", "clipped?", "go?", "it"]
    assert f"{(pages / 'e.onnx').stat().st_size / 1e3:.1f} kB" in page and "points of top-1" in page
    assert "<pre>halfbyte evolve " in page and "http" not in page.replace("http-equiv", "")
    call = "halfbyte.sensitivity(model=<ModelProto>, data=<ndarray>, weights=3, report="
    assert call in html.unescape((pages / "sensitivity.html").read_text())


@pytest.mark.parametrize("verb", ["quantize", "evolve", "sensitivity"])
def test_a_layers_name_stays_text(pages, verb):
    page = (pages / f"{verb}.html").read_text()
    assert "<script" not in page and HOSTILE in html.unescape(page)
    chart = base64.b64decode(re.search('xml;base64,([^"]*)', page)[1])
    assert HOSTILE in "".join(ElementTree.fromstring(chart).itertext())


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_in_a_browser(pages):
    options = "--headless --no-sandbox --disable-gpu --disable-background-networking --dump-dom"
    command = [
        "chromium",
        *options.split(),
        f"--user-data-dir={pages}/profile",
        (pages / "evolve.html").as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    assert "<title>halfbyte evolve</title>" in shown and "&lt;script&gt;" in shown
    assert shown.count("<img") == 4 + 4  # Charts and samples.


def test_a_report_changes_no_byte_and_overwrites_no_input(model_file):
    options = {"samples": 32, "activations": 32}
    reported = halfbyte.quantize(
        model_file, DATA, report=model_file.with_suffix(".html"), **options
    )
    assert reported == halfbyte.quantize(model_file, DATA, **options)
    with pytest.raises(halfbyte.HalfbyteError, match="also an input"):
        halfbyte.quantize(model_file, DATA, report=model_file)

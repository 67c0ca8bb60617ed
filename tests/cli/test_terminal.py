import errno
import logging
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import onnx
import pytest

import halfbyte
from halfbyte._support.errors import brief
from halfbyte._support.text import printable
from halfbyte.cli import display, main

NAME = "a\x1b[2J\x9b\u202e\n[/b]"
SHOWN = r"a\x1b[2J\x9b\u202e\n[/b]"


def called(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


def command(*arguments, environment=(), **streams):
    own = {k: v for k, v in os.environ.items() if k != "PYTHONUNBUFFERED"} | dict(environment)
    line = [sys.executable, *arguments]
    return subprocess.run(line, env=own, stderr=subprocess.PIPE, text=True, **streams)


def test_ordinary_text_is_left_alone():
    text = "C:\\photos\\é 猫\u3000± می\u200cرود 9.41\u202fAM"
    assert printable(text) == text and printable(NAME) == printable(SHOWN) == SHOWN


def test_names_are_escaped_wherever_they_are_shown(model_file, capsys, caplog, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    model = onnx.load(model_file)
    next(node for node in model.graph.node if node.op_type == "Conv").name = NAME
    onnx.save(model, model_file)
    assert not called("inspect", model_file) and SHOWN in capsys.readouterr().out
    for line in (["inspect", f"{NAME}.onnx"], ["inspect", model_file, NAME]):
        assert called(*line)
        assert (error := capsys.readouterr().err)[:-1].isprintable() and "\\x1b[2J" in error
    display.say(f"Wrote {NAME}\udce9")
    assert SHOWN + r"\udce9" in capsys.readouterr().out
    logging.getLogger("halfbyte").warning("%s is 100%% float", NAME)
    assert caplog.messages == [f"{SHOWN} is 100% float"]
    assert str(halfbyte.HalfbyteError(NAME)) == SHOWN

    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    with display.progress_bars() as track:
        next(iter(track([SimpleNamespace(status=NAME)], NAME)))
    assert f"{SHOWN}: {SHOWN}" in capsys.readouterr().err


def test_onnx_runtimes_source_is_left_out_of_its_errors():
    text = (
        "[ONNXRuntimeError] : 1 : FAIL : Failed: /src/core/pool.h:78 onnxruntime::Pool::Pool(const "
        "onnxruntime::Info&, std::function<void(int)>) const Pad should be smaller than kernel.\n"
    )
    assert brief(Exception(text)) == "Failed: Pad should be smaller than kernel"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("options", [(), ("--json",)])
def test_a_full_disk_gets_one_line_and_a_closed_pipe_none(model_file, options):
    line = ("-m", "halfbyte", "inspect", model_file, *options)
    with Path("/dev/full").open("w") as full:
        done = command(*line, stdout=full)
    assert done.returncode == 1 and done.stderr.count("\n") == 1 and "No space" in done.stderr
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as closed:
        done = command(*line, stdout=closed)
    assert (done.returncode, done.stderr) == (1, "")


def test_an_ascii_terminal():
    script = "from halfbyte.cli import streams; streams.prepare(); print('1 \\xb1 2 \\u732b')"
    done = command("-c", script, environment={"PYTHONIOENCODING": "ascii"}, stdout=subprocess.PIPE)
    assert done.stdout == "1 +/- 2 \\u732b\n"


def test_the_last_net(monkeypatch, capsys):
    disguised = ImportError("initialization failed")
    disguised.__context__ = KeyboardInterrupt()
    for error, status, shown in [
        (OSError(errno.EIO, "I/O error", "x\n"), 1, "error: x\\n: I/O error; check the paths\n"),
        (KeyboardInterrupt(), 130, ""),
        (disguised, 130, ""),
    ]:
        monkeypatch.setitem(vars(halfbyte), "inspect", Mock(side_effect=error))
        assert (called("inspect", "x.onnx"), capsys.readouterr().err) == (status, shown)

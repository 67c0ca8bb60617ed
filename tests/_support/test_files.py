import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from halfbyte import HalfbyteError
from halfbyte._support.files import write_atomically

# Stops with its partial file written, until a line comes.
PAUSING = """import os, sys
from halfbyte._support.files import write_atomically
os.fsync = lambda _: (print(flush=True), input())
write_atomically(sys.argv[1], b"slow")"""


@pytest.mark.parametrize("killed", [False, True])
def test_a_partial_file_is_removed_only_when_its_writer_is_dead(tmp_path, killed):
    target, pipes = tmp_path / "out", {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", PAUSING, target], **pipes) as other:
        other.stdout.readline()
        write_atomically(target, b"quick")
        assert [x.read_bytes() for x in tmp_path.glob("*.partial")] == [b"slow"]
        if killed:
            other.kill()
            other.wait()
            write_atomically(target, b"again")
        else:
            other.communicate(b"\n")
    assert list(tmp_path.iterdir()) == [target]
    assert target.read_bytes() == (b"again" if killed else b"slow")


def test_threads_write_one_name_at_once(tmp_path):
    contents = [bytes([index]) * 1000 for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda content: write_atomically(tmp_path / "out", content), contents))
    assert [x.read_bytes() in contents for x in tmp_path.iterdir()] == [True]


def test_a_partial_lost_at_the_last_moment_is_written_again(tmp_path, monkeypatch):
    def robbed(partial, _):
        monkeypatch.undo()
        write_atomically(tmp_path / "out", b"first")
        partial.replace(tmp_path / "out")

    monkeypatch.setattr(Path, "replace", robbed)
    write_atomically(tmp_path / "out", b"last")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"last"]


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    (tmp_path / "out").write_bytes(b"old")
    with pytest.raises(HalfbyteError, match="cannot write"):
        write_atomically(tmp_path / "out" / "inner", b"new")
    monkeypatch.setattr(os, "fsync", lambda _: os.close(-1))
    with pytest.raises(HalfbyteError, match="cannot write"):
        write_atomically(tmp_path / "out", b"new")
    assert [x.read_bytes() for x in tmp_path.iterdir()] == [b"old"]

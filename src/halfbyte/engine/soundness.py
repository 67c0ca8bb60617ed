"""Trust newly compiled kernels only after a child process has seen them give known answers."""

import logging
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

import numba
import numpy as np

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte._support.files import write_atomically
from halfbyte._support.jit import cache_folder, environment_for, kernel
from halfbyte.engine.examples import Example
from halfbyte.engine.isa import InstructionSet, choose
from halfbyte.engine.kernels import KERNELS, STEP
from halfbyte.engine.lowering import Kernel, Lowering
from halfbyte.engine.peak import peak_products
from halfbyte.engine.plan import Plan
from halfbyte.engine.program import LINE_WORDS, work
from halfbyte.engine.segments import divide

log = logging.getLogger("halfbyte")

# Verdicts on the kernels themselves, which are kept. Any other trouble may be gone next time.
_PASSED, _WRONG, _HUNG, _CRASHED = _VERDICTS = "passed", "gave wrong answers", "hung", "crashed"
_COMPILED = "compiled"
_FAULTS = ("SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE", "SIGABRT", "SIGTRAP")
_CHILD_SECONDS = 120
# Processor time for one example, which load does not lengthen. The longest needs about 0.1 s.
_EXAMPLE_SECONDS = 5.0

_CHILD = """
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec("halfbyte", [sys.argv[1]])
sys.modules["halfbyte"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["halfbyte"])
from halfbyte.engine import soundness
soundness.examine(sys.argv[2])
"""

_lock = threading.Lock()


def kernels_are_sound(isa: InstructionSet) -> bool:
    """Say whether the kernels may run. If not, one line is logged, once in a process."""
    with _lock:
        return _decide(isa)


@cache
def _decide(isa: InstructionSet) -> bool:
    record, verdict = _record(isa), ""
    if record:
        with suppress(OSError, ValueError):
            verdict = record.read_text()
    if verdict not in _VERDICTS:
        verdict = _ask_child(isa)
        if record and verdict in _VERDICTS:
            with suppress(HalfbyteError):  # The disk may be full.
                write_atomically(record, verdict.encode())
    if verdict != _PASSED:
        what = f"{verdict} in their check" if verdict in _VERDICTS else verdict
        again = f"; delete {record} to check again" if record and record.exists() else ""
        log.warning(f"The {isa.name} kernels {what}, so ONNX Runtime runs the model{again}.")
    return verdict == _PASSED


def _record(isa: InstructionSet) -> Path | None:
    folder = cache_folder(compiled := kernel(work, isa.name))
    return folder / f"check_{compiled.__qualname__}.txt" if folder else None


def _ask_child(isa: InstructionSet) -> str:
    """The child leaves the kernels in the cache, so this process need not compile them too."""
    if getattr(sys, "frozen", False) or not sys.executable:
        return "cannot be checked without a Python program"
    command = [sys.executable, "-P", "-c", _CHILD, str(Path(__file__).parents[2]), isa.name]
    try:
        done = subprocess.run(
            command,
            env=os.environ | environment_for(kernel(work, isa.name)) | _child_variables(),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"were not compiled and checked within {_CHILD_SECONDS} s"
    except OSError as error:
        return f"could not be checked ({brief(error)})"
    said, status = done.stdout.splitlines(), done.returncode
    if verdict := next((line for line in said if line in _VERDICTS), None):
        return verdict
    # Windows reports a fault as a status above a byte.
    faulted = status > 255 or -status in [getattr(signal, name, None) for name in _FAULTS]
    if faulted and _COMPILED in said:
        return _CRASHED
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {status}"
    return f"could not be checked ({brief(Exception(last))})"


def _child_variables() -> dict[str, str]:
    """It imports from where this process does, but not the current folder unless Numba is there."""
    paths = [Path(entry) for entry in map(str, sys.path) if Path(entry).is_absolute()]
    with suppress(OSError):  # The current folder may have been deleted.
        paths = [path for path in paths if path.resolve() != Path.cwd()]
    paths.append(Path(numba.__file__).parents[1])
    # Idle BLAS threads spin, which would count as the kernels' processor time.
    alone = dict.fromkeys(["OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
    return alone | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


def planned_examples(entry: Kernel, isa: InstructionSet) -> Iterator[tuple[Example, Plan]]:
    """Every remainder of positions, alone and after a whole group, and of channels."""
    for count in range(1, isa.block + 2):
        entry.example(example := Example(count, isa.block + 2 - count + count % 2 * isa.block))
        example.finish()
        shapes = {name: array.shape for name, array in example.feeds.items()}
        (segment,) = divide(example.network, everywhere=True)
        yield example, Plan(Lowering(segment, shapes, isa, {}), threads=2)


def examine(instructions: str) -> None:
    """The child's part: compile every kernel, try the examples, and print the verdict."""
    isa = choose(instructions)
    kernel(work, isa.name)(isa, np.zeros(0, STEP), np.zeros((0, 2, LINE_WORDS), np.int64), 0, 0)
    peak_products(isa, 0)
    print(_COMPILED, flush=True)
    started = time.process_time()

    def watch() -> None:
        while time.process_time() - started < _EXAMPLE_SECONDS:
            time.sleep(0.05)
        print(_HUNG, flush=True)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
    peak_products(isa, 1)
    for entry in KERNELS:
        for example, plan in planned_examples(entry, isa):
            if not example.is_answered_by(plan.run(example.feeds, None)):
                print(_WRONG, flush=True)
                return
            started = time.process_time()
    print(_PASSED, flush=True)

"""Every instruction set's code runs here, whichever this processor has."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from halfbyte.engine.target import TARGET

needs_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM's x86 target"
)


def on_target(features, *arguments, processor="generic", **variables):
    variables |= {"NUMBA_CPU_NAME": processor, "NUMBA_CPU_FEATURES": features}
    done = subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("features", ["", "+avx2"])
def test_targets_that_this_processor_can_also_run(features):
    if TARGET.name == ("AVX2" if features else "portable") or (features and not TARGET.x86):
        pytest.skip("the other tests run on it, or this processor cannot")
    assert " passed" in on_target(
        features, "-m", "pytest", "-q", Path(__file__).with_name("test_kernels.py")
    )


@needs_x86
@pytest.mark.parametrize(
    ("features", "register"), [("+avx512vnni,+avx512bw", "zmm"), ("+avxvnni,+avx2", "ymm")]
)
def test_vnni_compiles_to_a_loop_of_dot_products_in_registers(features, register):
    script = (
        "from numba import int64; from halfbyte.engine.products import _many;"
        "_many.compile(kinds := (int64,) * 8); print(_many.inspect_asm(kinds))"
    )
    loops = [
        block for block in on_target(features, "-c", script).split("\n.L") if "vpdpbusd" in block
    ]
    for loop in loops:
        body = loop[: loop.index("\tj")]
        assert body.count("vpdpbusd") >= 12 and register in body and "(%rsp)" not in body
    assert loops


@needs_x86
@pytest.mark.parametrize(
    ("processor", "features"),
    [
        ("cascadelake", "+avx512vnni,+avx512bw"),
        ("alderlake", "+avxvnni,+avx2"),
        ("haswell", "+avx2"),
    ],
)
def test_optimised_code_gives_the_known_answers(processor, features, tmp_path):
    script, cache = Path(__file__).with_name("emulation.py"), str(tmp_path)
    said = on_target(features, script, processor=processor, NUMBA_CACHE_DIR=cache)
    assert said.split() == ["compiled", "passed"]

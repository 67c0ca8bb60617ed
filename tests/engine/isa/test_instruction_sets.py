"""Choosing a set, and the code of the sets that this processor lacks."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from models import pictures

from halfbyte import Engine, HalfbyteError
from halfbyte.engine import isa

needs_x86 = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "AMD64"), reason="needs LLVM's x86 target"
)
# The first processor to have each set.
PROCESSORS = {"AVX-512 VNNI": "cascadelake", "AVX-VNNI": "alderlake", "AVX2": "haswell"}


def compiled_for(name, *arguments, **variables):
    (chosen,) = (x for x in isa.INSTRUCTION_SETS if x.name == name)
    variables["NUMBA_CPU_NAME"] = PROCESSORS[name]
    variables["NUMBA_CPU_FEATURES"] = ",".join(f"+{feature}" for feature in chosen.features)
    command = [sys.executable, *arguments, name]
    done = subprocess.run(
        command, env=os.environ | variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_engines_of_every_set_agree_in_one_process(mixed):
    names, feeds = [x.name for x in isa.available()], {"input": pictures(5)}
    engines = [Engine(mixed[1], 1, instructions=name) for name in names]
    assert [engine.instructions for engine in engines] == names
    for engine in engines:
        np.testing.assert_array_equal(engine.run(None, feeds)[0], engines[0].run(None, feeds)[0])
        assert engine.peak_products() > 1e8


@pytest.mark.parametrize(
    ("features", "fastest"),
    [
        ("+avx2,+avxvnni,+avx512bw,+avx512vnni", "AVX-512 VNNI"),
        ("+avx2,+avxvnni,+avx512bw,-avx512vnni", "AVX-VNNI"),
        ("+avx2,-avxvnni", "AVX2"),
        ("+neon", "portable"),
    ],
)
def test_the_fastest_set_is_the_default(features, fastest, monkeypatch):
    monkeypatch.setattr(isa, "compiled_for", lambda: ("generic", features))
    assert isa.choose().name == fastest


def test_a_processor_with_no_fast_set(quantized, monkeypatch):
    monkeypatch.setattr(isa, "compiled_for", lambda: ("generic", "-avx2"))
    assert Engine(quantized).instructions == "ONNX Runtime"
    with pytest.raises(HalfbyteError, match=r"lacks .* 'AVX2'; choose from portable$"):
        Engine(quantized, instructions="AVX2")
    with pytest.raises(HalfbyteError, match=r"no instruction set 'MMX'; choose from portable$"):
        Engine(quantized, instructions="MMX")


@needs_x86
@pytest.mark.parametrize(("name", "register"), [("AVX-512 VNNI", "zmm"), ("AVX-VNNI", "ymm")])
def test_vnni_compiles_to_a_loop_of_dot_products_in_registers(name, register):
    script = (
        "import sys; from numba import int64, typeof, types;"
        "from halfbyte.engine.isa import choose;"
        "from halfbyte.engine.kernels._multiplier import in_groups; isa = choose(sys.argv[1]);"
        "kinds = typeof(isa), types.literal(isa.rows), types.literal(False);"
        "kinds += types.UniTuple(int64, 5), int64, int64, int64;"
        "in_groups.compile(kinds); print(in_groups.inspect_asm(kinds))"
    )
    loops = [x for x in compiled_for(name, "-c", script).split("\n.L") if "vpdpbusd" in x]
    for loop in loops:
        body = loop[: loop.index("\tj")]
        assert body.count("vpdpbusd") >= 12 and register in body and "(%rsp)" not in body
    assert loops


@needs_x86
@pytest.mark.parametrize("name", PROCESSORS)
def test_optimised_code_gives_the_known_answers(name, tmp_path):
    # Cascade Lake's code is the one that goes wrong without `linking`, so it is always tried.
    if name != "AVX-512 VNNI" and name in [x.name for x in isa.available()]:
        pytest.skip("the other tests run this set itself")
    said = compiled_for(
        name, Path(__file__).with_name("emulation.py"), NUMBA_CACHE_DIR=str(tmp_path)
    )
    assert said.split() == ["compiled", "passed"]

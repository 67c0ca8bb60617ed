"""AVX-512 VNNI: `vpdpbusd` adds four products to each int32, in 32 registers of 512 bits."""

from typing import Any

from halfbyte.engine.isa.interface import InstructionSet
from halfbyte.engine.vectors import call


def dot(builder: Any, partial: Any, codes: Any, weights: Any) -> Any:
    words = (builder.bitcast(x, partial.type) for x in (codes, weights))
    name = f"llvm.x86.avx512.vpdpbusd.{32 * partial.type.count}"
    return call(builder, name, partial.type, partial, *words)


SET = InstructionSet("AVX-512 VNNI", ("avx512vnni", "avx512bw"), lanes=16, rows=8, dot=dot)

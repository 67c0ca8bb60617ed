"""AVX2: `vpmaddubsw` sums pairs of products in int16, and `vpmaddwd` widens them after a run."""

from typing import Any

from halfbyte.engine.isa.interface import InstructionSet
from halfbyte.engine.vectors import I32, call, filled, vector


def _dot(builder: Any, partial: Any, codes: Any, weights: Any) -> Any:
    pairs = call(builder, "llvm.x86.avx2.pmadd.ub.sw", partial.type, codes, weights)
    return builder.add(partial, pairs)


def _total(builder: Any, partial: Any) -> Any:
    return call(builder, "llvm.x86.avx2.pmadd.wd", vector(I32, 8), partial, filled(partial.type, 1))


SET = InstructionSet("AVX2", ("avx2",), lanes=8, rows=6, dot=_dot, total=_total)

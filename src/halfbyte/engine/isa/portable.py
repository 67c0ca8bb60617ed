"""Plain LLVM vectors in the shapes of AVX-512, which any processor can run."""

from typing import Any

from halfbyte.engine.isa.interface import InstructionSet
from halfbyte.engine.vectors import I16, pick, vector


def _dot(builder: Any, partial: Any, codes: Any, weights: Any) -> Any:
    words = vector(I16, codes.type.count)
    products = builder.mul(builder.zext(codes, words), builder.sext(weights, words))
    for k in range(4):
        quarter = pick(builder, products, range(k, words.count, 4))
        partial = builder.add(partial, builder.sext(quarter, partial.type))
    return partial


SET = InstructionSet("portable", (), lanes=16, rows=8, dot=_dot, beats_runtime=False)

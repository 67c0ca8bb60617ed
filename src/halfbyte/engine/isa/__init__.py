"""The table of instruction sets, fastest first."""

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.jit import compiled_for
from halfbyte.engine.isa import avx2, avx512_vnni, avx_vnni, portable
from halfbyte.engine.isa.interface import InstructionSet

INSTRUCTION_SETS = (
    avx512_vnni.SET,
    avx_vnni.SET,
    avx2.SET,
    portable.SET,
)


def available() -> list[InstructionSet]:
    """Return the sets of the processor that Numba compiles for."""
    features = compiled_for()[1].split(",")
    return [isa for isa in INSTRUCTION_SETS if all(f"+{x}" in features for x in isa.features)]


def choose(name: str | None = None) -> InstructionSet:
    """Return the named set, or the fastest one that this processor has."""
    for isa in available():
        if name in (None, isa.name):
            return isa
    known = any(isa.name == name for isa in INSTRUCTION_SETS)
    cause = "this processor lacks the instruction set" if known else "there is no instruction set"
    raise HalfbyteError(f"{cause} {name!r}; choose from {', '.join(x.name for x in available())}")

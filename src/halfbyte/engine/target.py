"""The instruction set that kernels are compiled for. It follows Numba's target features."""

from dataclasses import dataclass

from halfbyte._support.jit import compiled_for


@dataclass(frozen=True)
class Target:
    """A register holds `lanes` int32, and the multiplier works on `rows` positions at a time.

    `dot` names the LLVM intrinsic that adds four uint8 × int8 products to each lane. With
    `pair_sums`, products are instead summed in pairs, in int16.
    """

    name: str
    lanes: int
    rows: int
    dot: str | None = None
    pair_sums: bool = False

    @property
    def x86(self) -> bool:
        return self.name != "portable"


# By the features that each needs, fastest first. The portable one has the shapes of the first, so
# that any machine can test them. Arm's `usdot` would be one more entry with a `dot`.
_TARGETS = {
    ("avx512vnni", "avx512bw"): Target("AVX-512 VNNI", 16, 8, "llvm.x86.avx512.vpdpbusd.512"),
    ("avxvnni", "avx2"): Target("AVX-VNNI", 8, 6, "llvm.x86.avx512.vpdpbusd.256"),
    ("avx2",): Target("AVX2", 8, 6, pair_sums=True),
    (): Target("portable", 16, 8),
}


def _chosen() -> Target:
    features = compiled_for()[1].split(",")
    return next(x for needs, x in _TARGETS.items() if all(f"+{n}" in features for n in needs))


TARGET = _chosen()
BLOCK = 2 * TARGET.lanes  # Channels in a vector.
RUN_HEADER = 4 * BLOCK * TARGET.pair_sums  # Bytes of starting values before a run of weights.

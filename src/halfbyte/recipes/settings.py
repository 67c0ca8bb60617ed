"""What the user asked for, checked before any long work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.options import Seeded, check_amount
from halfbyte.recipes import METHODS
from halfbyte.recipes.effort import EFFORTS, Effort

FLOAT = 32
SCALES = ("channel", "tensor", "fixed-point")
GRIDS = ("auto", "uniform")
_WIDTHS = range(2, 9)


def _check_width(option: str, bits: int) -> None:
    if bits not in (*_WIDTHS, FLOAT):
        raise HalfbyteError(f"{option} is {bits}; give 2 to 8 bits, or 32 for float")


@dataclass(frozen=True)
class Width:
    """The bits of one layer's weights and input. The user named a `kept` layer."""

    weights: int
    activations: int
    end: bool = False
    kept: bool = False

    @property
    def pinned(self) -> bool:
        return self.end or self.kept


@dataclass(frozen=True, kw_only=True)
class Grids(Seeded):
    weights: int = 4
    activations: int = 8
    scales: str = "channel"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.weights not in _WIDTHS:
            raise HalfbyteError(f"--weights is {self.weights}; give 2 to 8 bits")
        _check_width("--activations", self.activations)
        if self.scales not in SCALES:
            raise HalfbyteError(f"--scales is {self.scales}; give one of {', '.join(SCALES)}")


@dataclass(frozen=True, kw_only=True)
class Settings(Grids):
    """The options that shape a recipe's result."""

    method: str = "auto"
    grid: str = "auto"
    effort: str = "normal"
    keep: Mapping[str, int] | None = None
    max_size: float | None = None
    full_range: bool = False
    allocation: bool = True
    widening: bool = True
    clipping: bool = True
    correction: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for pattern, bits in (self.keep or {}).items():
            _check_width(f"--keep {pattern}", bits)
        if self.method not in METHODS:
            raise HalfbyteError(f"--method is {self.method}; give one of {', '.join(METHODS)}")
        if self.grid not in GRIDS:
            raise HalfbyteError(f"--grid is {self.grid}; give one of {', '.join(GRIDS)}")
        if self.effort not in EFFORTS:
            raise HalfbyteError(f"--effort is {self.effort}; give one of {', '.join(EFFORTS)}")
        if self.spent.held_back and self.method != "auto":
            raise HalfbyteError(f"--effort {self.effort} tunes what auto fits; drop --method")
        if self.method != "aciq" and not (self.clipping and self.correction):
            raise HalfbyteError("--no-clipping and --no-correction need --method aciq; add that")
        if self.method == "aciq" and self.scales != "channel":
            raise HalfbyteError("--method aciq has a scale per channel; use auto or nearest")
        check_amount("--max-size", self.max_size, above_zero=True)
        if self.max_size is not None and not (self.method == "auto" and self.allocation):
            raise HalfbyteError("--max-size allocates bits; drop --method and --no-allocation")

    @property
    def spent(self) -> Effort:
        return EFFORTS[self.effort]

    @property
    def may_widen(self) -> bool:
        """Fewer bits, or one scale a layer, are asked for where there are only integer kernels."""
        usual = self.method == "auto" and self.activations == 8 and self.scales == "channel"
        return usual and self.allocation and self.widening

    @property
    def may_code(self) -> bool:
        """One scale a layer is asked for by hardware that takes plain integers of that width."""
        return self.grid == "auto" and self.scales == "channel"

    def noted(self) -> dict[str, int | str]:
        """Return what a file's metadata says of its settings."""
        shared = {} if self.scales == "channel" else {"scales": self.scales}
        return {
            "method": self.method,
            "weights": self.weights,
            "activations": self.activations,
            **shared,
        }

    def widths(
        self, layers: Sequence[str], ends: set[str], fixed: Mapping[str, Width]
    ) -> dict[str, Width]:
        """Return the width of each layer that does not stay float. A later `keep` pattern wins."""
        widths = {
            name: Width(8, max(self.activations, 8), end=True)
            if name in ends
            else Width(self.weights, self.activations)
            for name in layers
        }
        for pattern, bits in (self.keep or {}).items():
            matches = [name for name in layers if pattern in name or fnmatchcase(name, pattern)]
            if not matches:
                raise HalfbyteError(
                    f"--keep {pattern} matches no layer; names look like {layers[-1]}, and "
                    "`halfbyte inspect` lists them"
                )
            widths |= dict.fromkeys(matches, Width(bits, max(self.activations, bits), kept=True))
        widths |= fixed
        widths = {name: width for name, width in widths.items() if width.weights != FLOAT}
        if not widths:
            raise HalfbyteError("--keep leaves every layer float; narrow the pattern")
        return widths

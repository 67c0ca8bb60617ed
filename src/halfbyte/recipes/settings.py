"""What the user asked for, checked before any long work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from numbers import Integral, Real

from halfbyte._support.errors import HalfbyteError

FLOAT = 32
METHODS = ("auto", "aciq", "nearest")
SCALES = ("channel", "tensor", "fixed-point")
_WIDTHS = range(2, 9)


def check_count(option: str, value: int | None, least: int = 1, most: int = 2**31 - 1) -> None:
    if value is not None and not (isinstance(value, Integral) and least <= value):
        raise HalfbyteError(f"{option} is {value}; give a whole number of {least} or more")
    if value is not None and value > most:
        raise HalfbyteError(f"{option} is {value}; give at most {most:,}")


def check_amount(option: str, value: float | None, above_zero: bool = False) -> None:
    if value is not None and not (
        isinstance(value, Real) and 0 <= value < math.inf and (value or not above_zero)
    ):
        raise HalfbyteError(
            f"{option} is {value}; give a number {'above 0' if above_zero else 'of 0 or more'}"
        )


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


@dataclass(frozen=True)
class Settings:
    weights: int = 4
    activations: int = 8
    method: str = "auto"
    keep: Mapping[str, int] = field(default_factory=dict)
    full_range: bool = False
    clipping: bool = True
    allocation: bool = True
    correction: bool = True
    seed: int = 0
    scales: str = "channel"
    max_size: float | None = None
    overrides: Mapping[str, Width] = field(default_factory=dict)  # By exact layer name.

    def __post_init__(self) -> None:
        if self.weights not in _WIDTHS:
            raise HalfbyteError(f"--weights is {self.weights}; give 2 to 8 bits")
        others = {"--activations": self.activations}
        for option, bits in (others | {f"--keep {k}": v for k, v in self.keep.items()}).items():
            if bits not in (*_WIDTHS, FLOAT):
                raise HalfbyteError(f"{option} is {bits}; give 2 to 8 bits, or 32 for float")
        if self.method not in METHODS:
            raise HalfbyteError(f"--method is {self.method}; give one of {', '.join(METHODS)}")
        if self.method != "aciq" and not (self.clipping and self.correction):
            raise HalfbyteError("--no-clipping and --no-correction need --method aciq; add that")
        check_count("--seed", self.seed, 0)
        if self.scales not in SCALES:
            raise HalfbyteError(f"--scales is {self.scales}; give one of {', '.join(SCALES)}")
        if self.method == "aciq" and self.scales != "channel":
            raise HalfbyteError("--method aciq has a scale per channel; use auto or nearest")
        check_amount("--max-size", self.max_size, above_zero=True)
        if self.max_size is not None and not (self.method == "auto" and self.allocation):
            raise HalfbyteError("--max-size allocates bits; drop --method and --no-allocation")

    def noted(self) -> dict[str, int | str]:
        """Return what a file's metadata says of its settings."""
        shared = {} if self.scales == "channel" else {"scales": self.scales}
        return {
            "method": self.method,
            "weights": self.weights,
            "activations": self.activations,
            **shared,
        }

    def widths(self, layers: Sequence[str], ends: set[str]) -> dict[str, Width]:
        """Return the width of each layer that does not stay float. A later `keep` pattern wins."""
        widths = {
            name: Width(8, max(self.activations, 8), end=True)
            if name in ends
            else Width(self.weights, self.activations)
            for name in layers
        }
        for pattern, bits in self.keep.items():
            matches = [name for name in layers if pattern in name or fnmatchcase(name, pattern)]
            if not matches:
                raise HalfbyteError(
                    f"--keep {pattern} matches no layer; names look like {layers[-1]}, and "
                    "`halfbyte inspect` lists them"
                )
            widths |= dict.fromkeys(matches, Width(bits, max(self.activations, bits), kept=True))
        widths |= self.overrides
        widths = {name: width for name, width in widths.items() if width.weights != FLOAT}
        if not widths:
            raise HalfbyteError("--keep leaves every layer float; narrow the pattern")
        return widths

"""What the options of all verbs have in common. They are checked before any long work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from halfbyte._support.errors import HalfbyteError

Size = int | Sequence[int]
Levels = float | Sequence[float]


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


@dataclass(frozen=True, kw_only=True)
class Seeded:
    """The root of every group of options. Each group checks its own after calling `super`."""

    seed: int = 0

    def __post_init__(self) -> None:
        check_count("--seed", self.seed, 0)

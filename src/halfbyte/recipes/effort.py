"""What each `--effort` spends."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Effort:
    samples: int = 256  # To fit on, unless `--samples` says.
    checked: int = 32  # Samples that are held out for the closing check.
    probed: int = 32  # Samples that get a backward pass, for sensitivities.
    rows: float = 1.0  # A factor on the output positions that each layer is fitted on.
    polished: bool = True  # Whether rounding tries several scales, and evolves its codes.
    held_back: int = 0  # Samples that judge the tuning stage, which runs only if there are any.


EFFORTS = {
    "quick": Effort(samples=48, checked=16, probed=16, rows=0.5, polished=False),
    "normal": Effort(),
    "high": Effort(probed=128, held_back=64),
}

"""The settings of an `evolve` run that shape its result."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.options import Seeded, check_amount, check_count

_LARGEST_POPULATION = 4096
_MOST_GENERATIONS = 100_000
_GUIDED_GENERATIONS = 8


@dataclass(frozen=True, kw_only=True)
class EvolutionSettings(Seeded):
    fitness: str = "layer"
    held_back: float = 0.2
    generations: int | None = None
    population: int = 4
    mutation_rate: float = 0.02
    steps: Sequence[int] = (1, 2)
    seeding: bool = True
    max_drop: float | None = None
    time: float | None = None

    @property
    def repeats(self) -> bool:
        """Whether model fitness goes on until time is up."""
        return self.fitness == "model" and self.time is not None and self.generations is None

    @property
    def guided(self) -> bool:
        """Whether model fitness follows gradients. Without seeding, it mutates codes at random."""
        return self.fitness == "model" and self.seeding

    @property
    def guided_generations(self) -> int:
        return self.generations or _GUIDED_GENERATIONS

    def __post_init__(self) -> None:
        super().__post_init__()
        steps = self.steps if isinstance(self.steps, Iterable) else [self.steps]
        object.__setattr__(self, "steps", tuple(steps))
        if self.fitness not in ("layer", "model"):
            raise HalfbyteError(f"--fitness is {self.fitness}; give layer or model")
        if self.fitness == "layer" and not self.seeding:
            raise HalfbyteError("--no-seeding needs --fitness model; add that")
        check_count("--generations", self.generations, most=_MOST_GENERATIONS)
        check_count("--population", self.population, most=_LARGEST_POPULATION)
        check_amount("--time", self.time, above_zero=True)
        check_amount("--max-drop", self.max_drop)
        if not (isinstance(self.mutation_rate, Real) and 0 < self.mutation_rate <= 1):
            raise HalfbyteError(f"--mutation-rate is {self.mutation_rate}; give a share, as 0.02")
        if not (isinstance(self.held_back, Real) and 0 <= self.held_back <= 0.9):
            raise HalfbyteError(f"--held-back is {self.held_back}; give a share from 0 to 0.9")
        if not self.steps or not all(isinstance(x, Integral) and 0 < x < 128 for x in self.steps):
            raise HalfbyteError("--steps takes whole numbers from 1 to 127, as in 1,2")

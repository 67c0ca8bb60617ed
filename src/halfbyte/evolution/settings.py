"""The settings of an `evolve` run that shape its result."""

from dataclasses import dataclass
from numbers import Integral, Real

from halfbyte._support.errors import HalfbyteError
from halfbyte.recipes.settings import check_amount, check_count

_LARGEST_POPULATION = 4096
_MOST_GENERATIONS = 100_000


@dataclass(frozen=True)
class Plan:
    """With `repeats`, model fitness goes over the layers again and again until time is up."""

    fitness: str
    generations: int | None
    population: int
    mutation_rate: float
    steps: tuple[int, ...]
    seeding: bool
    held_back: float
    max_drop: float | None
    repeats: bool
    seed: int

    def __post_init__(self) -> None:
        if self.fitness not in ("layer", "model"):
            raise HalfbyteError(f"--fitness is {self.fitness}; give layer or model")
        if self.fitness == "layer" and not self.seeding:
            raise HalfbyteError("--no-seeding needs --fitness model; add that")
        check_count("--generations", self.generations, most=_MOST_GENERATIONS)
        check_count("--population", self.population, most=_LARGEST_POPULATION)
        check_count("--seed", self.seed, 0)
        check_amount("--max-drop", self.max_drop)
        if not (isinstance(self.mutation_rate, Real) and 0 < self.mutation_rate <= 1):
            raise HalfbyteError(f"--mutation-rate is {self.mutation_rate}; give a share, as 0.02")
        if not (isinstance(self.held_back, Real) and 0 <= self.held_back <= 0.9):
            raise HalfbyteError(f"--held-back is {self.held_back}; give a share from 0 to 0.9")
        if not self.steps or not all(isinstance(x, Integral) and 0 < x < 128 for x in self.steps):
            raise HalfbyteError("--steps takes whole numbers from 1 to 127, as in 1,2")

"""The paper's loop: mutate one layer, and let the whole model's score choose who survives."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from halfbyte.evolution.candidates import Change, Judge
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.evolution.settings import EvolutionSettings
from halfbyte.evolution.state import State
from halfbyte.format.records import QuantizedLayer
from halfbyte.methods.evolution import mutate
from halfbyte.scoring.evaluator import Evaluation

GENERATIONS = 2


class Population:
    """`selection` chooses survivors, and `held_back` decides whether the best of them stays."""

    def __init__(
        self,
        evolution: LayerEvolution,
        settings: EvolutionSettings,
        selection: Judge,
        held_back: Judge | None,
    ) -> None:
        self._evolution, self._settings = evolution, settings
        self._selection, self._held_back = selection, held_back

    def generations(self, state: State, first_step: int) -> Iterator[State]:
        """Take a step for each generation of each layer in `state.order`."""
        settings = self._settings
        layers = itertools.cycle(state.order) if settings.repeats else state.order
        each = settings.generations or GENERATIONS
        schedule = ((x, g) for x in layers for g in range(each))
        for name, generation in itertools.islice(schedule, state.step - first_step, None):
            looks = max(len(state.order) * each, state.step - first_step + 1)
            state = self._generation(state, name, generation, looks)
            yield state

    def _generation(self, state: State, name: str, generation: int, looks: int) -> State:
        settings, selection, held_back = self._settings, self._selection, self._held_back
        current = state.layers.get(name, self._evolution.start.layers[name])

        def evaluated(by: Judge, records: list[QuantizedLayer]) -> list[Evaluation]:
            return by.evaluate([Change.between(name, current, record) for record in records])

        parents = [record for _, record in state.survivors] if generation else [current]
        rng = np.random.default_rng([settings.seed, state.step])
        couples = itertools.islice(itertools.cycle(parents), settings.population)
        children = [self._child(name, parent, rng) for parent in couples]
        ranks = state.ranks if generation else []
        unranked = children if generation else [current, *children]
        ranks = ranks + [list(x.rank) for x in evaluated(selection, unranked)]
        candidates = parents + children
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        fittest = order[: max(1, settings.population // 2)]

        best, layers = candidates[fittest[0]], state.layers
        exact = selection.samples.reference
        entry = {"layer": name, "selection": exact.figure(ranks[fittest[0]]), "kept": False}
        if fittest[0] >= len(parents):
            entry["kept"] = True
            if held_back:
                new, old = evaluated(held_back, [best, current])
                entry["kept"] = new.improves(old, looks)
                entry["held_back"] = new.figure()
            if entry["kept"]:
                layers = {**layers, name: best}
                for by in filter(None, (selection, held_back)):
                    by.scorer.accept(Change.between(name, current, best))
        return replace(
            state,
            step=state.step + 1,
            status=f"best {exact.criterion} {entry['selection']:.4g}",
            layers=layers,
            survivors=[(name, candidates[index]) for index in fittest],
            ranks=[ranks[index] for index in fittest],
            history=[*state.history, entry],
        )

    def _child(self, name: str, parent: QuantizedLayer, rng: np.random.Generator) -> QuantizedLayer:
        if parent.trellis:  # A weight can move by itself only among the levels of its subset.
            low, high = parent.trellis.symbol_limits(parent.bits)
        else:
            low, high = (
                parent.by_channel(x.numpy(force=True)) for x in self._evolution.limits(name)
            )
        rate, steps = self._settings.mutation_rate, self._settings.steps
        return parent.with_stored(mutate(parent.stored, low, high, rate, steps, rng))

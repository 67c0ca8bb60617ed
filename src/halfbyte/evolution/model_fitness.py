"""Model fitness: mutate one layer, and let the whole model's score choose who survives."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.evolution.candidates import Change, LocalScorer, Scorer
from halfbyte.evolution.cluster import RayScorer
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.evolution.settings import EvolutionSettings
from halfbyte.evolution.state import State
from halfbyte.format.records import QuantizedLayer
from halfbyte.methods.evolution import mutate
from halfbyte.methods.fitting import LayerFitness
from halfbyte.scoring.evaluator import Evaluation
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.simulate.rerun import fastest_device

GENERATIONS = 2


class Population:
    """`selection` chooses survivors, and `held_back` decides whether the best of them stays."""

    def __init__(
        self,
        evolution: LayerEvolution,
        settings: EvolutionSettings,
        selection: SampleSet,
        held_back: SampleSet | None,
        ray: Any,
    ) -> None:
        self._evolution, self._settings, self._ray = evolution, settings, ray
        self._selection, self._held_back = selection, held_back

    def generations(self, state: State, first_step: int) -> Iterator[State]:
        """Take a step for each generation of each layer in `state.order`."""
        evolution, settings, selection = self._evolution, self._settings, self._selection
        network, machine = evolution.network(state.layers), evolution.plan.network
        device = fastest_device(network, machine.accelerator)

        def local(samples: SampleSet) -> Scorer:
            return LocalScorer(network, samples.batches, samples.answers, machine.threads, device)

        scorer = (
            RayScorer(
                self._ray, network, selection, settings.population, fastest_device(network, None)
            )
            if self._ray
            else local(selection)
        )
        guard = local(self._held_back) if self._held_back else None
        layers = itertools.cycle(state.order) if settings.repeats else state.order
        each = settings.generations or GENERATIONS
        schedule = ((x, g) for x in layers for g in range(each))
        fitness, prepared = None, None
        for name, generation in itertools.islice(schedule, state.step - first_step, None):
            if settings.seeding and (generation == 0 or prepared != name):
                fitness, prepared = evolution.fitness(name, state.layers), name
            looks = max(len(state.order) * each, state.step - first_step + 1)
            state = self._generation(state, name, generation, fitness, scorer, guard, looks)
            yield state

    def _generation(
        self,
        state: State,
        name: str,
        generation: int,
        fitness: LayerFitness | None,
        scorer: Scorer,
        guard: Scorer | None,
        looks: int,
    ) -> State:
        settings, selection = self._settings, self._selection
        current = state.layers.get(name, self._evolution.start.layers[name])

        def evaluated(
            by: Scorer, samples: SampleSet, records: list[QuantizedLayer]
        ) -> list[Evaluation]:
            changes = [Change.between(name, current, record) for record in records]
            return [samples.evaluation(batches) for batches in by.results(changes)]

        parents = [record for _, record in state.survivors] if generation else [current]
        rng = np.random.default_rng([settings.seed, state.step])
        couples = itertools.islice(itertools.cycle(parents), settings.population)
        children = [self._child(name, parent, fitness, rng) for parent in couples]
        ranks = state.ranks if generation else []
        unranked = children if generation else [current, *children]
        ranks = ranks + [list(x.rank) for x in evaluated(scorer, selection, unranked)]
        candidates = parents + children
        order = sorted(range(len(ranks)), key=ranks.__getitem__)
        fittest = order[: max(1, settings.population // 2)]

        best, layers = candidates[fittest[0]], state.layers
        exact = selection.reference
        entry = {"layer": name, "selection": exact.figure(ranks[fittest[0]]), "kept": False}
        if fittest[0] >= len(parents):
            entry["kept"] = True
            if guard and self._held_back:
                new, old = evaluated(guard, self._held_back, [best, current])
                entry["kept"] = new.improves(old, looks)
                entry["held_back"] = new.figure()
            if entry["kept"]:
                layers = {**layers, name: best}
                for by in filter(None, (scorer, guard)):
                    by.accept(Change.between(name, current, best))
        return replace(
            state,
            step=state.step + 1,
            status=f"best {exact.criterion} {entry['selection']:.4g}",
            layers=layers,
            survivors=[(name, candidates[index]) for index in fittest],
            ranks=[ranks[index] for index in fittest],
            history=[*state.history, entry],
        )

    def _child(
        self,
        name: str,
        parent: QuantizedLayer,
        fitness: LayerFitness | None,
        rng: np.random.Generator,
    ) -> QuantizedLayer:
        low, high = (parent.by_channel(x.numpy(force=True)) for x in self._evolution.limits(name))
        codes = mutate(
            parent.codes, low, high, self._settings.mutation_rate, self._settings.steps, rng
        )
        child = replace(parent, codes=codes)
        if fitness is None:
            return child
        problem = self._evolution.problem(name)
        repaired = problem.record(fitness.repair(*problem.unpack(child), int(rng.integers(2**31))))
        return replace(parent, codes=repaired.codes, bias=repaired.bias)

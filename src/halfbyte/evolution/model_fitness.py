"""Model fitness: mutate one layer, and let the whole model's score choose who survives."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte.evolution.candidates import Change, LocalScorer, Scorer
from halfbyte.evolution.cluster import RayScorer
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.evolution.settings import Plan
from halfbyte.evolution.state import State
from halfbyte.format.records import QuantizedLayer
from halfbyte.methods.evolution import mutate
from halfbyte.methods.fitting import LayerFitness
from halfbyte.scoring.evaluator import Evaluator, Grade
from halfbyte.simulate.rerun import fastest_device

GENERATIONS = 2


class Population:
    """`selection` chooses survivors, and `held_back` decides whether the best of them stays."""

    def __init__(
        self,
        evolution: LayerEvolution,
        plan: Plan,
        selection: Evaluator,
        held_back: Evaluator | None,
        ray: Any,
    ) -> None:
        self._evolution, self._plan, self._ray = evolution, plan, ray
        self._selection, self._held_back = selection, held_back

    def generations(self, state: State, first_step: int) -> Iterator[State]:
        """Take a step for each generation of each layer in `state.order`."""
        evolution, plan, selection = self._evolution, self._plan, self._selection
        job, network = evolution.job, evolution.network(state.layers)

        device = fastest_device(network, job.accelerator)

        def local(evaluator: Evaluator) -> Scorer:
            budget = job.calibration.budget
            return LocalScorer(
                network, evaluator.batches, evaluator.key, budget, job.threads, device
            )

        scorer = (
            RayScorer(self._ray, network, selection, plan.population, fastest_device(network, None))
            if self._ray
            else local(selection)
        )
        checker = local(self._held_back) if self._held_back else None
        layers = itertools.cycle(state.order) if plan.repeats else state.order
        each = plan.generations or GENERATIONS
        schedule = ((x, g) for x in layers for g in range(each))
        fitness, prepared = None, None
        for name, generation in itertools.islice(schedule, state.step - first_step, None):
            if plan.seeding and (generation == 0 or prepared != name):
                fitness, prepared = evolution.fitness(name, state.layers), name
            looks = max(len(state.order) * each, state.step - first_step + 1)
            state = self._generation(state, name, generation, fitness, scorer, checker, looks)
            yield state

    def _generation(
        self,
        state: State,
        name: str,
        generation: int,
        fitness: LayerFitness | None,
        scorer: Scorer,
        checker: Scorer | None,
        looks: int,
    ) -> State:
        plan, selection = self._plan, self._selection
        current = state.layers.get(name, self._evolution.start.layers[name])

        def grades(by: Scorer, evaluator: Evaluator, records: list[QuantizedLayer]) -> list[Grade]:
            changes = [Change.between(name, current, record) for record in records]
            return [evaluator.grade(marks) for marks in by.marks(changes)]

        parents = [record for _, record in state.survivors] if generation else [current]
        rng = np.random.default_rng([plan.seed, state.step])
        couples = itertools.islice(itertools.cycle(parents), plan.population)
        children = [self._child(name, parent, fitness, rng) for parent in couples]
        ranks = state.ranks if generation else []
        unranked = children if generation else [current, *children]
        ranks = ranks + [list(selection.rank(x)) for x in grades(scorer, selection, unranked)]
        candidates = parents + children
        fittest = sorted(range(len(ranks)), key=ranks.__getitem__)[: max(1, plan.population // 2)]

        best, layers = candidates[fittest[0]], state.layers
        entry = {"layer": name, "selection": selection.figure(ranks[fittest[0]]), "kept": False}
        if fittest[0] >= len(parents):
            entry["kept"] = True
            if checker and self._held_back:
                new, old = grades(checker, self._held_back, [best, current])
                entry["kept"] = self._held_back.improves(new, old, looks)
                entry["held_back"] = selection.figure(self._held_back.rank(new))
            if entry["kept"]:
                layers = {**layers, name: best}
                for by in filter(None, (scorer, checker)):
                    by.accept(Change.between(name, current, best))
        return replace(
            state,
            step=state.step + 1,
            status=f"best {selection.criterion} {entry['selection']:.4g}",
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
        codes = mutate(parent.codes, low, high, self._plan.mutation_rate, self._plan.steps, rng)
        child = replace(parent, codes=codes)
        if fitness is None:
            return child
        task = self._evolution.task(name)
        repaired = task.record(fitness.repair(*task.unpack(child), int(rng.integers(2**31))))
        return replace(parent, codes=repaired.codes, bias=repaired.bias)

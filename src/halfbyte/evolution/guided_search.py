"""Model fitness after layer fitness: evolve how far to go in a few directions of large effect."""

import itertools
from collections.abc import Iterator
from dataclasses import fields, replace

import numpy as np

from halfbyte.evolution.candidates import Judge, Rescaling
from halfbyte.evolution.guide import Guide
from halfbyte.evolution.settings import EvolutionSettings
from halfbyte.evolution.state import State
from halfbyte.format.records import Quantization
from halfbyte.scoring.evaluator import Evaluation
from halfbyte.simulate.distillation import Descent

# The first sizes of a mutation: as a share of the guide's direction, and of an output's deviation.
_GUIDED_STRIDE, _OUTPUT_STRIDE = 0.5, 0.05
_AFTER_GAIN, _AFTER_LOSS = 1.5, -0.8


def replaces(new: Evaluation, kept: Evaluation) -> bool:
    """Say whether `new` has more points, or is closer to float and has not clearly fewer. A few
    lucky points would otherwise shut out every later candidate."""
    return new.rank < kept.rank or (new.rank[1] < kept.rank[1] and not kept.improves(new))


class GuidedSearch:
    """A candidate is Σ gene · direction. The directions are the parts of the guide's, and if there
    are labels or a metric, which may want other outputs than float's, moves of the last layers.

    `selection` chooses the genes, and `held_back` decides whether the best candidate stays.
    """

    def __init__(
        self,
        guide: Guide,
        origin: Quantization,
        settings: EvolutionSettings,
        selection: Judge,
        held_back: Judge | None,
    ) -> None:
        self._guide, self._settings, self._selection = guide, settings, selection
        self._held_back, self._unchanged = held_back, Rescaling.between(origin, origin)
        self._deciding = held_back or selection

    def generations(self, state: State, first_step: int) -> Iterator[State]:
        """Take a step for each generation."""
        settings, planned = self._settings, self._settings.guided_generations
        origin, kept = self._deciding.evaluate(
            [self._unchanged, state.rescaling or self._unchanged]
        )
        done = state.step - first_step
        for generation in itertools.count(done) if settings.repeats else range(done, planned):
            state, best, chosen = self._generation(state, generation)
            entry = {"selection": chosen.figure()}
            new = self._held_back.evaluate([best])[0] if self._held_back else chosen
            stays = new.rank < kept.rank
            if self._held_back:
                entry["held_back"] = new.figure()
                # Only a change to the user's own file has to allow for the number of looks.
                looks = 1 if state.layers else max(planned, generation + 1)
                stays = replaces(new, kept) and new.improves(origin, looks)
            if stays:
                state, kept = replace(state, rescaling=best), new
            status = f"best {chosen.criterion} {chosen.figure():.4g}"
            history = [*state.history, entry | {"kept": stays}]
            yield (state := replace(state, step=state.step + 1, status=status, history=history))

    def _generation(self, state: State, generation: int) -> tuple[State, Rescaling, Evaluation]:
        """The parent follows the guide, and each other candidate mutates one of its genes. Return
        the state with the genes that clearly beat the parent's, and the best candidate."""
        guide, settings, saved = self._guide, self._settings, state.search
        descent = Descent(*(saved[x.name] for x in fields(Descent))) if saved else guide.begin()
        descent = guide.advance(descent, guide.steps)
        guided = guide.parts(descent)
        has_truth = self._selection.samples.reference.has_truth
        directions = np.stack([*guided, *(guide.output_moves(descent) if has_truth else ())])
        is_guided = np.arange(len(directions)) < len(guided)
        genes = saved.get("genes", 1.0 * is_guided)
        strides = saved.get("strides", np.where(is_guided, -_GUIDED_STRIDE, _OUTPUT_STRIDE))

        # Genes take turns. A gene's first mutant goes by its stride, and any others by chance.
        rng, count = np.random.default_rng([settings.seed, state.step]), settings.population - 1
        free = np.flatnonzero(directions.any(1) if directions.any() else is_guided)
        turns = free[(generation * count + np.arange(count)) % len(free)]
        jumps = strides[turns] * rng.lognormal(0, 0.25, count)
        jumps[len(free) :] *= 2 * rng.standard_normal(len(jumps[len(free) :]))
        mutants = genes + jumps[:, None] * np.eye(len(genes))[turns]
        moves = (np.einsum("g,gp->p", own, directions) for own in (genes, *mutants))
        candidates = [guide.rescaling(descent, move) for move in moves]
        parent, *others = results = self._selection.evaluate(candidates)

        genes, strides = genes.copy(), strides.copy()
        for gene in np.unique(turns):
            best = min(np.flatnonzero(turns == gene), key=lambda index: others[index].rank)
            if others[best].rank < parent.rank and others[best].improves(parent):
                genes[gene], strides[gene] = mutants[best, gene], _AFTER_GAIN * jumps[best]
            else:
                strides[gene] *= _AFTER_LOSS
        fittest = min(range(len(results)), key=lambda index: results[index].rank)
        search = vars(descent) | {"genes": genes, "strides": strides}
        return replace(state, search=search), candidates[fittest], results[fittest]

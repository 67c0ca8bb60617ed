"""One run of `evolve`: take steps until they end, time is up, or the user stops them."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.evolution.model_fitness import GENERATIONS, Population
from halfbyte.evolution.settings import Plan
from halfbyte.evolution.state import Checkpoint, State
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.ranking import least_sensitive_first
from halfbyte.scoring.evaluator import Evaluator, Grade
from halfbyte.scoring.user_metric import Metric

_TRACED_STEPS = 6

log = logging.getLogger("halfbyte")


class Run:
    def __init__(
        self,
        evolution: LayerEvolution,
        plan: Plan,
        reference: Session,
        metric: Metric | None,
        ray: Any,
        traced: bool,
    ) -> None:
        """If `traced`, the history gets the whole model's fitness on both sets of samples."""
        self._traced = traced
        self._evolution, self._plan, self._ray = evolution, plan, ray
        self._reference, self._metric = reference, metric
        job = evolution.job
        self.guarded = bool(job.calibration.held_out)
        self.judge = job.evaluator(job.calibration.judged, reference, metric)
        self._sweep_steps = len(evolution.pairs) * plan.seeding

    def grade(self, state: State) -> Grade:
        return self.judge.sit(self._session(state))

    def _session(self, state: State) -> Session:
        written = write(self._evolution.network(state.layers), packed=False)
        return Session(written, self._evolution.job.threads)

    @cached_property
    def _first_grade(self) -> Grade:
        return self.grade(State())

    def trace(self, state: State) -> dict[str, float]:
        session = self._session(state)
        evaluators = {"selection": self._selection} | (
            {"held_back": self.judge} if self.guarded else {}
        )
        return {
            name: evaluator.figure(evaluator.rank(evaluator.sit(session)))
            for name, evaluator in evaluators.items()
        }

    @cached_property
    def _selection(self) -> Evaluator:
        job = self._evolution.job
        return job.evaluator(job.calibration.fitted_originals, self._reference, self._metric)

    def until(self, deadline: float, checkpoint: Checkpoint | None) -> tuple[State, str]:
        """Return the last state, and why the run ended there."""
        plan, state = self._plan, checkpoint.load() if checkpoint else State()
        if plan.max_drop is not None and not state.step:
            state = replace(state, met=self.judge.drop(self._first_grade).points <= plan.max_drop)
        total = self._sweep_steps
        if plan.fitness == "model":
            total += 1 + len(self._evolution.pairs) * (plan.generations or GENERATIONS)
        steps = self._evolution.job.progress(
            self._steps(state), "Evolving", None if plan.repeats else total - state.step
        )
        judged = state.layers
        try:
            for reached in steps:
                met = state.met
                if plan.max_drop is not None and reached.layers is not judged:
                    judged = reached.layers
                    met = self.judge.drop(self.grade(reached)).points <= plan.max_drop
                if state.met and not met:
                    return state, "max-drop"
                state = replace(reached, met=met)
                if checkpoint:
                    checkpoint.save(state)
                if time.monotonic() > deadline and (plan.repeats or state.step < total):
                    return state, "time"
        except KeyboardInterrupt:
            log.warning("Stopping: checking the best so far.")
            if checkpoint:
                checkpoint.save(state, now=True)
            return state, "interrupted"
        return state, "finished"

    def _steps(self, state: State) -> Iterator[State]:
        evolution, plan = self._evolution, self._plan
        if plan.seeding:
            effort = plan.generations if plan.fitness == "layer" else None
            for step in evolution.sweep(state.step, state.layers, effort):
                state = replace(
                    state,
                    step=state.step + 1,
                    status=""
                    if step.share is None
                    else f"layer error {step.share:.1%} of what it was",
                    layers={**state.layers, step.name: step.record},
                    history=[*state.history, {"layer": step.name, "error_left": step.share}],
                )
                due = state.step % -(-self._sweep_steps // _TRACED_STEPS) == 0
                if self._traced and (due or state.step == self._sweep_steps):
                    last = state.history[-1] | self.trace(state)
                    state = replace(state, history=[*state.history[:-1], last])
                yield state
        if plan.fitness == "layer":
            return
        if state.step == self._sweep_steps:
            if state.layers and self.guarded:
                gained = self.judge.improves(self.grade(state), self._first_grade)
                state = state if gained else replace(state, layers={})
            state = replace(state, step=state.step + 1, status="", order=self._order())
            yield state
        held_back = self.judge if self.guarded else None
        population = Population(evolution, plan, self._selection, held_back, self._ray)
        yield from population.generations(state, self._sweep_steps + 1)

    def _order(self) -> list[str]:
        evolution = self._evolution
        names = {
            layer.name: name for name, layer in evolution.pairs.items() if name in evolution.mutable
        }
        bits = {own: round(evolution.start.layers[name].bits.mean()) for own, name in names.items()}
        return [names[own] for own in least_sensitive_first(evolution.job, self._reference, bits)]

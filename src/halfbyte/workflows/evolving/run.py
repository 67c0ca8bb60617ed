"""One run of `evolve`: take steps until they end, time is up, or the user stops them."""

import logging
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

from halfbyte.format.writer import write
from halfbyte.runtime import Session
from halfbyte.user_metric import Metric
from halfbyte.workflows.evolving.coach import Coach
from halfbyte.workflows.evolving.plan import Plan
from halfbyte.workflows.evolving.population import GENERATIONS, Population
from halfbyte.workflows.evolving.state import Checkpoint, State
from halfbyte.workflows.exam import Exam, Grade
from halfbyte.workflows.ranking import least_sensitive_first

_TRACED_STEPS = 6

log = logging.getLogger("halfbyte")


class Run:
    def __init__(
        self,
        coach: Coach,
        plan: Plan,
        reference: Session,
        metric: Metric | None,
        ray: Any,
        traced: bool,
    ) -> None:
        """If `traced`, the history gets the whole model's fitness on both sets of samples."""
        self._traced = traced
        self._coach, self._plan, self._ray = coach, plan, ray
        self._reference, self._metric = reference, metric
        job = coach.job
        self.guarded = bool(job.calibration.held_out)
        self.judge = job.exam(job.calibration.judged, reference, metric)
        self._sweep_steps = len(coach.pairs) * plan.seeding

    def grade(self, state: State) -> Grade:
        return self.judge.sit(self._session(state))

    def _session(self, state: State) -> Session:
        written = write(self._coach.network(state.layers), packed=False)
        return Session(written, self._coach.job.threads)

    @cached_property
    def _first_grade(self) -> Grade:
        return self.grade(State())

    def trace(self, state: State) -> dict[str, float]:
        session = self._session(state)
        exams = {"selection": self._selection} | ({"held_back": self.judge} if self.guarded else {})
        return {name: exam.figure(exam.rank(exam.sit(session))) for name, exam in exams.items()}

    @cached_property
    def _selection(self) -> Exam:
        job = self._coach.job
        return job.exam(job.calibration.fitted_originals, self._reference, self._metric)

    def until(self, deadline: float, checkpoint: Checkpoint | None) -> tuple[State, str]:
        """Return the last state, and why the run ended there."""
        plan, state = self._plan, checkpoint.load() if checkpoint else State()
        if plan.max_drop is not None and not state.step:
            state = replace(state, met=self.judge.drop(self._first_grade).points <= plan.max_drop)
        total = self._sweep_steps
        if plan.fitness == "model":
            total += 1 + len(self._coach.pairs) * (plan.generations or GENERATIONS)
        steps = self._coach.job.progress(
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
        coach, plan = self._coach, self._plan
        if plan.seeding:
            effort = plan.generations if plan.fitness == "layer" else None
            for step in coach.sweep(state.step, state.layers, effort):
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
        population = Population(coach, plan, self._selection, held_back, self._ray)
        yield from population.generations(state, self._sweep_steps + 1)

    def _order(self) -> list[str]:
        coach = self._coach
        names = {layer.name: name for name, layer in coach.pairs.items() if name in coach.mutable}
        bits = {own: round(coach.start.layers[name].bits.mean()) for own, name in names.items()}
        return [names[own] for own in least_sensitive_first(coach.job, self._reference, bits)]

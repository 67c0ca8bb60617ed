"""One run of `evolve`: take steps until they end, time is up, or the user stops them."""

import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import fields, replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import onnx

from halfbyte._support.files import PathLike
from halfbyte._support.progress import Tracker
from halfbyte.data.calibration import Calibration
from halfbyte.evolution.candidates import Judge, LocalScorer
from halfbyte.evolution.cluster import RayScorer
from halfbyte.evolution.guide import Guide
from halfbyte.evolution.guided_search import GuidedSearch
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.evolution.model_fitness import GENERATIONS, Population
from halfbyte.evolution.settings import EvolutionSettings
from halfbyte.evolution.state import Checkpoint, Figures, Outcome, State, fingerprint
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.recipes.float_model import FloatModel
from halfbyte.recipes.ranking import least_sensitive_first
from halfbyte.scoring.evaluator import Evaluation, unmet
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.scoring.user_metric import Metric, metric_identity
from halfbyte.simulate.rerun import fastest_device

_TRACED_STEPS = 6
_ONE_IN = 3  # Of the fitted samples selects in the guided search.

log = logging.getLogger("halfbyte")


class Run:
    """The held-back samples decide what stays. With none, the fitted ones have to do."""

    def __init__(
        self,
        layers: LayerEvolution,
        model: FloatModel,
        calibration: Calibration,
        metric: Metric | None,
        settings: EvolutionSettings,
        progress: Tracker,
    ) -> None:
        self._layers, self._model, self._calibration = layers, model, calibration
        self._metric, self._settings, self._progress = metric, settings, progress
        if settings.max_drop is not None and metric is None:
            model.tasks.require_metric("--max-drop")
        self._guarded = bool(calibration.held_out)
        self._deciding = model.sample_set(calibration, calibration.judged, metric)
        self._sweep_steps = len(layers.pairs) * settings.seeding

    def checkpoint(
        self, path: PathLike, before: Evaluation, models: Iterable[onnx.ModelProto]
    ) -> Checkpoint:
        """Return a checkpoint that only the same run, of any length of time, will use."""
        network, names = self._model.network, (x.name for x in fields(EvolutionSettings))
        settings = [getattr(self._settings, name) for name in names if name != "time"]
        # A metric may close over values that its text does not show, but its results do.
        metric = metric_identity(self._metric), before.reference_score, before.score
        machine = version("halfbyte"), network.device, network.threads
        samples = fingerprint(self._calibration.contents())
        facts = repr((settings, self._settings.repeats, machine, metric))
        key = fingerprint([*(x.SerializeToString() for x in models), facts, samples])
        return Checkpoint(Path(path), key, self._layers.start.layers)

    def evaluate(self, session: Session) -> Evaluation:
        return self._deciding.evaluate(session)

    def complete(
        self, before: Evaluation, deadline: float, saved: Checkpoint | None, ray: Any, traced: bool
    ) -> tuple[Quantization | None, Outcome]:
        """Return the evolved model, if it is better than the file that gave `before`.

        If `traced`, the history gets the whole model's fitness on both sets of samples.
        """
        state, stopped = self._until(deadline, saved, ray, traced)
        after = self._evaluation(state) if state.changed else before
        gained = state.changed and (not self._guarded or after.improves(before))
        if (most := self._settings.max_drop) is not None:
            gained |= state.met and before.drop()["points"] > most
            if (drop := (after if gained else before).drop())["points"] > most:
                raise unmet(most, "at these widths", drop)
        return self._network(state) if gained else None, Outcome(
            gained=gained,
            stopped=stopped,
            steps=state.step,
            held_back=len(self._calibration.held_out),
            before=_figures(before),
            after=_figures(after if gained else before),
            criterion=before.criterion,
            history=[self._trace(State()) if traced else {}, *state.history],
        )

    def _network(self, state: State) -> Quantization:
        network = self._layers.network(state.layers)
        return state.rescaling.applied(network) if state.rescaling else network

    def _evaluation(self, state: State) -> Evaluation:
        return self.evaluate(self._session(state))

    def _session(self, state: State) -> Session:
        written = write(self._network(state), packed=False)
        return Session(written, self._model.network.threads)

    def _trace(self, state: State) -> dict[str, float]:
        session = self._session(state)
        sets = {"selection": self._selection}
        sets |= {"held_back": self._deciding} if self._guarded else {}
        return {name: samples.evaluate(session).figure() for name, samples in sets.items()}

    @cached_property
    def _selection(self) -> SampleSet:
        return self._model.sample_set(self._calibration, self._selecting, self._metric)

    @property
    def _selecting(self) -> list[int]:
        """Samples that gave the gradients would always select the longest step along them."""
        return self._calibration.fitted_originals[:: _ONE_IN if self._settings.guided else 1]

    def _meets(self, state: State) -> bool:
        most = self._settings.max_drop
        return most is not None and self._evaluation(state).drop()["points"] <= most

    def _until(
        self, deadline: float, checkpoint: Checkpoint | None, ray: Any, traced: bool
    ) -> tuple[State, str]:
        """Return the last state, and why the run ended there."""
        settings, state = self._settings, checkpoint.load() if checkpoint else State()
        state = state if state.step else replace(state, met=self._meets(state))
        total = self._sweep_steps
        if settings.guided:
            total += 1 + settings.guided_generations
            if not state.search:  # An older checkpoint's generations mutated codes. Those stay.
                state = replace(state, step=min(state.step, self._sweep_steps + 1), survivors=[])
        elif settings.fitness == "model":
            total += 1 + len(self._layers.mutable) * (settings.generations or GENERATIONS)
        left = None if settings.repeats else total - state.step
        try:
            for reached in self._progress(self._steps(state, ray, traced), "Evolving", left):
                same = reached.layers is state.layers and reached.rescaling is state.rescaling
                met = state.met if same else self._meets(reached)
                if state.met and not met:
                    return state, "max-drop"
                state = replace(reached, met=met)
                if checkpoint:
                    checkpoint.save(state)
                if time.monotonic() > deadline and (settings.repeats or state.step < total):
                    return state, "time"
        except KeyboardInterrupt:
            log.warning("Stopping: checking the best so far.")
            if checkpoint:
                checkpoint.save(state, now=True)
            return state, "interrupted"
        return state, "finished"

    def _steps(self, state: State, ray: Any, traced: bool) -> Iterator[State]:
        layers, settings = self._layers, self._settings
        effort = settings.generations if settings.fitness == "layer" else None
        for step in layers.sweep(state.step, state.layers, effort) if settings.seeding else ():
            status = "" if step.share is None else f"layer error {step.share:.1%} of what it was"
            changed = {**state.layers, step.name: step.record}
            state = replace(state, step=state.step + 1, status=status, layers=changed)
            entry = {"layer": step.name, "error_left": step.share}
            due = state.step % -(-self._sweep_steps // _TRACED_STEPS) == 0
            if traced and (due or state.step == self._sweep_steps):
                entry |= self._trace(state)
            yield (state := replace(state, history=[*state.history, entry]))
        if settings.fitness == "layer":
            return
        if state.step == self._sweep_steps:
            if state.layers and self._guarded:
                gained = self._evaluation(state).improves(self._evaluation(State()))
                state = state if gained else replace(state, layers={})
            order = [] if settings.guided else self._order()
            yield (state := replace(state, step=state.step + 1, status="", order=order))
        origin = layers.network(state.layers)
        judges, first = self._judges(origin, ray), self._sweep_steps + 1
        if settings.guided:
            fitted, batch = self._calibration.fitted, self._selection.answers.size
            others = sorted(set(fitted) - set(self._selecting)) or fitted
            teaching = replace(self._calibration, fitted=others)
            guide = Guide(layers, origin, self._model, teaching, batch, settings.seed)
            yield from GuidedSearch(guide, origin, settings, *judges).generations(state, first)
        else:
            yield from Population(layers, settings, *judges).generations(state, first)

    def _judges(self, network: Quantization, ray: Any) -> tuple[Judge, Judge | None]:
        """Return the judges of selection and of the held-back samples, which stay local."""
        machine, selection = self._model.network, self._selection
        device = fastest_device(network, machine.accelerator)

        def local(x: SampleSet) -> Judge:
            return Judge(x, LocalScorer(network, x.batches, x.answers, machine.threads, device))

        held_back = local(self._deciding) if self._guarded else None
        if not ray:
            return local(selection), held_back
        population, theirs = self._settings.population, fastest_device(network, None)
        return Judge(selection, RayScorer(ray, network, selection, population, theirs)), held_back

    def _order(self) -> list[str]:
        layers = self._layers
        names = {own: name for name, own in layers.float_names.items() if name in layers.mutable}
        bits = {own: round(layers.start.layers[name].bits.mean()) for own, name in names.items()}
        order = least_sensitive_first(
            layers.plan, self._model, self._calibration, bits, self._progress
        )
        return [names[own] for own in order]


def _figures(result: Evaluation) -> Figures:
    kl, snr_db = result.closeness()
    return Figures(score=result.score, kl=kl, snr_db=snr_db, drop=result.drop())

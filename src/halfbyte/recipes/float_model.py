"""The user's model in its three forms, which are checked against each other before any work."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import onnx
import torch

from halfbyte._support.errors import HalfbyteError
from halfbyte.data.calibration import Calibration
from halfbyte.graph.executor import Executor, as_numpy
from halfbyte.graph.network import Network
from halfbyte.onnxkit.batching import Feeds, fill_batch
from halfbyte.onnxkit.runtime import Runner, Session
from halfbyte.scoring import evidence
from halfbyte.scoring.noise import Sums, decibels, sample_errors
from halfbyte.scoring.sample_set import SampleSet
from halfbyte.scoring.user_metric import Metric
from halfbyte.tasks import Tasks, recognise

_CHECKED_SAMPLES = 4
_SHORT_BATCHES = 8  # To one of the network's own.
# Float arithmetic in another order, or in float16, stays far below these shares of an output's
# variance and of its mean square.
_CONVERSION_SHARE = 1e-3
_ROUNDING_SHARE, _FLOAT16_SHARE = 1e-9, 1e-5

Batches = Sequence[Sequence[np.ndarray]]


class FloatModel:
    """`original` is the user's module or ONNX file, `session` its ONNX form in ONNX Runtime, and
    `network` the tidied graph in torch. Raises unless all three compute the same.

    `tasks` says what its outputs mean. `task` names them, as `--task` does.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        session: Session,
        module: Runner | None,
        calibration: Calibration,
        device: torch.device,
        task: str | None = None,
    ) -> None:
        self.session = session
        self._shown, origins, targets = evidence.shown_samples(calibration)
        self.tasks = evidence.tasks_of(session, self._shown, task, origins, targets)
        # Random draws agree only within ONNX Runtime.
        self.original = session if module is None or session.is_random else module
        network = self.network = Network(proto, calibration.samples[0], device)
        first, *others = calibration.fitted_originals[:_CHECKED_SAMPLES]
        # The first goes alone, to try two batch lengths, and to show a module that keeps a state.
        feeds = [*network.batches(calibration, [first]), *network.batches(calibration, others)]
        exported = [session.run(batch) for batch in feeds]
        if module is not None:
            wanted = [module.run(batch) for batch in feeds]
            again = [module.run(batch) for batch in feeds] if session.is_random else wanted
            if gap := self._gap(exported, wanted, again):
                raise HalfbyteError(
                    f"the module's export to ONNX does not compute what it does ({gap}); look for "
                    "state that it keeps between calls, work outside torch, or an unusual option"
                )
        if gap := self._gap([network.run(batch) for batch in feeds], exported, exported):
            raise HalfbyteError(
                f"halfbyte reads an operator of this model otherwise than ONNX Runtime does ({gap}"
                "); export it at a newer opset, and please report this"
            )

    @cached_property
    def loss(self) -> Tasks:
        """The tasks of the values that the fit serves."""
        return self.tasks_at(self.network.steady_outputs(also_selected=True))

    def tasks_at(self, values: Sequence[str]) -> Tasks:
        """Return the tasks of the outputs, or of the layers that stand in for those after a
        selection."""
        network = self.network
        if values == network.outputs:
            return self.tasks
        executor = Executor(network.model, network.device)

        def run(feeds: Feeds) -> list[np.ndarray]:
            filled = fill_batch(feeds, network.batch) if network.fixed_batch else feeds
            return list(map(as_numpy, executor.run(network.tensors(filled), values).values()))

        return recognise(evidence.evidence(run, self._shown, self.session.inputs[0]))

    def sample_set(
        self,
        calibration: Calibration,
        indices: Sequence[int],
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> SampleSet:
        """Samples that are not `labelled` serve only to rank by distance from float."""
        tasks = self.tasks if labelled else self.tasks.by_loss()
        # Short batches spread evenly over threads and workers, and stay in one core's cache.
        fixed = self.network.fixed_batch
        size = fixed or -(-self.network.batch // _SHORT_BATCHES)
        return SampleSet(
            calibration, indices, self.session, tasks, size, bool(fixed), metric, labelled
        )

    def _gap(self, got: Batches, wanted: Batches, again: Batches) -> str | None:
        """Describe the first output that differs by more than rounding, or than it does `again`."""
        if len(got[0]) != len(wanted[0]):
            return "the number of outputs differs"
        outputs = zip(self.network.outputs, self.session.selected, strict=True)
        for index, (name, selected) in enumerate(outputs):
            parts, drawn = [], 0.0
            for a, b, c in (
                (x[index] for x in row) for row in zip(got, wanted, again, strict=True)
            ):
                if a.ndim != b.ndim or (a.shape != b.shape and not selected):
                    return f"output {name} has shape {list(a.shape)}, not {list(b.shape)}"
                parts.append(Sums.of(a, b, sample_errors(a, b, 1, selected)))
                drawn += 8 * sample_errors(c, b, 1, selected).sum()
            rounding = _FLOAT16_SHARE if b.dtype == np.float16 else _ROUNDING_SHARE
            # A tie may reorder a selection in one batch, but hardly in all.
            judged = parts if selected else [sum(parts, Sums())]
            limits = (_CONVERSION_SHARE * x.size * x.power + rounding * x.energy for x in judged)
            if all(x.sure_noise > most + drawn for x, most in zip(judged, limits, strict=True)):
                ratio = decibels(judged[0].noise_share)
                return f"output {name} has a signal-to-noise of {ratio:.0f} dB"
        return None

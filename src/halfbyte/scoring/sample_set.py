"""Samples with the float model's answers, on which many models are evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.spill import FeedBuffer
from halfbyte.data.calibration import Calibration
from halfbyte.data.targets import Boxes
from halfbyte.onnxkit.batching import fill_batch, sample_count
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring.evaluator import BatchResult, Evaluation, Evaluator
from halfbyte.scoring.evidence import class_targets
from halfbyte.scoring.user_metric import BoundMetric, Metric
from halfbyte.tasks import Tasks
from halfbyte.tasks.task import Truth


@dataclass(frozen=True)
class Answers:
    """The float model's `outputs` and the `truths` for batches of `counts` samples, and of at most
    `size`."""

    evaluator: Evaluator
    outputs: FeedBuffer
    counts: list[int]
    size: int
    truths: Sequence[Truth | None]

    def compare(self, batch: int, outputs: Sequence[np.ndarray] | None) -> BatchResult:
        """With no `outputs`, return the float model's own results."""
        wanted, count = list(self.outputs[batch].values()), self.counts[batch]
        # A model whose batch size is fixed has also run on fillers.
        got = outputs and [
            x[:count] if len(x) == self.size and len(y) == count else x
            for x, y in zip(outputs, wanted, strict=True)
        ]
        return self.evaluator.compare(got or wanted, wanted, count, self.truths[batch])


def truth_of(calibration: Calibration, indices: Sequence[int], tasks: Tasks) -> Truth | None:
    """Return these samples' labels, if they are of a kind that one of the tasks is scored on."""
    origins = [calibration.origins[index] for index in indices]
    truth = calibration.targets(indices) or class_targets(origins)
    return truth if truth and suits(truth, origins[0].classes, tasks) else None


def suits(truth: Truth, folders: int | None, tasks: Tasks) -> bool:
    """Say whether a task takes this truth. Raise if it is surely for another kind of model."""
    task = next((task for task, _ in tasks.parts if task.takes(truth[0])), None)
    if task is None and isinstance(truth[0].value, Boxes) and tasks.lead.name != "detect":
        raise HalfbyteError(
            f"{truth[0].source} has boxes, and the model's task is {tasks.lead.name}; give labels "
            "for that, or --task detect"
        )
    return task is not None and (task.classes is None or folders in (None, task.classes))


class SampleSet:
    """The samples at `indices`, in `batches` of `size`, which are filled up if that is `fixed`."""

    def __init__(
        self,
        calibration: Calibration,
        indices: Sequence[int],
        reference: Runner,
        tasks: Tasks,
        size: int,
        fixed: bool,
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> None:
        self.batches, outputs = FeedBuffer(calibration.budget), FeedBuffer(calibration.budget)
        labels = calibration.labels(indices, tasks.lead.classes) if labelled else None
        # A metric may read labels in its own way.
        labelled = labelled and not metric and bool(truth_of(calibration, indices, tasks))
        counts: list[int] = []
        truths = []
        for feeds in calibration.batches(indices, size):
            own = indices[sum(counts) :][: sample_count(feeds, size)]
            counts.append(len(own))
            truths.append(truth_of(calibration, own, tasks) if labelled else None)
            self.batches.extend([fill_batch(feeds, size) if fixed else feeds])
            outputs.extend([{str(k): y for k, y in enumerate(reference.run(feeds))}])
        evaluator = Evaluator(tasks, reference.selected, bool(metric))
        self.answers, self._metric = Answers(evaluator, outputs, counts, size, truths), None
        results = [self.answers.compare(batch, None) for batch in range(len(counts))]
        if metric:
            names = [calibration.origins[index].name for index in indices]
            answers = [sample for batch in results for sample in batch.outputs]
            targets = calibration.targets(indices)
            self._metric = BoundMetric(
                metric, calibration.samples, indices, names, labels, answers, targets
            )
        self.reference = Evaluation(tasks, results, None, self._metric)
        self.reference.check_labels()

    def evaluation(self, batches: Sequence[BatchResult]) -> Evaluation:
        return Evaluation(self.answers.evaluator.tasks, batches, self.reference, self._metric)

    def evaluate(self, model: Runner) -> Evaluation:
        batches = range(len(self.batches))
        return self.evaluation(
            [self.answers.compare(k, model.run(self.batches[k])) for k in batches]
        )

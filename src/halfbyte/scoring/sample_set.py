"""Samples with the float model's answers, on which many models are evaluated."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from halfbyte._support.spill import FeedBuffer
from halfbyte.data.calibration import Calibration
from halfbyte.onnxkit.batching import fill_batch, sample_count
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring.evaluator import BatchResult, Evaluation, Evaluator
from halfbyte.scoring.user_metric import BoundMetric, Metric


@dataclass(frozen=True)
class Answers:
    """The float model's `outputs` for batches of `counts` samples, and of at most `size`."""

    evaluator: Evaluator
    outputs: FeedBuffer
    counts: list[int]
    size: int

    def compare(self, batch: int, outputs: Sequence[np.ndarray]) -> BatchResult:
        wanted, count = list(self.outputs[batch].values()), self.counts[batch]
        # A model whose batch size is fixed has also run on fillers.
        got = [
            x[:count] if len(x) == self.size and len(y) == count else x
            for x, y in zip(outputs, wanted, strict=True)
        ]
        return self.evaluator.compare(got, wanted, count)


class SampleSet:
    """The samples at `indices`, in `batches` of `size`, which are filled up if that is `fixed`."""

    def __init__(
        self,
        calibration: Calibration,
        indices: Sequence[int],
        reference: Runner,
        size: int,
        fixed: bool,
        metric: Metric | None = None,
        labelled: bool = True,
    ) -> None:
        self.batches, outputs = FeedBuffer(calibration.budget), FeedBuffer(calibration.budget)
        counts = []
        for feeds in calibration.batches(indices, size):
            counts.append(sample_count(feeds, size))
            self.batches.extend([fill_batch(feeds, size) if fixed else feeds])
            outputs.extend([{str(k): y for k, y in enumerate(reference.run(feeds))}])
        evaluator = Evaluator.of(
            [*outputs[0].values()], counts[0], reference.selected, bool(metric)
        )
        self.answers, self._metric = Answers(evaluator, outputs, counts, size), None
        self._labels = calibration.labels(indices, evaluator.task.classes) if labelled else None
        own = [self.answers.compare(k, [*outputs[k].values()]) for k in range(len(counts))]
        if metric:
            names = [calibration.origins[index].name for index in indices]
            answers = [sample for batch in own for sample in batch.outputs]
            self._metric = BoundMetric(
                metric, calibration.samples, indices, names, self._labels, answers
            )
        self.reference = self.evaluation(own)
        if not metric:  # It may read labels in its own way.
            self.reference.check_labels()

    def evaluation(self, batches: Sequence[BatchResult]) -> Evaluation:
        return Evaluation(self.answers.evaluator.task, batches, self._labels, self._metric)

    def evaluate(self, model: Runner) -> Evaluation:
        batches = range(len(self.batches))
        return self.evaluation(
            [self.answers.compare(k, model.run(self.batches[k])) for k in batches]
        )

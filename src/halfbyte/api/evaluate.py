"""Score a file in stock ONNX Runtime."""

import itertools
from collections.abc import Iterator

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.api.options import Evaluate, takes
from halfbyte.api.sources import check_data, open_runner, preprocessing_of
from halfbyte.data.calibration import MEMORY_BUDGET
from halfbyte.data.sources import batches, read_samples
from halfbyte.onnxkit.batching import Feeds, sample_count
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring.evaluator import Evaluation, Evaluator, Scores
from halfbyte.scoring.user_metric import BoundMetric, by_sample, load_metric

_BATCH_BYTES = 2 << 20


@takes(Evaluate)
def evaluate(asked: Evaluate) -> Scores:
    """Return top-1 accuracy if `data` has labels, the distance from `reference`, and the `metric`.

    Images are preprocessed as the file remembers, unless the arguments say otherwise. `samples`
    limits the run to a subset.
    """
    check_data(asked.data)
    metric, threads, reference = load_metric(asked.metric), asked.threads, None
    model, framing, data = open_runner(asked.model, preprocessing_of(asked), asked.data, threads)
    if asked.reference is not None:
        reference, framing, data = open_runner(asked.reference, framing, data, threads, model)
    stream = read_samples(data, model, limit=asked.samples, seed=asked.seed, labelled=True)
    first = next(stream)
    trial = model.completed(first.feeds(model.inputs, framing))
    evaluator = Evaluator.of(model.run(trial), 1, model.selected, keeps_outputs=bool(metric))
    classes = evaluator.task.classes
    labelled = bool(classes) and first.label is not None and first.classes in (None, classes)
    if not (labelled or reference or metric):
        raise HalfbyteError(_nothing_to_score(classes, first.classes))

    fed, size = FeedBuffer(MemoryBudget(MEMORY_BUDGET)), _batch_size(trial, model, reference)
    names, labels, results, answers = [], [], [], []

    def ready() -> Iterator[Feeds]:
        for sample in asked.progress(itertools.chain([first], stream), "Scoring", first.total):
            if labelled and sample.label is None:
                raise HalfbyteError("only some samples have labels; label all of them or none")
            names.append(sample.name)
            labels.append(sample.label)
            yield (feeds := model.completed(sample.feeds(model.inputs, framing)))
            fed.extend([feeds] if metric else [])

    for feeds in batches(ready(), size):
        count = sample_count(feeds, size)
        wanted = reference.run(_for(reference, feeds)) if reference else None
        results.append(evaluator.compare(model.run(feeds), wanted, count))
        answers += by_sample(wanted, count) if wanted and metric else []
    truth = None if None in labels else np.array(labels)
    bound = metric and BoundMetric(metric, fed, range(len(names)), names, truth, answers)
    evaluation = Evaluation(evaluator.task, results, truth if labelled else None, bound)
    evaluation.check_labels()
    return evaluation.scores()


def _for(reference: Runner, feeds: Feeds) -> Feeds:
    """The reference may name its inputs differently."""
    names = [spec.name for spec in reference.inputs]
    if len(names) != len(feeds):
        raise HalfbyteError("the two models have different inputs; check the reference")
    return feeds if set(names) == set(feeds) else dict(zip(names, feeds.values(), strict=True))


def _batch_size(sample: Feeds, model: Runner, reference: Runner | None) -> int:
    if not model.batches(sample) or (reference and not reference.batches(_for(reference, sample))):
        return 1
    return max(1, min(64, _BATCH_BYTES // sum(array.nbytes for array in sample.values())))


def _nothing_to_score(classes: int | None, folders: int | None) -> str:
    if classes is None:
        return (
            "the model's output is not class scores, so it needs --reference or --metric; give one"
        )
    cause = (
        f"the {folders} class folders do not match the model's {classes} classes"
        if folders
        else "the data has no labels"
    )
    return f"{cause}; add a labels.txt of 'FILE CLASS_NUMBER' lines, or give --reference"

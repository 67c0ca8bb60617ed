"""Score a file in stock ONNX Runtime."""

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.memory import reusing_memory
from halfbyte._support.progress import Tracker, untracked
from halfbyte._support.spill import MemoryBudget
from halfbyte.api.sources import check_data, open_runner
from halfbyte.data.calibration import MEMORY_BUDGET
from halfbyte.data.preprocessing import Levels, Preprocessing, Size
from halfbyte.data.sources import batches, read_samples
from halfbyte.onnxkit.batching import Feeds, sample_count
from halfbyte.recipes.settings import check_count
from halfbyte.scoring.metrics import Scores, Tally, class_count
from halfbyte.scoring.user_metric import MetricRecord, load_metric

_BATCH_BYTES = 2 << 20


@reusing_memory()
def evaluate(
    model: Any,
    data: Any,
    reference: Any = None,
    *,
    samples: int | None = None,
    metric: Any = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    bgr: bool | None = None,
    seed: int = 0,
    threads: int | None = None,
    progress: Tracker = untracked,
) -> Scores:
    """Return top-1 accuracy if `data` has labels, the distance from `reference`, and the `metric`.

    Images are preprocessed as the file remembers, unless the arguments say otherwise. `samples`
    limits the run to a subset.
    """
    check_count("--samples", samples)
    check_count("--threads", threads)
    check_count("--seed", seed, 0)
    check_data(data)
    metric = load_metric(metric)
    given = Preprocessing(mean, std, resize, crop, bgr)
    session, preprocessing, data = open_runner(model, given, data, threads)
    judge = None
    if reference is not None:
        judge, preprocessing, data = open_runner(reference, preprocessing, data, threads, session)

    def judged(feeds: Feeds) -> Feeds:  # The reference may name its inputs differently.
        names = [spec.name for spec in judge.inputs] if judge else [*feeds]
        if len(names) != len(feeds):
            raise HalfbyteError("the two models have different inputs; check the reference")
        return feeds if set(names) == set(feeds) else dict(zip(names, feeds.values(), strict=True))

    stream = read_samples(data, session, limit=samples, seed=seed, labelled=True)
    first = next(stream)
    trial = session.completed(first.feeds(session.inputs, preprocessing))
    classes = class_count(session.run(trial))
    labelled = bool(classes) and first.label is not None and first.classes in (None, classes)
    if not labelled and judge is None and metric is None:
        raise HalfbyteError(_nothing_to_score(classes, first.classes))

    size = 1
    if session.batches(trial) and (judge is None or judge.batches(judged(trial))):
        size = max(1, min(64, _BATCH_BYTES // sum(array.nbytes for array in trial.values())))
    tally, record = Tally(session.selected), MetricRecord(MemoryBudget(MEMORY_BUDGET))
    tracked = progress(itertools.chain([first], stream), "Scoring", first.total)
    fed, labels = itertools.tee(tracked)
    ready = (session.completed(sample.feeds(session.inputs, preprocessing)) for sample in fed)
    for feeds in batches(ready, size):
        count = sample_count(feeds, size)
        batch = list(itertools.islice(labels, count))
        truth = [sample.label for sample in batch]
        if labelled and None in truth:
            raise HalfbyteError("only some samples have labels; label all of them or none")
        wanted = judge.run(judged(feeds)) if judge else None
        outputs = session.run(feeds)
        tally.add(count, outputs, wanted, np.array(truth) if labelled else None)
        if metric:
            record.add(feeds, outputs, wanted, [sample.name for sample in batch], truth)
    return replace(tally.scores(), **record.scores(metric)) if metric else tally.scores()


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

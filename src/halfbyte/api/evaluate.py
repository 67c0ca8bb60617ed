"""Score a file in stock ONNX Runtime."""

import itertools
from collections import deque
from collections.abc import Iterator

import numpy as np

from halfbyte._support.errors import HalfbyteError
from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.api.options import Evaluate, takes
from halfbyte.api.sources import check_data, open_runner, preprocessing_of
from halfbyte.data.calibration import MEMORY_BUDGET, Origin
from halfbyte.data.samples import Sample
from halfbyte.data.sources import batches, read_samples
from halfbyte.data.targets import Target
from halfbyte.onnxkit.batching import Feeds, sample_count
from halfbyte.onnxkit.runtime import Runner
from halfbyte.scoring import evidence
from halfbyte.scoring.evaluator import Compared, Evaluator, Scores
from halfbyte.scoring.sample_set import suits
from halfbyte.scoring.user_metric import BoundMetric, load_metric
from halfbyte.tasks import Tasks

_BATCH_BYTES = 2 << 20


@takes(Evaluate)
def evaluate(asked: Evaluate) -> Scores:
    """Return the task's metric, or the user's `metric`, and the distance from `reference`.

    The task and the preprocessing are those that the file remembers, unless the arguments say
    otherwise. `samples` limits the run to a subset.
    """
    check_data(asked.data)
    metric, threads, reference = load_metric(asked.metric), asked.threads, None
    model, framing, data, task = open_runner(
        asked.model, preprocessing_of(asked), asked.data, threads
    )
    if asked.reference is not None:
        reference, framing, data, _ = open_runner(asked.reference, framing, data, threads, model)

    def read(sample: Sample) -> tuple[Feeds, Origin, Target | None]:
        feeds = model.completed(sample.feeds(model.inputs, framing))
        return (feeds, Origin.of(sample), sample.target(model.inputs, framing))

    stream = read_samples(data, model, limit=asked.samples, seed=asked.seed, labelled=True)
    first = next(stream)
    samples = map(read, asked.progress(itertools.chain([first], stream), "Scoring", first.total))
    head = list(itertools.islice(samples, evidence.SAMPLES))
    shown, origins, targets = (list(column) for column in zip(*head, strict=True))
    known = None if None in targets else targets
    run = (lambda feeds: reference.run(_for(reference, feeds))) if reference else None
    tasks = evidence.tasks_of(model, shown, asked.task or task, origins, known, run)
    truth = known or evidence.class_targets(origins[:1])
    # A metric may read boxes, masks and other targets in its own way.
    labelled = bool(truth and not (known and metric) and suits(truth, first.classes, tasks))
    if not (labelled or reference or metric):
        raise HalfbyteError(_nothing_to_score(tasks, first.classes, targets[0]))

    fed, size = FeedBuffer(MemoryBudget(MEMORY_BUDGET)), _batch_size(shown[0], model, reference)
    origins, targets, waiting = [], [], deque[Target]()

    def ready() -> Iterator[Feeds]:
        for feeds, origin, target in itertools.chain(head, samples):
            own = [*filter(None, [target])] if known else evidence.class_targets([origin])
            if labelled and not own:
                raise HalfbyteError("only some samples have labels; label all of them or none")
            waiting.extend(own if labelled and own else ())
            if metric:
                origins.append(origin)
                targets.append(target)
                fed.extend([feeds])
            yield feeds

    def outputs() -> Iterator[Compared]:
        for feeds in batches(ready(), size):
            count = sample_count(feeds, size)
            wanted = run(feeds) if run else None
            truth = [waiting.popleft() for _ in range(count)] if labelled else None
            yield model.run(feeds), wanted, count, truth

    evaluation = Evaluator(tasks, model.selected, bool(metric)).evaluate(outputs())
    evaluation.check_labels()
    if metric:
        names, labels = [x.name for x in origins], [x.label for x in origins]
        answers = evaluation.reference.batches if evaluation.reference else ()
        bound = BoundMetric(
            metric,
            fed,
            range(len(names)),
            names,
            None if None in labels else np.array(labels),
            [sample for batch in answers for sample in batch.outputs],
            None if None in targets else targets,
        )
        evaluation = evaluation.with_metric(bound)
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


def _nothing_to_score(tasks: Tasks, folders: int | None, target: Target | None) -> str:
    task = tasks.lead
    if task.name == "detect" and not task.measured:
        return (
            "this detector's boxes cannot be decoded from its outputs; give --metric or --reference"
        )
    if target is not None:
        return (
            f"{target.source} is no label for a model whose task is {task.name}; give --task, "
            "--metric or --reference"
        )
    if task.classes is None:
        return (
            f"the model's output is not class scores ({tasks.names}), and the data has no labels "
            "for it; give those, --reference or --metric"
        )
    cause = (
        f"the {folders} class folders do not match the model's {task.classes} classes"
        if folders
        else "the data has no labels"
    )
    return f"{cause}; add a labels.txt of 'FILE CLASS_NUMBER' lines, or give --reference"

"""Time the steps of a segment one by one."""

from dataclasses import dataclass
from functools import partial

from halfbyte._support.timing import median_milliseconds
from halfbyte.engine.runners import KernelRunner
from halfbyte.format.pieces import Piece
from halfbyte.onnxkit.batching import Feeds


@dataclass(frozen=True)
class StepTime:
    """`products` counts the multiplications really needed: Winograd saves five in nine."""

    name: str
    kernel: str
    milliseconds: float
    products: int


def time_steps(runner: KernelRunner | Piece, values: Feeds, rounds: int) -> list[StepTime]:
    if isinstance(runner, KernelRunner):
        feeds = runner.feeds(values)
        with runner.borrowed(feeds) as plan:
            if plan:
                plan.run(feeds, runner.pool)  # Points the plan at these arrays.
                each = (slice(index, index + 1) for index in range(len(plan.steps)))
                calls = [partial(plan.run_steps, x, runner.pool) for x in each]
                return [
                    StepTime(x.name, x.kernel.name, ms, round(x.products * x.kernel.product_share))
                    for x, ms in zip(plan.steps, median_milliseconds(calls, rounds), strict=True)
                ]
    (milliseconds,) = median_milliseconds([partial(runner.run, values)], rounds)
    return [StepTime("other nodes", "ONNX Runtime", milliseconds, 0)]

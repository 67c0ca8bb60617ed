"""Decide whether a quantized model still resembles the float one, output by output."""

from collections.abc import Sequence

import onnx_ir as ir

from halfbyte.onnxkit.nodes import is_probability
from halfbyte.scoring.evaluator import Evaluation

# An output has collapsed when its error holds this share of the float output's variance.
_COLLAPSED_SHARE = 0.5


def collapsed_output(
    outputs: Sequence[ir.Value], held_out: Evaluation, wider: Evaluation
) -> ir.Value | None:
    """Return the first output that has collapsed, if any has.

    A few samples may show too little of an output's variance, so `wider` may add fitted ones.
    """
    verdicts: dict[int, bool | None] = {}
    for part, points in zip(wider.tasks.parts, wider.parts, strict=True):
        verdicts |= dict.fromkeys(part.outputs, part.task.has_collapsed(points.columns))
    for index, (output, *views) in enumerate(zip(outputs, held_out.sums, wider.sums, strict=True)):
        if verdicts[index]:
            return output
        silent = is_probability(output) and not views[1].loud  # Neither model finds anything here.
        if verdicts[index] is None and not silent:
            noise = max((view.sure_noise / view.size for view in views if view.size), default=0)
            if noise > _COLLAPSED_SHARE * max(view.power for view in views) + 1e-30:
                return output
    return None

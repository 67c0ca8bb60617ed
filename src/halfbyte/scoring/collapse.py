"""Decide whether a quantized model still resembles the float one, output by output."""

from collections.abc import Sequence

import onnx_ir as ir

from halfbyte.onnxkit.nodes import produced_by
from halfbyte.scoring.evaluator import Evaluation

# An output has collapsed when its error holds this share of the float output's variance.
_COLLAPSED_SHARE = 0.5
_REARRANGING = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat")


def collapsed_output(
    outputs: Sequence[ir.Value], held_out: Evaluation, wider: Evaluation, labelled: bool | None
) -> ir.Value | None:
    """Return the first output that has collapsed, if any has.

    A few samples may show too little of an output's variance, so `wider` may add fitted ones.
    `labelled` is as for `Task.harmful_share`.
    """
    if wider.task.harmful_share(wider.columns, labelled) <= _COLLAPSED_SHARE:
        return None
    for output, *views in zip(outputs, held_out.sums, wider.sums, strict=True):
        if _is_probability(output) and not views[1].loud:  # Neither model finds anything here.
            continue
        noise = max((view.sure_noise / view.size for view in views if view.size), default=0)
        if noise > _COLLAPSED_SHARE * max(view.power for view in views) + 1e-30:
            return output
    return None


def _is_probability(value: ir.Value | None) -> bool:
    if node := produced_by(value, *_REARRANGING):
        parts = node.inputs if node.op_type == "Concat" else node.inputs[:1]
        return all(map(_is_probability, parts))
    return produced_by(value, "Sigmoid") is not None

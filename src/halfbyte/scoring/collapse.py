"""Decide whether a quantized model still resembles the float one, output by output."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from halfbyte.onnxkit.nodes import produced_by
from halfbyte.scoring.metrics import Signal, choices, class_count, log_chances, sample_errors

# An output has collapsed when its error holds this share of the float output's variance.
_COLLAPSED_SHARE = 0.5
# Whole numbers, such as flags, change by a step wherever the float value lay near a threshold.
CHANCE_STEPS = 3
_SILENT_PROBABILITY = 0.1
_LEAST_CLASSES = 10
_LEAST_CONFIDENCE = 0.2
_REARRANGING = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat")


class CollapseCheck:
    """Gathers the two models' `outputs` on held-out samples, and on fitted ones if those are few.

    `classifier` is True if the data has class labels, and False if it has float targets.
    """

    def __init__(self, outputs: Sequence[ir.Value], classifier: bool | None) -> None:
        self._probabilities = [_is_probability(value) for value in outputs]
        self._classifier = classifier
        # By output, whether each sample's mean is taken out, and whether the samples are held out.
        self._signals: dict[tuple[int, bool, bool], Signal] = defaultdict(Signal)
        self._whole = [True] * len(outputs)
        self._peaks = [0.0] * len(outputs)
        self._chosen: list[np.ndarray] = []
        self._confidences: list[np.ndarray] = []

    def add(
        self, count: int, got: Sequence[np.ndarray], wanted: Sequence[np.ndarray], held_out: bool
    ) -> None:
        classes = class_count(wanted, count) or 0
        for index, (ours, theirs) in enumerate(zip(got, wanted, strict=True)):
            if theirs.dtype.kind not in "biuf":
                continue
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            self._whole[index] &= is_whole(theirs)
            self._peaks[index] = max(
                self._peaks[index], *(x.max(initial=0) for x in (ours, theirs))
            )
            for centred in (False, True)[: 1 + bool(classes)]:
                a, b = (_centred(x) if centred else x for x in (ours, theirs))
                noise = float(sample_errors(a, b, count).sum())
                self._signals[index, centred, held_out] += Signal.of(b, noise)
        if classes >= _LEAST_CLASSES:
            self._chosen.append(choices(wanted))
            self._confidences.append(np.exp(log_chances(wanted[0], False)).max(1))

    @property
    def has_whole_numbers(self) -> bool:
        return any(self._whole)

    def collapsed(self) -> int | None:
        """Return the number of the first output that has collapsed, if any has."""
        for index, is_probability in enumerate(self._probabilities):
            if is_probability and self._peaks[index] < _SILENT_PROBABILITY:
                continue  # Both models find nothing in these samples.
            # A shift of all scores changes no class.
            forms = (False, True) if self._are_class_scores(index) else (False,)
            if min(self._share(index, centred) for centred in forms) > _COLLAPSED_SHARE:
                return index
        return None

    def _are_class_scores(self, index: int) -> bool:
        """With no labels to say so, scores must be many, and favour classes that vary."""
        if (index, True, True) not in self._signals or self._classifier is not None:
            return (index, True, True) in self._signals and bool(self._classifier)
        if not self._chosen:
            return False
        confidence = np.concatenate(self._confidences).mean()
        return bool(confidence > _LEAST_CONFIDENCE and np.ptp(np.concatenate(self._chosen)))

    def _share(self, index: int, centred: bool) -> float:
        """A few samples may show too little of an output's variance, so the fitted ones help."""
        held_out = self._signals[index, centred, True]
        views = [x for x in (held_out, held_out + self._signals[index, centred, False]) if x.size]
        allowed = CHANCE_STEPS * self._whole[index]
        noise = max(((x.noise - allowed) / x.size for x in views), default=0)
        return noise / (max((x.power for x in views), default=0) + 1e-30)


def is_whole(output: np.ndarray) -> bool:
    return output.dtype.kind != "f" or np.array_equal(output, output.round())


def _centred(scores: np.ndarray) -> np.ndarray:
    return scores - np.nan_to_num(scores, posinf=0, neginf=0).mean(1, keepdims=True)


def _is_probability(value: ir.Value | None) -> bool:
    if node := produced_by(value, *_REARRANGING):
        return all(
            map(_is_probability, node.inputs if node.op_type == "Concat" else node.inputs[:1])
        )
    return produced_by(value, "Sigmoid") is not None

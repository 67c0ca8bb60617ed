"""A model's answer for one sample, as facts for JSON and as words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from halfbyte.data.targets import IGNORED, Boxes

Facts = dict[str, Any]

_SHOWN_VALUES = 8


def box_facts(boxes: Boxes, names: Mapping[int, str]) -> Facts:
    assert boxes.scores is not None
    rows = zip(boxes.classes.tolist(), boxes.scores.tolist(), boxes.corners.tolist(), strict=True)
    return {
        "boxes": [
            {"class": number}
            | ({"name": names.get(number)} if names else {})
            | {"score": round(score, 4), "corners": [round(x, 1) for x in corners]}
            for number, score, corners in rows
        ]
    }


def mask_facts(mask: np.ndarray, names: Mapping[int, str]) -> Facts:
    """Return the classes that occur, the largest first, with their shares of the pixels seen."""
    counts = np.bincount(mask[mask > IGNORED])
    return _largest("shares", counts / counts.sum(), int(np.count_nonzero(counts)), names)


def class_facts(chances: np.ndarray, names: Mapping[int, str], count: int) -> Facts:
    return _largest("probabilities", chances, count, names)


def _largest(key: str, values: np.ndarray, count: int, names: Mapping[int, str]) -> Facts:
    best = np.argsort(-values, kind="stable")[:count].tolist()
    # One name is that of a single output, whose classes here are 0 and 1.
    named = {"names": [names.get(number) for number in best]} if len(names) > 1 else {}
    return {"classes": best, **named, key: values[best].tolist()}


def label(number: int, name: str | None) -> str:
    return f"{number} {name}" if name else str(number)


def phrases(facts: Facts) -> list[str]:
    """Return the parts of one line about an answer."""
    if "boxes" in facts:
        count = len(facts["boxes"])
        return [f"{count or 'no'} box{'' if count == 1 else 'es'}"]
    if (values := facts.get("values")) is not None:
        more = [f"... ({len(values)} values)"] if len(values) > _SHOWN_VALUES else []
        return [f"{x:.4g}" for x in values[:_SHOWN_VALUES]] + more
    labels = map(label, facts["classes"], facts.get("names") or [None] * len(facts["classes"]))
    shares = facts["shares" if "shares" in facts else "probabilities"]
    return [f"{text} ({share:.1%})" for text, share in zip(labels, shares, strict=True)]

"""Let layers that share a weight keep sharing it, so that the file stores it once."""

from collections.abc import Hashable, Mapping
from dataclasses import replace

import numpy as np

from halfbyte.format.records import Quantization, QuantizedLayer
from halfbyte.graph.twins import by_weight
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.stages.units import needs_conversion
from halfbyte.simulate.recording import integer_input

_SHARED_BITS = 8
# Fitting is worth more than a saving under this share of all the weights' bits, or this many.
_LEAST_SHARE, _LEAST_BITS = 0.05, 8 * 2000


def round_shared_weights(plan: Plan) -> Plan:
    """A fit suits one layer's inputs, so each use of a weight would get codes of its own. Its
    nearest 8-bit codes suit them all, and from three uses on they take less room than 4-bit ones.
    """
    stored = {names[0]: plan.widths[names[0]].weights for names in plan.twins}
    total = sum(bits * plan.network.layer(name).weight.size for name, bits in stored.items())
    chosen: list[str] = []
    for same in by_weight(plan.layers):
        widths = [plan.widths[layer.name] for layer in same]
        saved = (sum(stored.get(x.name, 0) for x in same) - _SHARED_BITS) * same[0].weight.size
        free = all(x.weights == _SHARED_BITS or not x.kept for x in widths)
        worthwhile = saved >= max(_LEAST_SHARE * total, _LEAST_BITS)
        if free and worthwhile and not any(needs_conversion(plan, x) for x in same):
            chosen += [layer.name for layer in same]
    wide = {x: replace(plan.widths[x], weights=_SHARED_BITS, end=False, kept=True) for x in chosen}
    return replace(
        plan.pinning(chosen), rounded=plan.rounded | {*chosen}, widths={**plan.widths, **wide}
    )


def with_shared_codes(plan: Plan, drafts: Mapping[str, QuantizedLayer]) -> Quantization:
    """Return the drafted model, with one array for the layers that will get the same codes."""
    keys: dict[str, Hashable] = {
        x.name: (twins[0].name, id(integer_input(plan.grids, x)))
        for twins in plan.twin_layers
        for x in twins
    }
    for same in by_weight(x for x in plan.layers if x.name in plan.rounded):
        keys |= {x.name: same[0].name for x in same}
    codes: dict[Hashable, np.ndarray] = {}
    records = {k: replace(x, codes=codes.setdefault(keys[k], x.codes)) for k, x in drafts.items()}
    return replace(plan, records=records).quantization()

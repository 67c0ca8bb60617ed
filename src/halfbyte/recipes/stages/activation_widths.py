"""Move the bits of narrow activations to where the output gains most."""

import math
from dataclasses import replace

import torch

from halfbyte.format import winograd
from halfbyte.methods.allocation import cheapest_steps
from halfbyte.methods.ranges import search_range
from halfbyte.onnxkit.nodes import name_of
from halfbyte.recipes.plan import Plan
from halfbyte.recipes.storage import keeps_winograd


def allocate_activation_bits(plan: Plan) -> Plan:
    """The sum of bits over the elements of layer inputs does not grow."""
    readers = {x: list(map(plan.network.layer, x.readers)) for x in plan.quantizers if x.bits < 8}
    movable = {x: own for x, own in readers.items() if all(map(plan.is_movable, own))}
    if not (movable and plan.settings.allocation):
        return plan
    least, shapes = max(2, plan.settings.activations - 1), plan.network.shapes
    costs = torch.full((len(movable), 9 - least), math.inf, dtype=torch.float32)
    for row, (quantizer, layers) in zip(costs, movable.items(), strict=True):
        narrow = any(keeps_winograd(plan, layer) for layer in layers)
        for bits in range(least, (winograd.INPUT_BITS if narrow else 8) + 1):
            row[bits - least] = search_range(plan.summary(quantizer.measured), bits)[1]
    sizes = [sum(math.prod(shapes[name_of(x.input)]) for x in own) for own in movable.values()]
    budget = (plan.settings.activations - least) * sum(sizes)
    steps = cheapest_steps(costs, torch.tensor(sizes), budget).tolist()
    moved = {x: replace(x, bits=least + step) for x, step in zip(movable, steps, strict=True)}
    return replace(plan, quantizers=tuple(moved.get(x, x) for x in plan.quantizers))

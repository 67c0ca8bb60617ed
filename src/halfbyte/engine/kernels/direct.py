"""Any convolution or dense layer, as one product of its windows and its weights.

There is a panel for each block of outputs (see `_panels`). Its steps go through the window as the
input lies in memory, and those that only other groups read are zero, and so are dropped:

    tap (0, 0)                    │ tap (0, 1)       │ … │ tap (1, 0)
    inputs 0-3 │ inputs 4-7 │ …   │ inputs 0-3 │ …   │   │ inputs 0-3 │ …
"""

from typing import Any

import numpy as np

from halfbyte.engine.examples import Example
from halfbyte.engine.kernels._ending import SOURCES, SUMS, finish
from halfbyte.engine.kernels._layers import Layer, LayerKernel, list_windows
from halfbyte.engine.kernels._multiplier import multiply
from halfbyte.engine.kernels._panels import Weights, as_panels
from halfbyte.engine.linking import routine
from halfbyte.engine.steps import Task
from halfbyte.engine.tensors import padded

# Memory limits a dense layer this large, so its panels are packed where they fit 4 bits.
_LEAST_PACKED_WEIGHTS = 1 << 22


@routine
def _loop(isa: Any, step: Any, task: Task) -> None:
    count, scratch = list_windows(step, task), task.scratch
    for block in range(task.first_block, task.stop_block):
        multiply(isa, step, block, scratch + SOURCES, count, np.int64(0), scratch + SUMS)
        finish(isa, step, scratch, count, block)


class Direct(LayerKernel):
    name, operators, loop = "direct", ("Conv", "Gemm"), staticmethod(_loop)

    def lay_out(self, layer: Layer) -> Weights:
        (outputs, inputs, height, width), block = layer.codes.shape, layer.isa.block
        channels = padded(inputs * layer.groups, 4)
        dense = np.zeros((padded(outputs, block), height, width, channels), np.int8)
        for group, own in enumerate(np.split(layer.codes, layer.groups)):
            rows = slice(group * len(own), (group + 1) * len(own))
            dense[rows, ..., group * inputs : (group + 1) * inputs] = own.transpose(0, 2, 3, 1)
        places = layer.tap_places()[:, None] + np.arange(0, channels, 4)[:, None] * [0, 1]
        words = dense.view(np.int32).reshape(len(dense) // block, block, -1).transpose(0, 2, 1)
        packs = layer.codes.size >= _LEAST_PACKED_WEIGHTS and layer.sides == (1, 1)
        arrays, excess = as_panels(layer.isa, words, places.reshape(-1, 2), layer.top_code, packs)
        return Weights(arrays, excess.ravel()[:outputs])

    def example(self, example: Example) -> None:
        """Panels of one run and of several, packed ones, and inputs of four bytes a position."""
        count, channels, weights = example.count, example.channels, example.weights
        picture, colours = example.input(1, 1 + count % 4, 3, count), 1 + count % 4
        example.layer(picture, weights(channels, colours, 3, 3, reach=64))
        source, flat = example.image(), example.input(count, 16 + channels)
        example.layer(source, weights(channels, channels, 1, 1, reach=2), stride=3)
        for reach, gaps in ((8, False), (128, True)):
            example.layer(source, weights(channels, channels, 3, 3, reach=reach))
            example.layer(flat, weights(channels, 16 + channels, reach=8, gaps=gaps))
        if count <= 8:  # Two groups of packed rows.
            shape = _LEAST_PACKED_WEIGHTS // 256 // 2, 256
            halves = [weights(*shape, reach=8, gaps=gaps) for gaps in (False, True)]
            halves[0][:64] //= 8  # Only weights this small make one run where sums are int16.
            example.layer(example.input(count, 256), np.concatenate(halves))

"""The directions in which the guided search moves gains, biases and activation ranges."""

import numpy as np

from halfbyte.data.calibration import Calibration
from halfbyte.evolution.candidates import Rescaling
from halfbyte.evolution.layer_fitness import LayerEvolution
from halfbyte.format.records import Quantization
from halfbyte.recipes.float_model import FloatModel
from halfbyte.simulate.distillation import Descent, Distillation, Teacher

_ROUNDS, _STEPS = 2, (16, 64)  # A generation sees each sample twice, within these limits.
_FEW_OUTPUTS = 8


class Guide(Distillation):
    """Divides the descent's direction into parts that evolve separately, and adds a few others."""

    def __init__(
        self,
        evolution: LayerEvolution,
        origin: Quantization,
        model: FloatModel,
        calibration: Calibration,
        batch: int,
        seed: int,
    ) -> None:
        teacher = Teacher(model.network, model.loss)
        stretches = evolution.plan.settings.scales != "fixed-point"
        layers = evolution.pairs, evolution.mutable
        super().__init__(teacher, origin, *layers, stretches, calibration, batch, seed)
        self.steps = int(np.clip(_ROUNDS * len(calibration.fitted) // batch, *_STEPS))

    def parts(self, descent: Descent) -> list[np.ndarray]:
        """Divide the direction into that of the ranges, the early layers and the late ones."""
        layers = list(self._simulation.layers.values())
        kind = np.zeros(len(self._start), int)
        for depth, layer in enumerate(layers):
            for parameter in (layer.scale, layer.bias):
                kind[self._places[parameter]] = 1 + 2 * depth // len(layers)
        return [descent.direction * (kind == own) for own in range(3)]

    def output_moves(self, descent: Descent) -> list[np.ndarray]:
        """Return moves of the last layers: a factor of e, and a shift by one deviation. A few
        channels shift one by one, and more of them together."""
        last = self._float.last_layers()
        layers = [self._simulation.layers[k] for k, x in self._pairs.items() if x.name in last]
        free = self._free_channels()
        gains = self._marked([layer.scale for layer in layers]) & free
        biases = self._marked([layer.bias for layer in layers]) & free
        singly = (np.arange(len(free)) == place for place in np.flatnonzero(biases))
        shifted = singly if biases.sum() <= _FEW_OUTPUTS else [biases]
        moves = [gains.astype(np.float32), *(descent.spread * own for own in shifted)]
        return [move for move in moves if move.any()]

    def rescaling(self, descent: Descent, move: np.ndarray) -> Rescaling:
        return Rescaling.between(self._origin, self.moved(descent, move))

"""Run pieces of a network that is still being made, on this processor's fastest kernels."""

from halfbyte.engine.isa import choose
from halfbyte.engine.lowering import WeightCache
from halfbyte.engine.runners import KernelRunner
from halfbyte.engine.segments import divide
from halfbyte.engine.soundness import kernels_are_sound
from halfbyte.format.pieces import Runnable
from halfbyte.format.records import Quantization
from halfbyte.onnxkit.nodes import name_of


def kernels_are_ready() -> bool:
    return kernels_are_sound(choose())


def kernels_cover(network: Quantization) -> bool:
    """Say whether fast kernels can run every node, and give outputs in float."""
    native = [segment.native for segment in divide(network, everywhere=True)] == [True]
    coded = any(name_of(value) in network.activations for value in network.model.graph.outputs)
    return choose().beats_runtime and native and not coded and kernels_are_ready()


class KernelLoader:
    """Lays out a layer's weights only once, for as long as it has the same array of codes."""

    def __init__(self) -> None:
        self._weights: WeightCache = {}

    def load(self, piece: Quantization) -> Runnable:
        """The piece must be of a covered network. It takes and gives codes at every grid."""
        (segment,) = divide(piece, everywhere=True)
        runner = KernelRunner(piece, segment, choose(), 1, None, self._weights)
        names = [name_of(value) for value in piece.model.graph.outputs]
        return lambda feeds: [*map(runner.run(feeds).__getitem__, names)]

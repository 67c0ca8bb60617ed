"""An Add that joins the ending of the layer before it, whose own result is then never stored."""

from halfbyte.engine.examples import Example
from halfbyte.engine.kernels.arithmetic import Arithmetic, operands
from halfbyte.engine.lowering import Lowering, Operation
from halfbyte.engine.tensors import Tensor, require
from halfbyte.onnxkit.nodes import name_of


class ResidualSum(Arithmetic):
    name, operators, loop = "residual sum", ("Add",), None

    def lower(self, lowering: Lowering, operation: Operation) -> Tensor:
        (name, source, other), coding = operands(lowering, operation), operation.coding
        require(name in lowering.makers and lowering.uses[name] == 1 and source.lies_like(other))
        layer = lowering.makers[name]
        require(layer.has_ending and layer.tensors.keys() == {"source", "target"})
        for step in lowering.steps[lowering.steps.index(layer) :]:  # The other must be complete.
            written = (step.tensors[role] for role in ("target", "copy") if role in step.tensors)
            require(all(tensor.buffer is not other.buffer for tensor in written))
        gain, other_gain = source.coding.scale / coding.scale, other.coding.scale / coding.scale
        shift = -gain * source.coding.zero - other_gain * other.coding.zero
        layer.numbers |= {"gain": gain, "other_gain": other_gain, "shift": shift}
        layer.tensors |= {"target": lowering.tensor_like(source, coding), "other": other}
        lowering.makers[name_of(operation.output)] = layer
        return layer.tensors["target"]

    def example(self, example: Example) -> None:
        a = example.image()
        b = example.layer(a, example.weights(example.channels, 1, 1, 3, reach=2))
        total = example.node("Add", [a, b], example.values[a] + example.values[b])
        example.node("Identity", [total], example.values[total], bits=6)  # The ending's copy.
        example.node("Identity", [total], example.values[total])

"""Declare the oldest opset that a model's operators allow."""

import onnx
import onnx_ir as ir

from halfbyte.format.nodes import attribute

_OLDEST = 13  # The first with per-channel QDQ.
# Later versions of these only add types, attributes and optional inputs, which the checker sees.
_STABLE = frozenset(
    """Add AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape Conv
    ConvTranspose DequantizeLinear Div Equal Flatten Gather Gemm GlobalAveragePool HardSigmoid
    Identity LeakyRelu MaxPool Mul Pow PRelu QuantizeLinear Relu Reshape Resize Shape Split Squeeze
    Sub Transpose Unsqueeze Where""".split()  # noqa: SIM905
)


def lowest_opset(proto: onnx.ModelProto) -> onnx.ModelProto:
    """Return the model at the oldest opset from 13 at which every node is valid and unchanged."""
    model = ir.from_proto(proto)
    current = model.opset_imports[""]
    nodes = [node for node in ir.traversal.RecursiveGraphIterator(model.graph) if not node.domain]
    needed = _OLDEST
    for node in nodes:
        schema = onnx.defs.get_schema(node.op_type, current)
        for name, declared in schema.attributes.items():  # Defaults need no saying.
            default = declared.default_value
            if (
                default.name
                and attribute(node, name) == ir.serde.deserialize_attribute(default).value
            ):
                del node.attributes[name]
        needed = max(needed, _OLDEST if node.op_type in _STABLE else schema.since_version)
    for opset in range(needed, current):
        model.opset_imports[""] = opset
        model.ir_version = onnx.helper.find_min_ir_version_for(
            [onnx.helper.make_opsetid("", opset)]
        )
        older = ir.to_proto(model)
        try:
            onnx.checker.check_model(older, full_check=True)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
            continue
        return older
    return proto

"""Every operator in the table, and every kernel's example, on every instruction set."""

import numpy as np
import onnx_ir as ir
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from qdq import LEVELS, assert_all_equal, built, grid, layer, native, pair, stock

from halfbyte.engine import segments
from halfbyte.engine.isa import available
from halfbyte.engine.kernels import KERNELS, KINDS
from halfbyte.engine.soundness import planned_examples
from halfbyte.format.reader import read
from halfbyte.onnxkit.nodes import is_op

OPERATORS = [
    "y = Relu(a)",
    "y = Sigmoid(a)",
    "y = HardSigmoid<alpha=0.3>(a)",
    "y = LeakyRelu<alpha=0.1>(a)",
    "y = Identity(a)",
    "y = GlobalAveragePool(a)",
    "b = Identity(a) y = Add(a, b)",
    "b = Identity(a) s = Add(b, a) y = Relu(s)",
    "b = GlobalAveragePool(a) y = Mul(b, a)",
    "y = Mul(a, k)",
    "b = Identity(a) y = Concat<axis=1>(a, b, a)",
    "b = Conv<pads=[1, 1, 1, 1]>(a) s = Add(a, b) c = Relu(s) y = Identity(c)",
    "b = Conv<pads=[1, 1, 1, 1]>(a) c = Identity(b) y = Add(c, b)",
    'b = Conv<auto_pad="SAME_LOWER", strides=[2, 1]>(a) y = Identity(b)',
    "y = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1]>(a)",
    "y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(a)",
    "y = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1>(a)",
    "y = AveragePool<kernel_shape=[3, 3], strides=[2, 3], pads=[1, 1, 0, 0]>(a)",
]


@pytest.mark.parametrize("body", OPERATORS)
@settings(max_examples=5)
@given(st.integers(1, 40), pair(3, 37), st.integers(0, 60), st.sampled_from([6, 8]))
def test_each_operator_is_within_a_step_of_onnx_runtime(body, channels, sides, zero, bits):
    assume(channels > 1 or "k)" not in body)
    rng = np.random.default_rng(channels)
    x = rng.normal(0, 2, (2, channels, *sides)).astype("f4")
    grids = {"a": grid(0.053, zero, bits), "b": grid(0.031, 90), "c": grid(0.047), "k": grid(0.01)}
    grids = {
        name: x
        for name, x in grids.items()
        if name == "a" or f"{name} =" in body or f"{name})" in body
    }
    grids["y"] = grid(0.061, 0 if "y = Relu" in body else 30, bits)
    layers = {"b": layer(rng.integers(-8, 8, (channels, channels, 3, 3)), -0.004, 9)}
    factors = rng.integers(0, 255, (1, channels, 1, 1)) * 0.01
    model = built(body, grids, layers if "Conv" in body else {}, k=factors)
    # Optimising, ONNX Runtime would merge two grids in a row into a third.
    wanted = stock(model, {"x": x}, LEVELS.ORT_DISABLE_ALL)
    for name, got in native(model, x, 3)[0].items():
        np.testing.assert_allclose(got, wanted, atol=0.0611, err_msg=name)


def test_each_kernel_has_a_name_of_its_own():
    assert len(KINDS) == len(KERNELS)


def test_an_add_joins_the_layer_before_it():
    grids, layers = dict.fromkeys("aby", grid()), {"b": layer(np.ones((8, 8, 1, 1)))}
    model, x = built("b = Conv(a) y = Add(a, b)", grids, layers), np.ones((1, 8, 2, 2), "f4")
    got, kernels = native(model, x)
    assert kernels == {"quantize", "direct"}
    assert_all_equal(got, 9)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda node: node.attributes.add(ir.AttrFloat32s("strides", [1.0, 1.0])),
        lambda node: node.attributes.add(ir.AttrInt64("auto_pad", 1)),
        lambda node: node.attributes.add(ir.AttrInt64("unheard_of", 1)),
        lambda node: node.attributes.pop("kernel_shape"),
        lambda node: node.resize_inputs(0),
        lambda node: setattr(node, "domain", "other"),
        lambda node: setattr(node, "op_type", "LpPool"),
    ],
)
def test_a_malformed_or_unlisted_node_is_left_to_onnx_runtime(spoil):
    network = read(built("y = MaxPool<kernel_shape=[2, 2]>(a)", dict.fromkeys("ay", grid())))
    (pool,) = (node for node in network.model.graph if is_op(node, "MaxPool"))

    def is_native():
        divided = segments.divide(network, everywhere=True)
        return next(x.native for x in divided if any(op.node is pool for op in x.operations))

    assert is_native()
    spoil(pool)
    assert not is_native()


@pytest.mark.parametrize("isa", available(), ids=lambda isa: isa.name)
@pytest.mark.parametrize("kernel", [x for x in KERNELS if x.loop], ids=lambda kernel: kernel.name)
def test_examples_reach_every_remainder(kernel, isa):
    channels, groups = set(), set()
    for _, plan in planned_examples(kernel, isa):
        for step, record in zip(plan.steps, plan._table, strict=True):
            if step.kernel.name == kernel.name:
                channels.add(record["channels"] % isa.block)
                panels = step.arrays.get("panels", np.zeros((0, 4))).tolist()
                groups |= {(b - a > 1, packed, record["items"]) for _, a, b, packed in panels}
    assert len(channels) == isa.block
    for packed in {"direct": (0, 1), "Winograd": (0,)}.get(kernel.name, ()):
        counts = range(1, 1 + 2 * (4 if packed else isa.rows))
        assert {(several, packed, n) for several in (0, 1) for n in counts} <= groups

"""The tidy graph in torch against the original in ONNX Runtime."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models import Residual, exported, parsed, pictures, run, settled
from torch import nn

from halfbyte.graph.channels import channel_groups, rescale
from halfbyte.graph.executor import Executor
from halfbyte.graph.layers import as_rows
from halfbyte.graph.network import Network

CPU = torch.device("cpu")
RNG = np.random.default_rng(0)


def in_torch(network, x):
    result = Executor(network.model, CPU).run({network.graph.inputs[0].name: x}, network.outputs)
    return result[network.outputs[0]]


def checked_network(model, x):
    network = Network(model, {model.graph.input[0].name: x[:1]}, CPU)
    got = in_torch(network, torch.from_numpy(x)).numpy()
    np.testing.assert_allclose(got, run(model, x), atol=2e-4, rtol=1e-4)
    return network


@pytest.mark.parametrize(
    "body",
    [
        "y = MaxPool<kernel_shape=[3,3], strides=[2,2], pads=[1,1,1,1]>(c)",
        "y = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(c)",
        'y = MaxPool<kernel_shape=[2,2], auto_pad="SAME_UPPER">(c)',
        "y = MaxPool<kernel_shape=[2,2], dilations=[2,2]>(c)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(c)",
        "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(c)",
        "y = AveragePool<kernel_shape=[2,2], pads=[0,0,1,1]>(c)",
        "y = Clip(c, , half)",
        "y = HardSwish(c)",
        "y = HardSigmoid(c)",
        "y = LeakyRelu<alpha=0.2>(c)",
        "y = PRelu(c, slope)",
        'y = Gelu<approximate="tanh">(c)',
        "a = Erf(c) b = Tanh(a) d = Sub(b, c) y = Div(d, half)",
        "a = Softmax<axis=1>(c) y = LogSoftmax(a)",
        "a = Mul(c, slope) y = Add(slope, a)",
        "a = Relu(c) y = BatchNormalization(a, four, four, four, four)",
        "y = BatchNormalization(c, four, four, four, four)",
        "a = Transpose<perm=[0,2,3,1]>(c) y = LayerNormalization(a, four, four)",
        "a = Transpose<perm=[0,2,3,1]>(c) b = MatMul(a, square) y = Add(b, four)",
        "a = ReduceMean(c, spatial) b = Squeeze(a, spatial) y = Unsqueeze(b, spatial)",
        "a = ReduceMean<keepdims=0>(c, spatial) "
        "b = Gemm<alpha=2.0, beta=3.0>(a, square, four) y = Unsqueeze(b, spatial)",
        "a, b = Split<axis=1, num_outputs=2>(c) y = Concat<axis=2>(b, a)",
        "y = Slice(c, starts, ends, spatial)",
        "y = Gather<axis=1>(c, starts)",
        "s = Shape(c) a = Flatten<axis=2>(c) y = Reshape(a, s)",
        "y = Softplus(c)",
    ],
)
def test_operators_match_onnx_runtime(body):
    model = parsed(
        f"g (float[N,3,7,7] x) => (float[N,A,B,C] y) {{ c = Conv(x, w) {body} }}",
        w=RNG.normal(size=(4, 3, 1, 1)),
        half=0.5,
        slope=RNG.normal(size=(4, 1, 1)),
        four=RNG.uniform(0.5, 2, 4),
        square=RNG.normal(size=(4, 4)),
        spatial=[2, 3],
        starts=[1, -3],
        ends=[2**62, -1],
    )
    checked_network(model, pictures(3, side=7))


@given(
    st.integers(1, 3),
    st.sampled_from([1, 2, 4]),
    st.sampled_from(["pads", "SAME_UPPER", "SAME_LOWER"]),
    st.integers(0, 999),
)
def test_patches_times_the_matrix_equal_the_convolution(rank, groups, padding, seed):
    rng = np.random.default_rng(seed)
    kernel, strides, pads = (
        rng.integers(1, 4, rank),
        rng.integers(1, 3, rank),
        rng.integers(0, 3, 2 * rank),
    )
    window = f'auto_pad="{padding}"'
    if padding == "pads":
        window = f"pads={pads.tolist()}, dilations={rng.integers(1, 3, rank).tolist()}"
    sides = ",".join("ABC"[:rank])
    model = parsed(
        f"g (float[N,4,{sides}] x) => (float[N,8,{sides.lower()}] y) "
        f"{{ y = Conv<group={groups}, strides={strides.tolist()}, {window}>(x, w) }}",
        w=rng.normal(size=(8, 4 // groups, *kernel)),
    )
    x = rng.normal(size=(2, 4, *rng.integers(5, 8, rank))).astype("f4")
    (layer,) = checked_network(model, x).layers
    wanted = as_rows(torch.from_numpy(run(model, x)), 1)
    positions, weight = torch.arange(0, len(wanted), 2), torch.tensor(layer.weight)
    got = layer.patches(torch.from_numpy(x), positions) @ layer.to_matrix(weight).mT
    torch.testing.assert_close(
        got.transpose(0, 1).flatten(1), wanted[positions], atol=1e-4, rtol=1e-4
    )
    assert torch.equal(layer.from_matrix(layer.to_matrix(weight)), weight)


def test_an_old_model_with_a_batch_of_one_runs_in_batches():
    model = parsed(
        """g (float[1,3,4,4] x) => (float[1,5] y) {
            c = Conv(x, w) n = BatchNormalization(c, two, two, two, two)
            r = Clip<min=0.0, max=6.0>(n)
            f = Reshape(r, shape) m = MatMul(f, dense) y = Add(m, bias) }""",
        opset=9,
        w=RNG.normal(size=(2, 3, 3, 3)),
        two=[0.5, 2],
        shape=[1, -1],
        dense=RNG.normal(size=(8, 5)),
        bias=RNG.normal(size=(1, 5)),
    )
    network = checked_network(model, pictures(3, side=4))
    assert network.fixed_batch is None
    assert [node.op_type for node in network.graph] == ["Conv", "Clip", "Reshape", "Gemm"]


@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU, nn.Hardswish, nn.LeakyReLU])
def test_rescaling_channels_changes_no_output(activation):
    model, x = exported(settled(Residual, activation)), pictures(2)
    network = checked_network(model, x)
    groups = [
        g for g in dict.fromkeys(channel_groups(network, network.layers).values()) if g.scalable
    ]
    assert len(groups) == 4  # The residual stream, and the outputs of body.0, left.0 and mix.
    for group in groups:
        rescale(network, group, RNG.uniform(0.1, 1, group.producers[0].channels).astype("f4"))
    np.testing.assert_allclose(in_torch(network, torch.from_numpy(x)), run(model, x), atol=1e-4)


def test_gradients_pass_an_operator_that_torch_does_not_run():
    model = parsed(
        "g (float[N,3,7,7] x) => (float[N,4,7,7] y) { c = Conv(x, w) y = Neg(c) }",
        w=np.eye(4, 3).reshape(4, 3, 1, 1),
    )
    x = torch.from_numpy(pictures(8, side=7)).requires_grad_()
    in_torch(checked_network(model, pictures(1, side=7)), x).sum().backward()
    assert x.grad.square().mean() == pytest.approx(1, rel=0.2)


@pytest.mark.parametrize("kernel", [(5,), (1, 1), (3, 2), (2, 3, 4)])
def test_a_convolution_that_covers_its_input(kernel):
    torch.manual_seed(0)
    module = getattr(nn, f"Conv{len(kernel)}d")(3, 4, kernel)
    checked_network(exported(module, (3, *kernel)), RNG.normal(size=(2, 3, *kernel)).astype("f4"))

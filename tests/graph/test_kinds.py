"""One small graph for each kind that users bring. Each must work with default settings."""

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from models import noise, parsed
from torch import nn

import halfbyte
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.onnxkit.runtime import Session
from halfbyte.simulate.simulation import Simulation

rng = np.random.default_rng(0)


def w(*shape):
    return rng.normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def between(middle, shape="N, 3, 12, 12", outputs=8, more="", kind="float", **constants):
    """Return first layer → ReLU → `middle`, which turns `a` into `b` → last layer."""
    ones = [1] * (shape.count(",") - 1)
    text = f"""g ({kind}[{shape}] x{more}) => ({kind}[N, 4, {", ".join("?" * len(ones))}] y)
        {{ f = Conv(x, first) a = Relu(f) {middle} y = Conv(b, last) }}"""
    constants |= {"first": w(8, 3, *ones), "last": w(4, outputs, *ones)}
    if kind == "float16":
        constants = {name: array.astype("f2") for name, array in constants.items()}
    return parsed(text, **constants)


def pruned():
    weight, bias = w(8, 8, 3, 3), rng.normal(size=8)
    weight[:2], weight[2:4], weight[:, 5], bias[0], bias[2] = 0, weight[2:4] * 1e-12, 0, 0, 5
    return between("b = Conv(a, k, c)", k=weight, c=bias)


def listed_as_inputs():
    model = between("b = Conv(a, k)", k=w(8, 8, 3, 3))
    for tensor in model.graph.initializer:
        model.graph.input.append(onnx.helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return model


def transposed(attributes, groups=1, taps=(3, 3), **options):
    body = f"b = ConvTranspose<group={groups}, {attributes}>(a, k, c)"
    gains = np.geomspace(0.1, 3, 6 // groups).reshape(-1, *[1] * len(taps))
    return between(body, outputs=6, k=w(8, 6 // groups, *taps) * gains, c=w(6), **options)


BRANCH = "() => (float[N, 8, 12, 12] {0}) {{ {0} = {1} }}"
KINDS = {
    "transposed": transposed("strides=[2, 2], pads=[1, 0, 1, 1], output_padding=[1, 0]"),
    "transposed, grouped": transposed("strides=[3, 1], dilations=[1, 2]", 2),
    "transposed, same": transposed('strides=[2, 2], auto_pad="SAME_UPPER"'),
    "transposed, shaped": transposed("strides=[2, 2], output_shape=[24, 24]"),
    "transposed, 1-D": transposed("strides=[2]", taps=(4,), shape="N, 3, 20"),
    "1-D": between("b = Conv<strides=[2]>(a, k)", "N, 3, 30", k=w(8, 8, 5)),
    "3-D": between("b = Conv<pads=[1,0,1,0,1,1]>(a, k)", "N, 3, 5, 6, 6", k=w(8, 8, 3, 2, 3)),
    "dilated, grouped": between("b = Conv<dilations=[2, 3], group=4>(a, k)", k=w(8, 2, 3, 3)),
    "asymmetric": between("b = Conv<pads=[0, 2, 1, 0]>(a, k)", k=w(8, 8, 3, 3)),
    "automatic": between('b = Conv<auto_pad="SAME_LOWER", strides=[2,2]>(a, k)', k=w(8, 8, 3, 2)),
    "float16": between("b = Conv(a, k)", kind="float16", k=w(8, 8, 3, 3)),
    "dynamic": between("b = Conv<pads=[1, 1, 1, 1]>(a, k)", "N, 3, H, W", k=w(8, 8, 3, 3)),
    "integer input": between(
        "e = Gather(table, i) c = Conv(a, k) b = Add(c, e)",
        more=", int64[N] i",
        table=w(5, 8, 1, 1),
        k=w(8, 8, 3, 3),
    ),
    "shared": between("c = Conv(a, k, s) d = Relu(c) b = Conv(d, k, s)", k=w(8, 8, 3, 3), s=w(8)),
    "listed as inputs": listed_as_inputs(),
    "SiLU": between("c = Conv(a, k) s = Sigmoid(c) b = Mul(c, s)", k=w(8, 8, 3, 3)),
    "hard-swish, squeeze-excite": between(
        "h = HardSwish(a) m = ReduceMean(h, axes) c = Conv(m, k) s = HardSigmoid(c) b = Mul(h, s)",
        k=w(8, 8, 1, 1),
        axes=[2, 3],
    ),
    "pruned and near-zero": pruned(),
    "ConvNeXt": between(
        """d = Conv<group=8, pads=[3, 3, 3, 3]>(a, k) t = Transpose<perm=[0, 2, 3, 1]>(d)
        n = LayerNormalization(t, g) u = MatMul(n, up) e = Gelu(u) v = MatMul(e, down)
        s = Mul(v, g) r = Transpose<perm=[0, 3, 1, 2]>(s) b = Add(a, r)""",
        k=w(8, 1, 7, 7),
        g=w(8),
        up=w(32, 8).T,
        down=w(8, 32).T,
    ),
    "computed sizes": between(
        "s = Shape(a) c = Conv(a, k) d = Relu(c) e = Conv(d, k) b = Resize(e, , , s)",
        "N, 3, H, W",
        k=w(8, 8, 2, 2),
    ),
    "sequence": between(
        """s = SplitToSequence<axis=1>(a, half) p = SequenceAt(s, zero) c = Conv(p, k)
        q = SequenceAt(s, one) b = Concat<axis=1>(c, q)""",
        half=4,
        zero=0,
        one=1,
        k=w(4, 4, 1, 1),
    ),
    "If": between(
        f"""m = ReduceMax<keepdims=0>(a) c = Greater(m, zero) b = If<
        then_branch = t {BRANCH.format("p", "Conv(a, k)")},
        else_branch = e {BRANCH.format("q", "Neg(a)")}>(c)""",
        zero=0.0,
        k=w(8, 8, 1, 1),
    ),
    "Loop": between(
        """b = Loop<body = l (int64 i, bool c, float[N, 8, 12, 12] s)
        => (bool d, float[N, 8, 12, 12] t) { d = Identity(c) t = Conv(s, k) }>(two, yes, a)""",
        two=2,
        yes=True,
        k=w(8, 8, 1, 1),
    ),
    "NHWC": parsed(
        """g (float[N, 12, 12, 3] x) => (float[N, 10, 10, 4] y) {
        t = Transpose<perm=[0, 3, 1, 2]>(x) a = Conv(t, k) y = Transpose<perm=[0, 2, 3, 1]>(a) }""",
        k=w(4, 3, 3, 3),
    ),
}


def samples(model, count, seed):
    random = np.random.default_rng(seed)
    return [
        {
            spec.name: random.normal(
                size=[1, *(n or random.integers(6, 14) for n in spec.shape[1:])]
            ).astype(spec.dtype)
            if spec.dtype.kind == "f"
            else random.integers(5, size=1)
            for spec in Session(model).inputs
        }
        for _ in range(count)
    ]


def decibels(run, wanted, feeds):
    ours, theirs = (
        np.concatenate([outputs(sample)[0].ravel() for sample in feeds], dtype=float)
        for outputs in (run, wanted)
    )
    error = np.square(ours - theirs).mean()
    return 10 * np.log10(theirs.var() / error) if error else np.inf


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_graph(kind):
    model, before = KINDS[kind], KINDS[kind].SerializeToString()
    result, unseen = (
        halfbyte.quantize(model, samples(model, 36, 0), samples=32),
        samples(model, 6, 1),
    )
    assert model.SerializeToString() == before
    written, original = result.to_onnx(), Session(model, 1)
    assert decibels(Session(written, 1).run, original.run, unseen) > 15
    assert list(written.graph.input) == list(model.graph.input)[: len(original.inputs)]
    (output,) = written.graph.output
    assert (output.name, output.type.tensor_type.elem_type) == (
        "y",
        model.graph.output[0].type.tensor_type.elem_type,
    )
    layers = sum(x.op_type in ("Conv", "ConvTranspose", "MatMul") for x in model.graph.node)
    assert len(result.layers) == layers
    reasons = list(result.findings["left_float"].values())
    wanted = "body" if kind in ("If", "Loop") else "ConvTranspose" if "transposed" in kind else None
    assert [wanted in reason for reason in reasons] == [True] * bool(wanted)
    for other in (write(read(written)), halfbyte.export(result).to_onnx()):
        assert decibels(Session(other, 1).run, Session(written, 1).run, unseen) > 60
    engine = halfbyte.Engine(result, everywhere=True)
    assert decibels(lambda feeds: engine.run(None, feeds), Session(written, 1).run, unseen) > 45
    # ONNX Runtime takes whatever the kernels decline, and would agree with itself.
    on_kernels = {step.name for step in engine.profile(unseen[0], 1) if step.products}
    convolutions = sum(x.op_type == "Conv" for x in model.graph.node)
    assert len(on_kernels) == (0 if kind.endswith(("1-D", "3-D")) else convolutions)


@pytest.mark.parametrize(
    "kind",
    ["transposed", "float16", "dynamic", "integer input", "If", "sequence", "computed sizes"],
)
def test_the_other_verbs_take_them_too(kind):
    model, data = KINDS[kind], samples(KINDS[kind], 40, 0)
    assert all(5 < x.snr_db < 60 for x in halfbyte.sensitivity(model, data).layers)
    start = halfbyte.quantize(model, data, method="nearest", keep={"*": 3}, allow_collapse=True)
    findings = halfbyte.evolve(
        start, model, data, fitness="model", samples=32, generations=1
    ).findings
    assert findings["after"]["snr_db"] > findings["before"]["snr_db"]


def test_external_data_stays_inside_the_models_folder(tmp_path):
    model, path = onnx.ModelProto(), tmp_path / "inner" / "model.onnx"
    model.CopyFrom(KINDS["shared"])
    path.parent.mkdir()
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    data = samples(KINDS["shared"], 8, 0)
    loaded, given = (halfbyte.quantize(x, data, samples=8) for x in (path, KINDS["shared"]))
    assert loaded.distance == given.distance
    outside = (path.parent / "weights").rename(tmp_path / "weights")
    (path.parent / "link").symlink_to(outside)
    for location in ("../weights", str(outside), "link"):
        model = onnx.load(path, load_external_data=False)
        for tensor in model.graph.initializer:
            tensor.external_data[0].value = location
        path.write_bytes(model.SerializeToString())
        with pytest.raises(halfbyte.HalfbyteError, match="external data"):
            halfbyte.inspect(path)


@pytest.mark.parametrize("joined", [True, False])
def test_boxes_and_scores_keep_their_own_precision(joined):
    gains = np.array([300, 300, 1, 1]).reshape(-1, 1, 1, 1)
    if joined:
        body = "p = Conv(a, boxes) q = Conv(a, scores) s = Sigmoid(q) y = Concat<axis=1>(p, s)"
    else:
        body = "y = Conv(a, both)"
    text = (
        f"g (float[N, 3, 8, 8] x) => (float[N, 4, 8, 8] y) {{ f = Conv(x, k) a = Relu(f) {body} }}"
    )
    both = w(4, 8, 1, 1) * gains
    model = parsed(text, k=w(8, 3, 1, 1), both=both, boxes=both[:2], scores=both[2:])
    result = halfbyte.quantize(model, samples(model, 40, 0), samples=32)
    got, wanted = Session(result.to_onnx()), Session(model)
    assert (
        decibels(
            lambda x: [got.run(x)[0][:, 2:]],
            lambda x: [wanted.run(x)[0][:, 2:]],
            samples(model, 6, 1),
        )
        > 25
    )
    assert joined or "mixes ranges" in "".join(result.findings["left_float"].values())


class Selecting(nn.Module):
    """Scores positions, and passes the features of the best few to a head, as detectors do."""

    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())
        self.score = nn.Conv2d(16, 1, 1)
        self.head = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 4))

    def forward(self, x):
        features = self.body(x[:1])
        scores = self.score(features).flatten()
        found = (scores > scores.mean()).nonzero()[:, 0]
        return self.head(features.flatten(2)[0].T[found]), found


def test_layers_after_a_selection_of_varying_length(tmp_path):
    torch.manual_seed(0)
    module, file = Selecting().eval(), tmp_path / "m.onnx"
    x, unseen = noise(40, 3, 12, 12), noise(8, 1, 3, 12, 12)
    names = {"input_names": ["x"], "output_names": ["y", "positions"]}
    free = {name: {0: "found"} for name in names["output_names"]}
    torch.onnx.export(
        module, torch.from_numpy(x[:1]), file, dynamo=False, dynamic_axes=free, **names
    )

    def head_decibels(model):
        """Compare each row with the float head at the position that the quantized model chose."""
        session, ours, theirs = Session(model.to_onnx(), 1), [], []
        for sample in unseen:
            rows, positions = session.run({"x": sample})
            features = module.body(torch.from_numpy(sample)).flatten(2)[0].T
            ours.append(rows)
            theirs.append(module.head(features).numpy(force=True)[positions])
        ours, theirs = np.concatenate(ours), np.concatenate(theirs)
        return 10 * np.log10(theirs.var(0).mean() / np.square(ours - theirs).mean())

    result = halfbyte.quantize(file, x, samples=32)
    assert "before selection" in result.notes["checked_on"] and result.distance.snr_db > 15
    assert len(result.layers) == 5 and head_decibels(result) > 17
    rough = halfbyte.quantize(file, x, samples=32, method="nearest", allow_collapse=True)
    evolved = halfbyte.evolve(rough, file, x, samples=32, held_back=0)
    assert head_decibels(evolved) > max(17, head_decibels(rough) + 3)


STEPS = st.sampled_from(
    [
        "{0} = Conv<pads=[1, 1, 1, 1]>({1}, k)",
        "{0} = Conv<group=8, pads=[1, 1, 1, 1]>({1}, d)",
        "{0} = ConvTranspose<pads=[1, 1, 1, 1]>({1}, k)",
        "{0}c = Concat<axis=1>({1}, {2}) {0} = Conv({0}c, m)",
        "{0} = Relu({1})",
        "{0} = Clip({1}, low, high)",
        "{0} = LeakyRelu({1})",
        "{0} = Tanh({1})",
        "{0} = HardSwish({1})",
        "{0} = Add({1}, {2})",
        "{0}s = Sigmoid({2}) {0} = Mul({1}, {0}s)",
        "{0}g = GlobalAveragePool({2}) {0} = Add({1}, {0}g)",
        "{0} = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>({1})",
        "{0} = AveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>({1})",
        "{0} = Transpose<perm=[0, 1, 3, 2]>({1})",
    ]
)
CONSTANTS = {"k": w(8, 8, 3, 3), "d": w(8, 1, 3, 3), "m": w(8, 16, 1, 1), "low": 0.0, "high": 1.5}


@settings(max_examples=40)
@given(
    st.lists(st.tuples(STEPS, st.integers(0, 9)), min_size=1, max_size=7),
    st.sampled_from([4, 8]),
    st.sampled_from(["channel", "fixed-point"]),
)
def test_random_graphs_are_valid_and_agree_with_the_simulation(steps, activations, scales):
    names = ["a", *(f"v{index}" for index in range(len(steps) - 1)), "b"]
    body = " ".join(
        x.format(names[k + 1], names[k], names[other % (k + 1)])
        for k, (x, other) in enumerate(steps)
    )
    model = between(body, "N, 3, 6, 6", **CONSTANTS)
    options = {"samples": 16, "activations": activations, "scales": scales, "allow_collapse": True}
    result = halfbyte.quantize(model, samples(model, 18, 0), **options)
    onnx.checker.check_model(written := result.to_onnx(), full_check=True)
    simulation, unseen = Simulation(read(written), torch.device("cpu")), samples(model, 4, 1)
    rounding = decibels(simulation.run, Session(model, 1).run, unseen)
    engine = halfbyte.Engine(result, 1, everywhere=True)
    for run in (Session(written, 1).run, lambda feeds: engine.run(None, feeds)):
        assert decibels(run, simulation.run, unseen) > min(rounding, 25)

"""Small models and samples for the tests."""

import copy
import io

import numpy as np
import onnx
import onnx.parser
import torch
from torch import nn

from halfbyte.onnxkit.runtime import Session, open_session


class Residual(nn.Module):
    """BatchNorm, pooling, a residual sum, a concatenation, grouped and depthwise convolutions."""

    def __init__(self, activation=nn.ReLU, width=16):
        super().__init__()

        def block(inputs, outputs, size, **options):
            conv = nn.Conv2d(inputs, outputs, size, padding=size // 2, bias=False, **options)
            return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())

        self.stem = nn.Sequential(block(3, width, 3), nn.MaxPool2d(2))
        self.body = nn.Sequential(block(width, width, 3), nn.Conv2d(width, width, 3, padding=1))
        self.left = nn.Sequential(block(width, 32, 1), block(32, 32, 3, groups=32))
        self.right = block(width, 8, 3, groups=2)
        self.mix = block(40, 32, 3, stride=2)
        self.head = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10))

    def forward(self, x):
        x = self.stem(x)
        x = torch.relu(x + self.body(x))
        return self.head(self.mix(torch.cat([self.left(x), self.right(x)], 1)))


def pictures(count, seed=0, side=16):
    """Smooth random images, so that neighbouring pixels correlate as in photographs."""
    coarse = torch.from_numpy(np.random.default_rng(seed).normal(size=(count, 3, 4, 4)))
    return nn.functional.interpolate(coarse.float(), side, mode="bilinear").numpy()


def settled(make, *arguments, **options):
    """Build a module whose BatchNorm layers have seen data and have uneven channels."""
    torch.manual_seed(0)
    module = make(*arguments, **options)
    for child in module.modules():
        if isinstance(child, nn.BatchNorm2d):
            child.momentum = None
            nn.init.uniform_(child.weight, 0.1, 2)
            nn.init.normal_(child.bias, 0, 0.3)
    with torch.no_grad():
        module(torch.from_numpy(pictures(64)))
    return module.eval()


def exported(module, shape=(3, 16, 16)):
    """Return an ONNX file from the TorchScript exporter, which is the quicker by far."""
    file, names = io.BytesIO(), {"input_names": ["input"], "output_names": ["output"]}
    free = {name: {0: "batch"} for name in ("input", "output")}
    options = {"dynamic_axes": free, "opset_version": 20, "dynamo": False}
    torch.onnx.export(
        copy.deepcopy(module).eval(), torch.zeros(2, *shape), file, **names, **options
    )
    return onnx.load_from_string(file.getvalue())


def parsed(text, opset=21, **constants):
    """Build a model from ONNX's text form. Float constants become float32."""
    version = onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)])
    header = f'<ir_version: {max(version, 4)}, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(header + text)
    for name, value in constants.items():
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def weights(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape) / np.sqrt(np.prod(shape[1:]))


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, "f4")


def stock_decibels(got, wanted, feeds, output=0):
    """Return the signal-to-noise ratio over whole feeds, with none of halfbyte's scoring."""

    def outputs(model):
        content = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model.content
        session = open_session(content, 1)
        return np.concatenate([session.run(None, x)[output].ravel() for x in feeds]).astype(float)

    ours, theirs = outputs(got), outputs(wanted)
    return 10 * np.log10(theirs.var() / np.square(ours - theirs).mean())


def run(model, *arrays):
    session = Session(model if isinstance(model, onnx.ModelProto) else model.to_onnx(), 1)
    return session.run({spec.name: x for spec, x in zip(session.inputs, arrays, strict=True)})[0]


def error(model, reference, samples):
    """Return the squared error of `model` as a share of the reference's variance."""
    wanted = run(reference, samples)
    return np.mean((run(model, samples) - wanted) ** 2) / wanted.var()


def closeness(outputs, truth):
    """A metric: minus the squared error, in percent of the float output's variance."""
    return -100 * np.mean((outputs[0] - truth.reference[0]) ** 2) / truth.reference[0].var()

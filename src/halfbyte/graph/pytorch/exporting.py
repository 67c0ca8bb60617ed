"""Export a PyTorch module to ONNX."""

import io
import logging
import re
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path

import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from torch import nn
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.format.writer import OPSET
from halfbyte.graph.device import torch_settings
from halfbyte.graph.pytorch.examples import Example
from halfbyte.graph.pytorch.module import Module, named_outputs
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import WEIGHTED, is_op, name_of

_SCRIPTED_OPSET = 20  # The newest that the TorchScript exporter writes.
_SCOPE_KEY = "halfbyte.scope"


def export(module: Module, example: Example) -> onnx.ModelProto:
    """Return the module's ONNX form. Sizes that the module depends on stay fixed."""
    outputs = [f"{x}_output" if x in example.feeds else x for x in module.outputs(example.feeds)]
    if not outputs:
        raise HalfbyteError("the module returns no tensor; return tensors, or a tuple or dict")
    scripted = any(isinstance(x, torch.jit.ScriptModule) for x in module.copy.modules())
    try:
        with _quiet(), torch_settings("cpu", module.threads):
            if scripted:
                return _from_torchscript(module, example, outputs)
            return _from_program(module, example, outputs)
    except HalfbyteError:
        raise
    except GuardOnDataDependentSymNode as error:
        place = re.findall(r'File "(.*)", line (\d+)', str(error))
        where = "".join(f" (line {line} of {Path(file).name})" for file, line in place[-1:])
        raise HalfbyteError(
            f"the module branches on the values in a tensor{where}, and a file could hold only one "
            "branch; use torch.where or torch.cond there, pass torch.jit.script(module), or give "
            "an ONNX file"
        ) from error
    except Exception as error:  # The module's own code runs here.
        cause = re.sub(r"\x1b\[\d+m", "", str(error.__cause__ or error)).strip().split("\n")[0]
        raise HalfbyteError(
            f"cannot export the module: {brief(RuntimeError(cause))}; make it pass torch.export, "
            "or give an ONNX file"
        ) from error


@contextmanager
def _quiet() -> Iterator[None]:
    """The exporters log much, and print whole graphs when they fail."""
    level, sink = logging.root.manager.disable, io.StringIO()
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"), redirect_stdout(sink), redirect_stderr(sink):
            yield
    finally:
        logging.disable(level)


class _Flat(nn.Module):
    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        # An input that is also an output would lose its name.
        outputs = named_outputs(self.inner(*inputs)).values()
        return tuple(y.clone() if any(y is x for x in inputs) else y for y in outputs)


def _from_program(module: Module, example: Example, outputs: list[str]) -> onnx.ModelProto:
    def captured(feeds: Feeds) -> torch.export.ExportedProgram:
        axes = tuple(dict.fromkeys(example.free[name], torch.export.Dim.AUTO) for name in feeds)
        flat, tensors = _Flat(module.copy), module.tensors(feeds)
        return torch.export.export(flat, tensors, dynamic_shapes=(axes,), strict=False)

    program = captured(example.feeds)
    nodes = {node.name: node for node in program.graph.nodes}
    first = nodes[str(program.graph_signature.user_inputs[0])].meta["val"]
    if example.row and not str(first.shape[0]).isidentifier():  # The batch size is built in.
        program = captured(example.row)
    _check_operators(program)
    _clamp_out_of_place(program)
    result = torch.onnx.export(
        program,
        input_names=list(example.feeds),
        output_names=outputs,
        opset_version=OPSET,
        optimize=False,
        verbose=False,
    )
    assert result is not None
    _note_scopes(result.model.graph)
    result.optimize()  # A layer that this fuses with others takes their names, but keeps its note.
    _name_by_scope(graph := result.model.graph)
    _name_free_axes(graph)
    ClearMetadataAndDocStringPass()(result.model)  # It holds the paths of the user's source files.
    proto = result.model_proto
    del proto.graph.value_info[:]
    for value in (*proto.graph.input, *proto.graph.output, *proto.graph.initializer):
        del value.metadata_props[:]
    return proto


def _check_operators(program: torch.export.ExportedProgram) -> None:
    for node in program.graph.nodes:
        pools = re.match(r"aten\.avg_pool[23]d", str(node.target))
        if pools and (node.args[6:7] or [node.kwargs.get("divisor_override")])[0]:
            raise HalfbyteError(
                "torch's exporter drops the divisor_override of an average pool; leave it out, "
                "and multiply the pool's result by its window's size over that divisor"
            )


def _clamp_out_of_place(program: torch.export.ExportedProgram) -> None:
    """torch takes 0.1 s to convert each in-place ReLU6, though nothing else sees its input."""
    for node in program.graph.find_nodes(
        op="call_function", target=torch.ops.aten.hardtanh_.default
    ):
        source = node.args[0]
        if len(source.users) == 1 and re.match(r"aten\.(conv\dd|batch_norm)\.", str(source.target)):
            node.target = torch.ops.aten.hardtanh.default
    program.graph_module.recompile()


def _note_scopes(graph: ir.Graph) -> None:
    """Note each layer's place as the TorchScript exporter names it: /layer1/layer1.0/conv1."""
    for node in graph:
        if is_op(node, *WEIGHTED):
            scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
            paths = re.findall(r"'inner\.([^']+)'", scopes)
            parts = (re.search(r"([^.]*[^.\d][^.]*\.)?\d+(\.\d+)*$|[^.]+$", path) for path in paths)
            node.metadata_props[_SCOPE_KEY] = "".join(f"/{part[0]}" for part in parts if part) + "/"


def _name_by_scope(graph: ir.Graph) -> None:
    counts: Counter[str] = Counter()
    for node in graph:
        if is_op(node, *WEIGHTED):
            name = node.metadata_props.get(_SCOPE_KEY, "/") + node.op_type
            node.name = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1


def _name_free_axes(graph: ir.Graph) -> None:
    names: dict[str, str] = {}
    for value in graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if not isinstance(size, int):
                names.setdefault(str(size), _axis_name(name_of(value), axis))
    for value in (*graph.inputs, *graph.outputs):
        if value.shape:
            sizes = (x if isinstance(x, int) else names.get(str(x), x) for x in value.shape)
            value.shape = ir.Shape(list(sizes))


def _axis_name(name: str, axis: int) -> str:
    return f"{name}_{axis}" if axis else "batch"


def _from_torchscript(module: Module, example: Example, outputs: list[str]) -> onnx.ModelProto:
    free = {
        name: {axis: _axis_name(name, axis) for axis in axes} for name, axes in example.free.items()
    }
    results = zip(outputs, module.outputs(example.feeds).values(), strict=True)
    length = next(iter(example.feeds.values())).shape[:1]
    for name, y in results:
        axes = range(y.ndim if any(map(any, example.free.values())) else int(y.shape[:1] == length))
        free[name] = {axis: _axis_name(name, axis) for axis in axes}
    torch.onnx.export(
        module.copy,
        module.tensors(example.feeds),
        file := io.BytesIO(),  # type: ignore[arg-type]
        input_names=list(example.feeds),
        output_names=outputs,
        dynamic_axes=free,
        opset_version=_SCRIPTED_OPSET,
        dynamo=False,
    )
    return onnx.load_from_string(file.getvalue())

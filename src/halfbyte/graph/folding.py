"""Infer shapes, and compute what does not depend on the model's inputs."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common as passes
from onnxscript.optimizer import fold_constants

from halfbyte._support.errors import HalfbyteError
from halfbyte.onnxkit.nodes import (
    WEIGHTED,
    ancestors,
    attribute,
    constant,
    is_op,
    name_of,
    reads,
    varies,
    window,
)
from halfbyte.onnxkit.single_node import SingleNode, as_feed
from halfbyte.onnxkit.variation import RANDOM

# onnxscript computes in NumPy, which agrees with ONNX Runtime for certain only on these.
_REARRANGING = ("Transpose", "Reshape", "Squeeze", "Unsqueeze", "Concat")
# A result is not stored if it has more values than this, and so many times its inputs'.
_SMALL, _GROWTH = 4096, 2
_HIDDEN = "halfbyte.hidden"

logging.getLogger("onnxscript").setLevel(logging.ERROR)  # It warns of every fold it declines.
logging.getLogger("onnx_ir").setLevel(logging.ERROR)


@contextmanager
def inferred_shapes(model: ir.Model) -> Iterator[None]:
    """Infer sizes afresh. On leaving, the inputs and outputs are declared as they were.

    Files hold stale sizes, -1 for any size, and one name for sizes that differ.
    """
    graph = model.graph
    declared = [value.shape for value in (*graph.inputs, *graph.outputs)]
    for value in (value for node in graph.all_nodes() for value in node.outputs):
        known = value.shape is not None and value not in graph.outputs
        value.shape = ir.Shape([None] * len(value.shape or ())) if known else None
    for value in graph.inputs:
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) and size > 0 else f"{value.name}:{axis}"
                for axis, size in enumerate(value.shape)
            )
    with _hiding_misjudged(model):
        _infer(model)
    yield
    for value, shape in zip((*graph.inputs, *graph.outputs), declared, strict=True):
        value.shape = shape


def fold(model: ir.Model) -> None:
    """Replace by constants what can be known, and remove what is not used."""
    lift = passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)
    lift(model)
    with _hiding_misjudged(model):
        _infer(model)
        for node in model.graph.all_nodes():
            if is_op(node, "SplitToSequence") and any(x and x.shape for x in node.inputs[1:]):
                node.attributes.pop("keepdims", None)  # Beside a list, only onnxscript obeys it.
        while True:
            with suppress(RuntimeError):  # Where a rule of its fails, the graph is still whole.
                fold_constants(
                    model, onnx_shape_inference=True, should_fold=lambda x: is_op(x, *_REARRANGING)
                )
            passes.NameFixPass()(model)
            lift(model)
            passes.RemoveUnusedNodesPass()(model)
            if not _fold_in_runtime(model):
                break
            _infer(model)


def _infer(model: ir.Model) -> None:
    passes.ShapeInferencePass(check_type=False, strict_mode=False)(model)


@contextmanager
def _hiding_misjudged(model: ir.Model) -> Iterator[None]:
    nodes = list(filter(_is_misjudged, model.graph.all_nodes()))
    model.opset_imports[_HIDDEN] = 1
    for node in nodes:
        node.domain = _HIDDEN
    yield
    for node in nodes:
        node.domain = ""
    del model.opset_imports[_HIDDEN]


def _is_misjudged(node: ir.Node) -> bool:
    """Say whether the size that ONNX infers for a node's output may not be ONNX Runtime's."""
    if not is_op(node, "ConvTranspose", "MaxPool", "AveragePool", "LpPool"):
        return False
    same = attribute(node, "auto_pad", "").startswith("SAME")
    if is_op(node, "ConvTranspose"):
        return same
    kernel, ceil = np.array(attribute(node, "kernel_shape")), attribute(node, "ceil_mode")
    if same:
        return bool(ceil) or max(window(node, "dilations", 1)) > 1
    after = np.array(attribute(node, "pads") or [0])[-len(kernel) :]
    # ONNX Runtime leaves out a last window that starts in the padding.
    return bool(ceil and (window(node, "strides", 1) + after > kernel).any())


def _fold_in_runtime(model: ir.Model) -> bool:
    """Compute the nodes that read only constants, and say whether there were any."""
    graph, folded = model.graph, False
    layers = [node for node in graph if is_op(node, *WEIGHTED) and varies(node.inputs[0])]
    parameters = ancestors(x for node in layers for x in node.inputs[1:] if x and not varies(x))
    for node in list(graph):
        if any(constant(value) is None for value in reads(node)) or _is_kept(node):
            continue
        inputs = [as_feed(value) for value in reads(node)]
        try:
            results = SingleNode(model, node).run(inputs)
        except HalfbyteError:  # Such as a type that NumPy lacks.
            continue
        if not all(isinstance(x, np.ndarray) and x.dtype.kind in "biuf" for x in results):
            continue
        limit = max(_SMALL, _GROWTH * sum(x.size for x in inputs))
        if node not in parameters and sum(x.size for x in results) > limit:
            continue
        outputs, sources = [value for value in node.outputs if value.name], reads(node)
        for old, array in zip(outputs, results, strict=True):
            new = ir.val(name_of(old), const_value=ir.tensor(array, name=old.name))
            old.replace_all_uses_with(new)
            graph.register_initializer(new)
        graph.remove(node, safe=True)
        for value in sources:  # Weights would otherwise be held once for each step.
            if value.is_initializer() and not value.uses() and not value.is_graph_output():
                del graph.initializers[name_of(value)]
        folded = True
    return folded


def _is_kept(node: ir.Node) -> bool:
    """Random operators stay, and so do bodies, which may hold one."""
    bodies = any(entry.type == ir.AttributeType.GRAPH for entry in node.attributes.values())
    return bodies or is_op(node, *RANDOM) or any(x.is_graph_output() for x in node.outputs)

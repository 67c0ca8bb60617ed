"""Cut a piece out of a quantized network, and run it on its own."""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import numpy as np
import onnx_ir as ir

from halfbyte._support.errors import damaged_file
from halfbyte.format.records import Quantization
from halfbyte.format.writer import write
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.nodes import Editor, name_of, redirect
from halfbyte.onnxkit.runtime import open_session, run_session

_MOST_AXES = 8

Layout = tuple[np.dtype, Sequence[int | None]]
Runnable = Callable[[Feeds], Sequence[np.ndarray]]


def cut(
    whole: Quantization,
    inputs: Mapping[str, Layout],
    outputs: Sequence[str],
    coded: Collection[str] = (),
) -> Quantization:
    """Return the piece that computes `outputs` from `inputs`, which map to their type and shape.

    Values named in `coded` enter and leave as the uint8 codes of their grids.
    """
    graph = ir.convenience.extract(whole.model.graph, list(inputs), outputs)
    present = ir.convenience.create_value_mapping(graph, include_subgraphs=False)
    grids = {name: grid for name, grid in whole.activations.items() if name in present}
    editor = Editor(graph)

    def convert(op_type: str, value: ir.Value) -> ir.Node:
        grid = grids[name_of(value)]
        return editor.node(op_type, value, *map(editor.constant, (grid.scale, grid.zero_point)))

    for value in graph.inputs:
        dtype, shape = inputs[name_of(value)]
        value.type = ir.TensorType(ir.DataType.from_numpy(dtype))
        value.shape = ir.Shape(shape)
        if value.name in coded:
            decoder = convert("DequantizeLinear", value)
            redirect(value, decoder.outputs[0], but=decoder)
            grids[name_of(decoder.outputs[0])] = grids.pop(name_of(value))
    for index, value in enumerate(list(graph.outputs)):
        value.shape = None
        if value.name in coded:
            codes = graph.outputs[index] = convert("QuantizeLinear", value).outputs[0]
            value.name, codes.name = codes.name, value.name
            grids[name_of(value)] = grids.pop(name_of(codes))
    graph.sort()
    names = {name_of(node) for node in graph}
    layers = {name: layer for name, layer in whole.layers.items() if name in names}
    return Quantization(ir.Model(graph, ir_version=whole.model.ir_version), layers, grids)


def in_runtime(piece: Quantization, threads: int = 1) -> Runnable:
    session = open_session(write(piece, packed=False).SerializeToString(), threads)
    return partial(run_session, session, None)


class Piece:
    """A `cut` that is made, and given to `load`, once for each type and rank of its inputs."""

    def __init__(
        self,
        whole: Quantization,
        inputs: Sequence[str],
        outputs: Sequence[str],
        coded: Collection[str],
        load: Callable[[Quantization], Runnable],
    ) -> None:
        self._whole, self._coded, self._load = whole, coded, load
        self._inputs, self._outputs = inputs, outputs
        self._loaded: dict[object, Runnable] = {}
        self._lock = threading.Lock()

    def prepare(self, values: Feeds) -> Runnable:
        layouts = {name: _layout(values[name]) for name in self._inputs}
        with self._lock:
            if (key := tuple(layouts.values())) not in self._loaded:
                with damaged_file():
                    piece = cut(self._whole, layouts, self._outputs, self._coded)
                    self._loaded[key] = self._load(piece)
            return self._loaded[key]

    def run(self, values: Feeds) -> Feeds:
        results = self.prepare(values)({name: values[name] for name in self._inputs})
        return dict(zip(self._outputs, results, strict=True))


def _layout(array: np.ndarray) -> Layout:
    """What may be a vector of sizes keeps its length, or ONNX would take it as empty."""
    sizes = array.dtype == np.int64 and array.ndim == 1 and len(array) <= _MOST_AXES
    return array.dtype, array.shape if sizes else (None,) * array.ndim

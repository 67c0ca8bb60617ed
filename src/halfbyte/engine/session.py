"""`halfbyte.Engine`."""

import math
import os
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import onnx

from halfbyte._support.errors import HalfbyteError, damaged_file
from halfbyte._support.files import PathLike
from halfbyte.engine.isa import choose
from halfbyte.engine.lowering import Segment
from halfbyte.engine.peak import peak_products
from halfbyte.engine.runners import KernelRunner, StepTime, coded_names, runtime_runner, time_steps
from halfbyte.engine.segments import divide, pays
from halfbyte.engine.soundness import kernels_are_sound
from halfbyte.engine.tensors import Coding
from halfbyte.format.integrity import notes_of
from halfbyte.format.pieces import Piece
from halfbyte.format.reader import read
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.files import read_onnx
from halfbyte.onnxkit.nodes import SEQUENCE_MAKERS
from halfbyte.onnxkit.runtime import model_inputs, open_session, run_session

_MOST_THREADS = 1024
_WARMED_ELEMENTS = 1 << 22


@runtime_checkable
class _Quantized(Protocol):
    def to_onnx(self) -> onnx.ModelProto: ...


@dataclass(frozen=True)
class Port:
    """An input or output, as ONNX Runtime describes one."""

    name: str
    shape: list[int | str | None]
    type: str

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> "Port":
        tensor = value.type.tensor_type
        shape = [d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim]
        element = onnx.TensorProto.DataType.Name(tensor.elem_type).lower()
        return cls(value.name, shape, f"tensor({element})")


class Engine:
    """Runs a halfbyte file, and is called like an ONNX Runtime session, from any thread.

    What has no kernel here, or would gain nothing from one, runs in ONNX Runtime. With
    `everywhere`, kernels are used wherever they exist, even where they are slower.
    `instructions` names an instruction set to use in place of the processor's fastest.
    """

    def __init__(
        self,
        model: PathLike | _Quantized | onnx.ModelProto,
        threads: int | None = None,
        *,
        everywhere: bool = False,
        instructions: str | None = None,
    ) -> None:
        if threads is None and hasattr(os, "sched_getaffinity"):
            threads = len(os.sched_getaffinity(0))
        threads = os.cpu_count() if threads is None else threads
        if not (isinstance(threads, int | np.integer) and 0 < threads <= _MOST_THREADS):
            raise HalfbyteError(f"--threads is {threads}; give 1 to {_MOST_THREADS}")
        self._isa = choose(instructions)
        model = model.to_onnx() if isinstance(model, _Quantized) else model
        proto = model if isinstance(model, onnx.ModelProto) else read_onnx(model)[0]
        self.threads, self.notes = int(threads), notes_of(proto)
        self._pool = ThreadPoolExecutor(self.threads - 1) if self.threads > 1 else None
        self._runners: list[KernelRunner | Piece] = []
        with damaged_file():
            self.inputs = model_inputs(proto)
            self._load(proto, everywhere, asked=everywhere or instructions is not None)
        self._whole = None
        if not self._runners:
            self._whole = open_session(proto.SerializeToString(), self.threads, alone=True)
        if self._runners and isinstance(self._runners[0], KernelRunner):
            self._warm_up(self._runners[0])

    def _warm_up(self, first: KernelRunner) -> None:
        """Lay out the weights now if the input's size is known, so that the first call is fast.

        Other operators see no made-up input, on which a sound model may fail or never end.
        """
        specs = (x for x in self.inputs if x.name in first.segment.inputs)
        shapes = {x: [n or int(axis == 0) for axis, n in enumerate(x.shape)] for x in specs}
        if all(0 < math.prod(shape) <= _WARMED_ELEMENTS for shape in shapes.values()):
            with suppress(HalfbyteError):
                first.run({x.name: np.zeros(shape, x.dtype) for x, shape in shapes.items()})

    def _load(self, proto: onnx.ModelProto, everywhere: bool, asked: bool) -> None:
        fed = {spec.name for spec in self.inputs}
        self._inputs = [Port.of(value) for value in proto.graph.input if value.name in fed]
        self._outputs = [Port.of(value) for value in proto.graph.output]
        self._ranked = {x.name for x in proto.graph.input if x.type.tensor_type.HasField("shape")}
        sequences = any(node.op_type in SEQUENCE_MAKERS for node in proto.graph.node)
        if not self.notes or sequences or not (self._isa.beats_runtime or asked):
            return
        network = read(proto)
        segments = divide(network, everywhere)
        wanted = any(x.native for x in segments) if everywhere else pays(network, segments)
        if wanted and self._is_wired(segments, fed) and kernels_are_sound(self._isa):
            self._runners = [
                KernelRunner(network, segment, self._isa, self.threads, self._pool, {})
                if segment.native
                else runtime_runner(network, segment, self.threads)
                for segment in segments
            ]
            coded = coded_names(network) & {port.name for port in self._outputs}
            self._codings = {name: Coding.of(network.activations[name]) for name in coded}

    def _is_wired(self, segments: Sequence[Segment], fed: set[str]) -> bool:
        """Say whether each segment finds its inputs, and together they make every output."""
        made: set[str] = set()
        for segment in segments:
            if not set(segment.inputs) <= fed | made:
                return False
            made.update(segment.outputs)
        return all(port.name in made for port in self._outputs)

    @property
    def instructions(self) -> str:
        """The instruction set of the kernels, or "ONNX Runtime" if none is used."""
        return self._isa.name if self._runners else "ONNX Runtime"

    def get_inputs(self) -> list[Port]:
        return list(self._inputs)

    def get_outputs(self) -> list[Port]:
        return list(self._outputs)

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any]
    ) -> list[np.ndarray]:
        """Return the named outputs, or all of them."""
        if self._whole:
            return run_session(self._whole, output_names, input_feed)
        known = [port.name for port in self._outputs]
        if unknown := set(output_names or ()) - set(known):
            choices = ", ".join(known)
            raise HalfbyteError(f"there is no output {unknown.pop()}; choose from {choices}")
        values = self._checked(input_feed)
        for runner in self._runners:
            values |= runner.run(values)
        return [
            self._codings[name].values(values[name]) if name in self._codings else values[name]
            for name in output_names or known
        ]

    def _checked(self, feeds: Mapping[str, Any]) -> Feeds:
        names = [port.name for port in self._inputs]
        if not isinstance(feeds, Mapping) or feeds.keys() != set(names):
            raise HalfbyteError(f"give a dict with exactly the inputs {', '.join(names)}")
        checked = {}
        for port, spec in zip(self._inputs, self.inputs, strict=True):
            given, dtype = feeds[port.name], spec.dtype
            array = np.asarray(given, dtype if isinstance(given, list) else None)
            checked[port.name], pairs = array, zip(port.shape, array.shape, strict=False)
            fits = all(n == m for n, m in pairs if isinstance(n, int))
            fits &= array.ndim == len(port.shape)
            if array.dtype != dtype or (port.name in self._ranked and not fits):
                raise HalfbyteError(
                    f"input {port.name} takes {dtype} {port.shape}, not {array.dtype} "
                    f"{list(array.shape)}; convert or reshape it"
                )
        return checked

    def profile(self, input_feed: Mapping[str, Any], rounds: int = 15) -> list[StepTime]:
        """Return the median time of each step, and of each part that runs in ONNX Runtime."""
        values, rows = self._checked(input_feed), []
        for runner in self._runners:
            values |= runner.run(values)
            rows += time_steps(runner, values, rounds)
        return rows

    def peak_products(self) -> float:
        """Measure the products a second that all threads together could reach."""
        return peak_products(self._isa) * self.threads

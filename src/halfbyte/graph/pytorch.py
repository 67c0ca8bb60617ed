"""PyTorch modules and hub models become ONNX once, here."""

import copy
import inspect
import io
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import torch
from torch import nn

from halfbyte.errors import HalfbyteError, brief
from halfbyte.runtime import Input

_INPUT_RANKS = {nn.Conv1d: 3, nn.Conv2d: 4, nn.Conv3d: 5}


def download(name: str) -> nn.Module:
    """Return the pretrained model `timm/NAME`."""
    import timm

    try:
        return timm.create_model(name.removeprefix("timm/"), pretrained=True)
    except Exception as error:  # Unknown names, missing weights and the network all differ.
        raise HalfbyteError(
            f"cannot get {name}: {brief(error)}; check the name at huggingface.co/timm"
        ) from error


def unwrapped(module: nn.Module) -> nn.Module:
    """Take off DataParallel and `torch.compile`, which cannot be traced."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else unwrapped(inner)


def _required_arguments(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [x.name for x in arguments if not x.has_default_value()]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]


def guess_inputs(module: nn.Module, arrays: Sequence[Any], size: Any) -> list[Input]:
    """Return the module's inputs, from the first `arrays` of the data or else the image `size`."""
    kinds = tuple(_INPUT_RANKS)
    first = next((child for child in module.modules() if isinstance(child, kinds)), None)
    rank = next((rank for kind, rank in _INPUT_RANKS.items() if isinstance(first, kind)), None)
    if arrays and not (rank == 4 and arrays[0].dtype == np.uint8):
        names = required if len(required := _required_arguments(module)) > 1 else ["input"]
        batched = int(rank is None or len(arrays[0].shape) >= rank)
        shapes = [tuple(x.shape[batched:]) for x in arrays]
        channels = getattr(first, "in_channels", None)
        if rank == 4 and len(shapes[0]) == 3 and shapes[0][0] != channels == shapes[0][2] in (1, 3):
            shapes[0] = (channels, *shapes[0][:2])
        return [
            Input(name, np.dtype("f4") if x.dtype.kind == "f" else x.dtype, (None, *shape))
            for name, x, shape in zip(names, arrays, shapes, strict=False)
        ]
    if size is None and arrays:  # Pixels keep their size.
        size = [side for side in arrays[0].shape if side > 4][-2:]
    if size is None or rank != 4:
        raise HalfbyteError(
            "the module's input shape is unknown; give float arrays, or crop=SIZE for images"
        )
    shape = (None, getattr(first, "in_channels", 3), *np.broadcast_to(size, 2).tolist())
    return [Input("input", np.dtype("f4"), shape)]


def _copied(module: nn.Module) -> nn.Module:
    """Weight normalisation and pruning leave computed weights, which `deepcopy` refuses."""
    held = (value for child in module.modules() for value in vars(child).values())
    computed = {id(x): x.detach().clone() for x in held if torch.is_tensor(x) and not x.is_leaf}
    return copy.deepcopy(module, computed)


def _named_outputs(result: Any, name: str, prefix: str = "") -> list[tuple[str, torch.Tensor]]:
    """Name tensors by their keys or fields, or else by number, in the order they are exported."""
    if isinstance(result, torch.Tensor):
        return [(name, result)]
    if hasattr(result, "_asdict"):
        result = result._asdict()
    if isinstance(result, Mapping):
        parts = {f"{prefix}{key}": part for key, part in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name}_{index}": part for index, part in enumerate(result)}
    else:
        return []
    return [pair for key, part in parts.items() for pair in _named_outputs(part, key, f"{key}_")]


def export(module: nn.Module, inputs: Sequence[Input]) -> onnx.ModelProto:
    """Export a copy of `module` in evaluation mode, with a free batch size."""
    example = tuple(
        torch.zeros(
            2, *(size or 1 for size in spec.shape[1:]), dtype=getattr(torch, spec.dtype.name)
        )
        for spec in inputs
    )
    names = [spec.name for spec in inputs]
    file = io.BytesIO()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            module = _copied(module).cpu().float().eval()
            results = _named_outputs(module(*example), "output")
            results = [(f"{name}_output" if name in names else name, y) for name, y in results]
            batched = [name for name, y in results if y.shape[:1] == (2,)]
            torch.onnx.export(
                module,
                example,
                file,  # type: ignore[arg-type]
                input_names=names,
                output_names=[name for name, _ in results],
                dynamic_axes={name: {0: "batch"} for name in names + batched},
                opset_version=20,
                dynamo=False,  # Tracing takes a tenth of torch.export's time.
            )
    except Exception as error:  # The module's own code runs here.
        raise HalfbyteError(
            f"cannot export the module for {', '.join(map(str, inputs))}: {brief(error)}; check "
            "the samples' shape, or export it with torch.onnx.export and pass the file"
        ) from error
    return onnx.load_from_string(file.getvalue())

"""PyTorch modules and hub models become ONNX once, here."""

import copy
import inspect
import io
import warnings
from collections.abc import Sequence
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


def guess_inputs(module: nn.Module, arrays: Sequence[Any], size: Any) -> list[Input]:
    """Return the module's inputs, from the first `arrays` of the data or else the image `size`."""
    kinds = tuple(_INPUT_RANKS)
    first = next((child for child in module.modules() if isinstance(child, kinds)), None)
    rank = next((rank for kind, rank in _INPUT_RANKS.items() if isinstance(first, kind)), None)
    if arrays and not (rank == 4 and arrays[0].dtype == np.uint8):
        parameters = inspect.signature(module.forward).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]
        names = [p.name for p in required] if len(required) > 1 else ["input"]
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
        module = copy.deepcopy(module).cpu().float().eval()
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            single = isinstance(module(*example), torch.Tensor)
            outputs = ["output"] if single else []
            torch.onnx.export(
                module,
                example,
                file,  # type: ignore[arg-type]
                input_names=names,
                output_names=outputs,
                dynamic_axes={name: {0: "batch"} for name in names + outputs},
                opset_version=20,
                dynamo=False,  # Tracing takes a tenth of torch.export's time.
            )
    except Exception as error:  # The module's own code runs here.
        raise HalfbyteError(
            f"cannot export the module for {', '.join(map(str, inputs))}: {brief(error)}; check "
            "the samples' shape, or export it with torch.onnx.export and pass the file"
        ) from error
    return onnx.load_from_string(file.getvalue())

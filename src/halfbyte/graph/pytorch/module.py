"""The user's PyTorch module, or a hub model, run as it is."""

import copy
import inspect
import warnings
from collections.abc import Mapping
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from halfbyte._support.errors import HalfbyteError, brief
from halfbyte.graph.device import torch_settings
from halfbyte.onnxkit.batching import Feeds
from halfbyte.onnxkit.runtime import Runner


def download(name: str) -> nn.Module:
    """Return the pretrained model `timm/NAME`."""
    import timm

    try:
        return timm.create_model(name.removeprefix("timm/"), pretrained=True)
    except Exception as error:  # Unknown names, missing weights and the network all differ.
        raise HalfbyteError(
            f"cannot get {name}: {brief(error)}; check the name at huggingface.co/timm"
        ) from error


class Module(Runner):
    """A `copy` of the user's module, in evaluation mode and float32, on the processor.

    One input is called `input`, and several after the `arguments` that `forward` requires.
    """

    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module):
            raise HalfbyteError(
                f"cannot use a {type(module).__name__} as a model; give an ONNX file, timm/NAME or "
                "an nn.Module"
            )
        try:
            with torch.inference_mode(False), warnings.catch_warnings(action="ignore"):
                self.copy = _copied(_unwrapped(module)).cpu().float()
            self.copy.eval()
            self.arguments = _required_arguments(self.copy)
        except Exception as error:  # The module's own code runs here.
            raise HalfbyteError(
                f"cannot copy the module: {brief(error)}; export it with torch.onnx.export and "
                "pass the file"
            ) from error
        self.names = self.arguments if len(self.arguments) > 1 else ["input"]
        self.inputs = []
        self.threads: int | None = None

    def call(self, feeds: Feeds) -> list[np.ndarray]:
        return [np.atleast_1d(y.numpy(force=True).copy()) for y in self.outputs(feeds).values()]

    def outputs(self, feeds: Feeds) -> dict[str, torch.Tensor]:
        with torch_settings("cpu", self.threads):
            try:
                return named_outputs(self.copy(*self.tensors(feeds)))
            except Exception as error:  # The module's own code runs here.
                shapes = ", ".join(str(list(array.shape)) for array in feeds.values())
                raise HalfbyteError(
                    f"the module does not run on {shapes}: {brief(error)}; check the samples' shape"
                ) from error

    def tensors(self, feeds: Feeds) -> tuple[torch.Tensor, ...]:
        """Return the arguments in order, as copies, since a module may write to them."""
        arrays = [feeds[x] for x in self.names] if set(feeds) == set(self.names) else feeds.values()
        return tuple(torch.tensor(x.astype("f4") if x.dtype.kind == "f" else x) for x in arrays)


def _unwrapped(module: nn.Module) -> nn.Module:
    """Take off DataParallel and `torch.compile`, which cannot be traced."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    inner = getattr(module, "_orig_mod", None)
    return module if inner is None else _unwrapped(inner)


def _required_arguments(module: nn.Module) -> list[str]:
    if isinstance(module, torch.jit.ScriptModule):
        arguments = module.forward.schema.arguments[1:]  # type: ignore[attr-defined]
        return [x.name for x in arguments if not x.has_default_value()]
    parameters = inspect.signature(module.forward).parameters.values()
    return [p.name for p in parameters if p.default is p.empty and p.kind != p.VAR_KEYWORD]


def _copied(module: nn.Module) -> nn.Module:
    """Weight normalisation and pruning leave computed weights, which `deepcopy` refuses."""
    held = (value for child in module.modules() for value in vars(child).values())
    computed = {id(x): x.detach().clone() for x in held if torch.is_tensor(x) and not x.is_leaf}
    return copy.deepcopy(module, computed)


def named_outputs(result: Any, name: str = "output", prefix: str = "") -> dict[str, torch.Tensor]:
    """Name tensors by their keys or fields, or else by number."""
    if isinstance(result, torch.Tensor):
        return {name: result}
    if hasattr(result, "_asdict"):
        result = result._asdict()
    elif is_dataclass(result) and not isinstance(result, Mapping):
        result = vars(result)
    if isinstance(result, Mapping):
        parts = {f"{prefix}{key}": part for key, part in result.items()}
    elif isinstance(result, list | tuple):
        parts = {f"{name}_{index}": part for index, part in enumerate(result)}
    else:
        return {}
    found = (named_outputs(part, key, f"{key}_") for key, part in parts.items())
    return {key: tensor for tensors in found for key, tensor in tensors.items()}

"""Set torch up for a run, on the device that was asked for."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from halfbyte._support.errors import HalfbyteError, brief


@contextmanager
def torch_settings(device: str, threads: int | None) -> Iterator[torch.device]:
    """Run in plain float32 with these threads, and leave the caller's settings as they were."""
    try:
        place = torch.empty(1, device=device).device
        torch.ones(1, device=place).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HalfbyteError(f"cannot use --device {device}: {brief(error)}; use cpu") from error
    before = torch.get_num_threads(), torch.get_default_dtype()
    torch.set_num_threads(threads or before[0])
    torch.set_default_dtype(torch.float32)
    exact = torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False)
    uncast = torch.autocast(place.type, enabled=False)
    try:
        with torch.inference_mode(False), torch.no_grad(), exact, uncast:
            yield place
    finally:
        torch.set_num_threads(before[0])
        torch.set_default_dtype(before[1])

"""Set torch up for a run, on the device that was asked for."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from halfbyte._support.errors import HalfbyteError, brief


@contextmanager
def torch_settings(device: str, threads: int | None) -> Iterator[torch.device]:
    """Run without gradients or autocast, which torch sets for each thread.

    Nothing that the process shares is touched, unless `threads` asks for that.
    """
    try:
        place = torch.empty(1, device=device).device
        torch.ones(1, device=place).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise HalfbyteError(f"cannot use --device {device}: {brief(error)}; use cpu") from error
    uncast, before = torch.autocast(place.type, enabled=False), torch.get_num_threads()
    with ExitStack() as ending, torch.inference_mode(False), torch.no_grad(), uncast:
        if threads and threads != before:
            torch.set_num_threads(threads)
            ending.callback(torch.set_num_threads, before)
        yield place

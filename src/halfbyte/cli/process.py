"""Settings of the whole process. The command owns its process; a library call does not."""

import ctypes
import platform

from halfbyte._support.errors import needs_extra

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # From malloc.h.


def prepare_for_long_work(device: str = "cpu") -> None:
    # glibc maps fresh pages for each array over 32 MiB, and faults can take a third of a run.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_MAX, 0)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
    if device != "cpu":  # The same seed should give the same bytes, from sums in full float32.
        with needs_extra():
            from torch.backends import cudnn

        cudnn.deterministic, cudnn.allow_tf32 = True, False

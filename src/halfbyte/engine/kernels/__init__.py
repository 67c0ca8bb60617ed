"""The table of kernels. An operation gets the first that takes it, or else goes to ONNX Runtime.

A step's kind is its kernel's place here. Files that start with `_` hold what kernels share.
"""

import numpy as np

from halfbyte.engine.kernels import (
    arithmetic,
    concatenation,
    depthwise,
    direct,
    look_up,
    pooling,
    quantize,
    residual,
    views,
    winograd,
)
from halfbyte.engine.lowering import Kernel
from halfbyte.engine.steps import COMMON_FIELDS

KERNELS: tuple[Kernel, ...] = (
    depthwise.Depthwise(),
    winograd.Winograd(),
    direct.Direct(),
    pooling.Pool("max pool", "MaxPool"),
    pooling.Pool("mean pool", "AveragePool", "GlobalAveragePool"),
    residual.ResidualSum(),
    arithmetic.Arithmetic(),
    concatenation.Concatenation(),
    look_up.LookUp(),
    views.View(),
    quantize.Quantize(),
)
KINDS = {kernel.name: kind for kind, kernel in enumerate(KERNELS)}
_FIELDS = [*COMMON_FIELDS, *(field for kernel in KERNELS for field in kernel.fields)]
STEP = np.dtype(list(dict.fromkeys(_FIELDS)), align=True)

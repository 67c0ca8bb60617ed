"""Other quantizers, each at the best settings found for it. First and last layer keep 8 bits."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
from protocol import Predictor, Task, predictor

from halfbyte.scoring.evaluator import Scores


class Reader:
    """Feeds ONNX Runtime's calibrators one sample at a time."""

    def __init__(self, name: str, samples: np.ndarray) -> None:
        self._feeds = ({name: sample[None]} for sample in samples)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._feeds, None)


def run(
    tool: str, task: Task, output: Path, samples: int, weights: int, activations: int
) -> tuple[tuple[float, float], Scores]:
    """Return a peer's seconds and peak GB, from a process of its own, and its scores."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_run, tool, task, output, samples, weights, activations).result()


def _run(
    tool: str, task: Task, output: Path, count: int, weights: int, activations: int
) -> tuple[tuple[float, float], Scores]:
    started = time.perf_counter()
    samples = task.calibration_array(count)
    if tool == "brevitas":
        predict = brevitas(task.name, samples, weights, activations)
    else:
        onnx_runtime(task.float_file, output, samples, weights)
        predict = predictor(output)
    seconds = time.perf_counter() - started
    peak_kb = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return (seconds, int(peak_kb) * 1024 / 1e9), task.score(predict)


def onnx_runtime(model: Path, output: Path, samples: np.ndarray, weights: int) -> None:
    """Write ONNX Runtime's QDQ form: symmetric weights by channel, min-max uint8 activations."""
    from onnxruntime import quantization as ort

    ort.quant_pre_process(model, output, skip_symbolic_shape=True)
    prepared = onnx.version_converter.convert_version(onnx.load(output), 21)
    onnx.save(prepared, output)
    layers = [node for node in prepared.graph.node if node.op_type in ("Conv", "Gemm")]
    wide = {"quant_type": ort.QuantType.QInt8, "axis": 0, "reduce_range": True}
    ort.quantize_static(
        output,
        output,
        Reader(prepared.graph.input[0].name, samples),
        per_channel=True,
        activation_type=ort.QuantType.QUInt8,
        weight_type=ort.QuantType.QInt4 if weights == 4 else ort.QuantType.QInt8,
        reduce_range=weights == 8,  # Full 8-bit weights saturate on AVX2.
        extra_options={
            "TensorQuantOverrides": {node.input[1]: [wide] for node in (layers[0], layers[-1])}
        },
    )


def brevitas(name: str, samples: np.ndarray, weights: int, activations: int) -> Predictor:
    """Return Brevitas's Qronos result as a simulation, which leaves residual sums in float."""
    import timm
    import torch
    from brevitas.graph.quantize import preprocess_for_quantize
    from brevitas_examples.imagenet_classification.ptq import ptq_common as recipe

    model = timm.create_model(name.removeprefix("timm/"), pretrained=True).eval()
    model = recipe.quantize_model(
        preprocess_for_quantize(model, equalize_iters=0),
        backend="layerwise",
        weight_bit_width=weights,
        act_bit_width=activations,
        bias_bit_width=32,
        weight_quant_granularity="per_channel",
        act_quant_percentile=99.999 if activations == 8 else 99.9,
        act_quant_type="asym",
        scale_factor_type="float_scale",
        quant_format="int",
        weight_param_method="mse",
        weight_quant_type="asym",
    )
    loader = [(batch, None) for batch in torch.from_numpy(samples).split(16)]
    with torch.no_grad():  # The first pass sets the weight scales.
        model.eval()(loader[0][0])
    recipe.calibrate(loader, model)
    recipe.apply_qronos(model, loader)
    if activations == 8:  # It hurts at 4 bits.
        recipe.apply_bias_correction(loader, model)
    return torch.no_grad()(lambda batch: model(torch.from_numpy(batch)).numpy())

"""The main job: a float model in, a checked low-bit ONNX file out."""

import os
from collections.abc import Mapping
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from halfbyte.data.preprocessing import Levels, Preprocessing, Size
from halfbyte.errors import CollapseError
from halfbyte.format.metadata import NOTES_KEY, encode_notes
from halfbyte.format.writer import write
from halfbyte.model import QuantizedModel
from halfbyte.progress import Tracker, untracked
from halfbyte.runtime import Session
from halfbyte.workflows.calibration import gather
from halfbyte.workflows.settings import Settings, check_count
from halfbyte.workflows.sources import check_data, needs_extra, open_model


def quantize(
    model: Any,
    data: Any = None,
    *,
    weights: int = 4,
    activations: int = 8,
    method: str = "auto",
    samples: int = 256,
    keep: Mapping[str, int] | None = None,
    eval_data: Any = None,
    mean: Levels | None = None,
    std: Levels | None = None,
    resize: Size | None = None,
    crop: Size | None = None,
    bgr: bool | None = None,
    full_range: bool = False,
    clipping: bool = True,
    allocation: bool = True,
    correction: bool = True,
    allow_collapse: bool = False,
    seed: int = 0,
    device: str = "cpu",
    threads: int | None = None,
    progress: Tracker = untracked,
) -> QuantizedModel:
    """Quantize an ONNX file, `timm/NAME` or an `nn.Module`, which is left untouched.

    `data` is a folder of images, a .npy or .npz file, arrays, a DataLoader or any iterable; without
    it, synthetic images are used. The other arguments are the command's options, which
    docs/reference.md describes. Raises `HalfbyteError` on bad input, and `CollapseError` if the
    result no longer resembles the float model.
    """
    settings = Settings(
        weights, activations, method, keep or {}, full_range, clipping, allocation, correction, seed
    )
    check_count("--samples", samples)
    check_count("--threads", threads)
    check_data(data, eval_data)
    source, data = open_model(model, Preprocessing(mean, std, resize, crop, bgr), data)
    reference = Session(source.proto, threads)
    calibration = gather(
        reference, data, eval_data, source.preprocessing, samples, method == "auto", seed, progress
    )
    reference.run(calibration.samples[0])

    with needs_extra():  # Imported last: they take seconds, and bad input should fail at once.
        from halfbyte.graph.network import Network
        from halfbyte.graph.simulation import Simulation
        from halfbyte.workflows.job import Job, torch_settings
        from halfbyte.workflows.verification import verify

    with torch_settings(device, threads) as place:
        network = Network(source.proto, calibration.samples[0], place)
        recipe = import_module(f"halfbyte.workflows.recipes.{method}")
        result = recipe.run(Job(network, calibration, settings, progress))
        written = write(result)
        held_out = progress(calibration.batches(network.batch, held_out=True), "Checking the file")
        distance, collapsed = verify(
            written,
            reference,
            Simulation(result, place),
            held_out,
            network.fixed_batch,
            threads,
            full_range,
        )

    notes = {
        "settings": {"method": method, "weights": weights, "activations": activations},
        "preprocessing": calibration.preprocessing.to_json(),
        "float_bytes": source.proto.ByteSize(),
        "real_samples": calibration.real,
        "checked_on": "fitted samples"
        if set(calibration.held_out) & set(calibration.fitted)
        else f"held-out {'synthetic images' if data is None and eval_data is None else 'samples'}",
        "distance": {k: round(v, 5) for k, v in asdict(distance).items() if v is not None},
        "collapsed": collapsed,
    }
    next(e for e in written.metadata_props if e.key == NOTES_KEY).value = encode_notes(notes)
    paths = (Path(d).resolve() for d in (data, eval_data) if isinstance(d, str | os.PathLike))
    quantized = QuantizedModel(written.SerializeToString(), (*source.files, *paths))
    if collapsed and not allow_collapse:
        raise CollapseError(
            f"the quantized model has collapsed (signal-to-noise {distance.snr_db:.1f} dB); use "
            "more bits, --method auto or real --data, or pass --allow-collapse to keep it",
            quantized,
        )
    return quantized

"""Train a small 1-D autoencoder on sensor logs, quantize it, and score it by F1.

    python examples/anomaly.py SKAB

SKAB is the data folder of the Skoltech Anomaly Benchmark. As in its protocol, the first 400 rows of
each log are for training and the rest for testing. A window is anomalous if it reconstructs badly.
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

import halfbyte

WINDOW, TRAINING_ROWS, SENSORS = 32, 400, 8
REACH = 10  # Readings are in standard deviations, and held within this many.


def windows(folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return training windows, test windows, and whether each of those ends in an anomaly."""
    training, test, labels = [], [], []
    for path in sorted(folder.glob("*/[0-9]*.csv")):
        table = np.loadtxt(path, np.float32, delimiter=";", skiprows=1, usecols=range(1, 10))
        normal = table[:TRAINING_ROWS, :SENSORS]
        readings = (table[:, :SENSORS] - normal.mean(0)) / (normal.std(0) + 1e-6)
        readings = readings.clip(-REACH, REACH)
        views = np.lib.stride_tricks.sliding_window_view(readings, WINDOW, 0)
        training.append(views[: TRAINING_ROWS - WINDOW + 1])
        test.append(views[TRAINING_ROWS - WINDOW + 1 :])
        labels.append(table[TRAINING_ROWS:, SENSORS].astype(int))
    return np.concatenate(training), np.concatenate(test), np.concatenate(labels)


def trained(samples: np.ndarray, epochs: int = 12) -> nn.Module:
    torch.manual_seed(0)
    widths = [SENSORS, 32, 32, 8]
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Conv1d(inputs, outputs, 7, 2, 3), nn.ReLU()]
    for inputs, outputs in pairwise(widths[::-1]):
        layers += [nn.ConvTranspose1d(inputs, outputs, 7, 2, 3, 1), nn.ReLU()]
    model = nn.Sequential(*layers[:-1])
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(epochs):
        for batch in torch.from_numpy(samples)[torch.randperm(len(samples))].split(128):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(batch), batch).backward()
            optimizer.step()
    return model.eval()


def with_faults(training: np.ndarray) -> np.ndarray:
    """Shift random sensors. Grids end where calibration does, and anomalies lie beyond normal."""
    rng, shape = np.random.default_rng(0), (len(training), SENSORS, 1)
    shifts = rng.uniform(-REACH, REACH, shape) * (rng.random(shape) < 0.25)
    return (training + shifts).clip(-REACH, REACH).astype(np.float32)


def residuals(inputs: np.ndarray, outputs: np.ndarray) -> np.ndarray:
    return np.abs(outputs - inputs).mean((1, 2))


def main(folder: Path) -> None:
    training, test, labels = windows(folder)
    model = trained(training)
    rebuilt = model(torch.from_numpy(training)).numpy(force=True)
    threshold = np.quantile(residuals(training, rebuilt), 0.999) * 4 / 3

    def f1(outputs: list[np.ndarray], truth: halfbyte.Truth) -> float:
        alarms = residuals(truth.inputs[0], outputs[0]) > threshold
        return 200 * (alarms & (truth.labels == 1)).sum() / (alarms.sum() + truth.labels.sum())

    def report(name: str, small: halfbyte.QuantizedModel) -> None:
        scores = halfbyte.evaluate(small, (test, labels), model, metric=f1)
        print(
            f"{name}: F1 {scores.metric:.2f} (float {scores.reference_metric:.2f}), "
            f"{scores.snr_db:.1f} dB, {len(small.content) / 1e3:.1f} kB",
            flush=True,
        )

    data = with_faults(training)
    for bits in (5, 4):
        options = {"weights": bits, "samples": 2048}
        nearest = halfbyte.quantize(model, data, method="nearest", **options)
        report(f"W{bits}A8 nearest", nearest)
        report(
            f"W{bits}A8 nearest, then evolve",
            halfbyte.evolve(nearest, model, data, samples=2048),
        )
        report(f"W{bits}A8 default", halfbyte.quantize(model, data, **options))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

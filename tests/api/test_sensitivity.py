import copy

import numpy as np
import pytest
import torch
from models import Residual, closeness, pictures, settled
from torch import nn

import halfbyte

DATA, UNSEEN = pictures(96, 1), pictures(200, 2)


def test_sensitivity_equals_rounding_one_layer_of_the_module():
    torch.manual_seed(0)
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Flatten(), nn.Linear(1152, 5)
    )
    labels = module(torch.from_numpy(DATA)).argmax(1).numpy()
    result = halfbyte.sensitivity(module, (DATA, labels), weights=3, activations=32)
    assert (result.ranked_by, result.float_score, result.samples) == ("top-1", 100, 96)
    assert [x.drop for x in result.layers] == sorted((x.drop for x in result.layers), reverse=True)
    for row in result.layers:
        rounded = copy.deepcopy(module)
        weight = rounded[int(row.name.split("/")[1])].weight.detach().flatten(1)
        scale = torch.maximum(weight.amax(1, True) / 3, weight.amin(1, True) / -4)
        weight.copy_((weight / scale).round() * scale)
        q, p = (
            m(torch.from_numpy(DATA)).detach().double().log_softmax(1) for m in (rounded, module)
        )
        assert row.kl == pytest.approx(float((p.exp() * (p - q)).sum(1).mean()), rel=1e-2)
        assert row.drop == pytest.approx(100 * np.mean(q.argmax(1).numpy() != labels))


def test_sensitivity_by_distance_and_by_metric(residual):
    by_kl = halfbyte.sensitivity(residual, DATA, activations=4)
    assert by_kl.ranked_by == "KL" and by_kl.layers[0].kl == max(x.kl for x in by_kl.layers)
    by_metric = halfbyte.sensitivity(residual, DATA, metric=closeness)
    assert by_metric.layers[0].drop > by_metric.layers[0].uncertainty > 0
    maps = halfbyte.sensitivity(settled(Residual).stem, DATA)
    assert maps.ranked_by == "noise" and 10 < maps.layers[0].snr_db < 40

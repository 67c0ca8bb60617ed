from dataclasses import replace

import numpy as np
import pytest
import torch
from models import pictures, run

from halfbyte._support.spill import FeedBuffer, MemoryBudget
from halfbyte.format.reader import read
from halfbyte.format.writer import write
from halfbyte.simulate.rerun import ENGINE, Rerunner, Trial

DATA, UNSEEN = pictures(96, 1), pictures(200, 2)


@pytest.mark.parametrize("stage_weights", [1, 200_000, 10**9])
@pytest.mark.parametrize("device", [None, ENGINE, torch.device("cpu")])
def test_rerunning_the_tail_equals_running_the_whole(mixed, device, stage_weights, monkeypatch):
    monkeypatch.setattr("halfbyte.simulate.rerun._STAGE_WEIGHTS", stage_weights)
    network, batches = read(mixed[1].to_onnx()), FeedBuffer(MemoryBudget(0))
    batches.extend({"input": part} for part in np.split(DATA[:10], [4, 8]))
    rerunner = Rerunner(network, batches, 2, device)
    for name in np.array(list(network.layers))[[2, 3, 7, 5, 0]]:
        old = network.layers[name]
        changed = replace(old, codes=old.codes // 2, bits=np.full_like(old.bits, 8), trellis=None)
        whole = write(replace(network, layers=network.layers | {name: changed}))
        (parts,) = rerunner.run(name, [Trial(changed)], lambda _, outputs: outputs[0])
        wanted = run(whole, DATA[:10])
        np.testing.assert_allclose(
            np.concatenate(parts), wanted, atol=0.1 * wanted.std() * bool(device)
        )
        rerunner.accept(name, changed)
        network.layers[name] = changed

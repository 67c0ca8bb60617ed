"""ImageNet's normalisation is used only where it clearly wins."""

import numpy as np
import pytest
from models import parsed
from PIL import Image

import halfbyte
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.samples import Sample
from halfbyte.onnxkit.runtime import Session
from halfbyte.scoring.conventions import measure_convention

USUAL = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
PIXELS = np.random.default_rng(0).integers(0, 256, (1000, 4, 4, 3), np.uint8)


def matcher(mean, std, pixels=PIXELS, peaked=True):
    """Name the nearest of `pixels`. A peaked model is less sure, the further away that is."""
    centres = ((pixels / 255 - mean) / std).transpose(0, 3, 1, 2).reshape(len(pixels), -1)
    sharpness = (10.0 if peaked else 0.5) * np.square(np.broadcast_to(std, 3)).repeat(16)
    return parsed(
        f"""g (float[N,3,4,4] x) => (float[N,{len(pixels)}] y) {{
            f = Flatten(x) s = Mul(f, f) n = MatMul(s, k) d = Gemm<transB=1>(f, w, b)
            a = Sub(d, n) y = {"Relu" if peaked else "Identity"}(a) }}""",
        k=sharpness[:, None],
        w=2 * sharpness * centres,
        b=10 - (sharpness * centres**2).sum(1),
    )


def measured(model, pixels=PIXELS[:40], **given):
    samples = [Sample([Image.fromarray(x)]) for x in pixels]
    return measure_convention(Session(model, 1), samples, Preprocessing(**given))


def test_the_usual_levels_are_found_and_stored():
    assert measured(matcher(*USUAL), crop=4) == Preprocessing(*USUAL, crop=4)
    result = halfbyte.quantize(matcher(*USUAL), PIXELS[:40], method="nearest", weights=8)
    assert result.notes["preprocessing"] == {"mean": list(USUAL[0]), "std": list(USUAL[1])}


@pytest.mark.parametrize("peaked", [True, False])
@pytest.mark.parametrize("levels", [(0, 1), (0.5, 0.5), (0, 1 / 255), (0.5, 1 / 255), (0.45, 1)])
def test_other_ranges_are_asked_for(levels, peaked):
    with pytest.raises(halfbyte.HalfbyteError, match="give --mean and --std"):
        measured(matcher(*levels, peaked=peaked))


def test_weak_evidence_is_not_enough():
    faded = (128 + (PIXELS - 128.0) * 0.45).astype(np.uint8)
    for model, pixels in (
        (matcher(*USUAL, PIXELS[..., ::-1]), PIXELS[:40]),  # It takes blue first.
        (matcher(*USUAL, PIXELS[:100]), PIXELS[:40]),  # It has another data set's classes.
        (matcher(*USUAL), PIXELS[:8]),
        (matcher(*USUAL), PIXELS[[0] * 40]),
        (matcher(0.5, 0.5), faded[:40]),  # ImageNet's levels would restore their contrast.
    ):
        with pytest.raises(halfbyte.HalfbyteError, match="give --mean and --std"):
            measured(model, pixels)

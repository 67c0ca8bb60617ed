import numpy as np
import pytest
from PIL import Image, ImageOps

from halfbyte import HalfbyteError
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.targets import IGNORED
from halfbyte.onnxkit.runtime import Input

FIXED = Input("x", np.dtype("f4"), (None, 3, 48, 64))
FREE = Input("x", np.dtype("f4"), (None, 3, None, None))
FRAMINGS = [
    ({"letterbox": True}, FIXED),
    ({"letterbox": True, "resize": 56}, FREE),
    ({}, FIXED),
    ({"resize": (48, 64)}, FIXED),
    ({"resize": 71}, FIXED),
    ({"resize": (30, 90)}, FIXED),
    ({"resize": 50}, FREE),
    ({"resize": 60, "crop": 41}, FREE),
    ({}, FREE),
]


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8))


def fed(picture, spec, **options):
    return Preprocessing(0, 1 / 255, **options).apply(picture, spec).round().transpose(1, 2, 0)


def test_a_letterbox_is_centred_on_grey():
    picture, wanted = noise(128, 42), np.full((48, 64, 3), 114)
    wanted[13:34] = picture.resize((64, 21), Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(fed(picture, FIXED, letterbox=True), wanted)
    grey = Input("x", np.dtype("f4"), (1, 1, 48, 64))
    assert fed(noise(1, 500), grey, letterbox=True)[0, 0] == 114


def test_a_letterbox_takes_the_size_that_the_model_leaves_free():
    for options, shape in (({"resize": 20}, (20, 20)), ({"resize": 9, "crop": (8, 6)}, (8, 6))):
        assert fed(noise(30, 10), FREE, letterbox=True, **options).shape[:2] == shape
    assert fed(noise(30, 10), FIXED, letterbox=True, resize=20).shape[:2] == (48, 64)
    with pytest.raises(HalfbyteError, match="--resize"):
        fed(noise(30, 10), FREE, letterbox=True)
    with pytest.raises(HalfbyteError, match="True or False"):
        Preprocessing(letterbox="yes")


def test_a_picture_that_is_too_small_for_the_crop_is_scaled_to_cover_it():
    picture, method = noise(77, 51), Image.Resampling.BILINEAR
    for resize, resized in ((None, picture), ((30, 90), picture.resize((90, 30), method))):
        wanted = ImageOps.fit(resized, (64, 48), method)
        np.testing.assert_array_equal(fed(picture, FIXED, resize=resize), wanted)


@pytest.mark.parametrize(("options", "spec"), FRAMINGS)
@pytest.mark.parametrize("size", [(121, 80), (70, 133)])
def test_boxes_and_masks_land_where_the_pixels_do(options, spec, size):
    box = np.array([[-9, -7, 13, 11]]) + np.tile(size, 2) // 2
    left, top, right, bottom = box[0]
    mask = np.zeros(size[::-1], np.uint8)
    mask[top:bottom, left:right] = 1
    white = fed(Image.fromarray(mask * 255), spec, **options)[..., 0] > 127
    frame = Preprocessing(**options).frame(size, spec)
    for region in (white, frame.mask_to_input(mask) == 1):
        rows, columns = np.nonzero(region)
        seen = [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]
        np.testing.assert_allclose(frame.to_input(box), seen, atol=0.6)
    np.testing.assert_allclose(frame.to_picture(frame.to_input(box)), box)
    back = frame.mask_to_picture(frame.mask_to_input(mask).repeat(2, 0).repeat(3, 1))
    assert back.shape == mask.shape
    assert ((back == 1) != mask).sum() < 0.3 * mask.sum()


def test_what_one_side_lacks_is_ignored_or_clipped():
    boxed, cropped = (Preprocessing(letterbox=x).frame((128, 48), FIXED) for x in (True, False))
    wanted = np.full((48, 64), IGNORED)
    wanted[12:36] = 7
    np.testing.assert_array_equal(boxed.mask_to_input(np.full((3, 8), 7, np.uint8)), wanted)
    wanted = np.full((48, 128), IGNORED)
    wanted[:, 32:96] = 7
    np.testing.assert_array_equal(cropped.mask_to_picture(np.full((3, 4), 7)), wanted)
    huge = np.array([[-500, -500, 500, 500]])
    assert boxed.to_input(huge).tolist() == [[0, 12, 64, 36]]
    assert cropped.to_input(huge).tolist() == [[0, 0, 64, 48]]
    assert boxed.to_picture(huge).tolist() == [[0, 0, 128, 48]]


@pytest.mark.parametrize(
    ("given", "dtype", "shape"),
    [
        (Preprocessing((0.4, 0.5, 0.6), (0.2, 0.3, 0.4), bgr=True), "f4", (1, 3, 6, 8)),
        (Preprocessing(0, 1 / 255), "f4", (1, 6, 8, 3)),
        (Preprocessing(0.5, 1 / 255), "i1", (1, 3, 6, 8)),
        (Preprocessing(0, 1 / 255), "i4", (1, 3, 6, 8)),
        (Preprocessing(bgr=True), "u1", (1, 6, 8, 3)),
    ],
)
def test_a_fed_sample_turns_back_into_its_picture(given, dtype, shape):
    spec, picture = Input("x", np.dtype(dtype), shape), noise(8, 6)
    np.testing.assert_array_equal(given.picture(given.apply(picture, spec)[None], spec), picture)


def test_an_unknown_range_is_stretched_and_other_inputs_are_no_pictures():
    spec = Input("x", np.dtype("f4"), (1, 1, 1, 4))
    picture = Preprocessing().picture(np.array([[[-3.0, -2, 0, 2]]]), spec)
    assert np.asarray(picture).tolist() == [[[x] * 3 for x in (0, 51, 153, 255)]]
    assert Preprocessing().picture(np.ones((1, 5)), Input("x", spec.dtype, (1, 5))) is None

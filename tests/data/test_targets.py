import json
from pathlib import Path

import numpy as np
import pytest
import torch
from onnx import parser
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from halfbyte import HalfbyteError
from halfbyte.data import calibration
from halfbyte.data.calibration import Sampling, gather
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples, sample_files
from halfbyte.data.targets import IGNORED
from halfbyte.graph.pytorch.examples import find_example
from halfbyte.graph.pytorch.module import Module
from halfbyte.onnxkit.runtime import Input, Session

INPUTS = [Input("x", np.dtype("f4"), (None, 3, 20, 20))]
BOXED = Preprocessing(0, 1, letterbox=True)  # Of 40×20, half the size and five rows down.
RNG = np.random.default_rng(0)
PHOTO = RNG.integers(0, 256, (20, 40, 3), np.uint8)
X = RNG.random((6, 3, 20, 20), np.float32)
ROW, CORNERS = "3 0.5 0.5 0.5 0.4", [[5, 8, 15, 12]]
SHAPE = np.zeros((20, 40), np.uint8)
SHAPE[6:14, 10:30] = 1


def write(root, files):
    for name, content in files.items():
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | dict):
            path.write_bytes(
                (json.dumps(content) if isinstance(content, dict) else content).encode()
            )
        else:
            (content if isinstance(content, Image.Image) else Image.fromarray(content)).save(path)
    return root


def targets(data, given=BOXED, labelled=True):
    return [x.target(INPUTS, given) for x in read_samples(data, INPUTS, labelled=labelled)]


def boxes(data, given=BOXED):
    values = [target.value for target in targets(data, given)]
    return [(x.classes.tolist(), x.corners.round(3).tolist()) for x in values]


def framed(mask):
    return np.pad(mask[1::2, 1::2].astype(int), ((5, 5), (0, 0)), constant_values=IGNORED)


@pytest.mark.parametrize(
    ("pictures", "labels", "data"),
    [
        ("images", "labels", "."),
        ("images", "labels", "images"),
        ("images/val", "labels/val", "images/val"),
        ("images/x/images/val", "images/x/labels/val", "images/x"),
        ("train/Images", "train/Labels", "train/Images"),
        ("photos", "photos", "photos"),
    ],
)
def test_yolo_layouts(tmp_path, monkeypatch, pictures, labels, data):
    files = {f"{pictures}/{name}": PHOTO for name in ("a.1.JPG", "b.png", "c.png")}
    files |= {f"{labels}/a.1.TXT": ROW, f"{labels}/b.txt": "", f"{labels}/labels.cache": "?"}
    write(tmp_path, files | {f"{labels}/classes.txt": "cat\n", f"{data}/labels.txt": "cat\n"})
    monkeypatch.chdir(tmp_path / data)
    assert boxes(".") == [([3], CORNERS), ([], []), ([], [])]
    assert targets(".")[0].source == str(tmp_path / labels / "a.1.TXT")
    assert tmp_path / labels / "a.1.TXT" in sample_files(".")
    assert {x.label for x in read_samples(".", INPUTS, labelled=True)} == {None}
    assert targets(".", labelled=False) == [None] * 3


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff\r\n3.0\t0.5\t.5\t5e-1\t0.4 \r\n\r\n",
        "3, 0.5,0.5,0.5,0.4",
        "3 0.25 0.3 0.75 0.3 0.5 0.7",
        "3 0.5 0.3 0.75 0.5 0.5 0.7 0.25 0.5",
        f"{ROW} 0.4 0.4 2 0 0 0",
        f"{ROW} 0.4 0.4 1",
        f"{ROW} 0.3 0.4 0.7 0.6 0 0",
    ],
)
def test_yolo_rows_of_boxes_polygons_and_poses(tmp_path, text):
    assert boxes(write(tmp_path, {"a.png": PHOTO, "a.txt": text})) == [([3], CORNERS)]


def test_a_small_polygon_in_the_middle_is_no_pose(tmp_path):
    write(tmp_path, {"a.png": PHOTO, "a.txt": "0 0.5 0.5 0.6 0.5 0.6 0.6 0.5 0.6"})
    assert boxes(tmp_path) == [([0], [[10, 10, 12, 11]])]


@pytest.mark.parametrize(
    "row",
    ["0 20 10 8 8", "-1 .5 .5 .1 .1", "0.5 .5 .5 .1 .1", "cat .5 .5 .1 .1", "0 .5 .5 .1",
     "0 .5 .5 -.1 .1", "0 nan .5 .1 .1", "0 .5 .5 .1 .1 .9"],
)  # fmt: skip
def test_a_bad_yolo_row_is_named(tmp_path, row):
    write(tmp_path, {"images/a.png": PHOTO, "labels/a.txt": f"{ROW}\n\n{row}"})
    with pytest.raises(HalfbyteError, match=r"line 3 of .*a\.txt"):
        targets(tmp_path)


def test_captions_are_no_labels_and_class_folders_stay(tmp_path):
    write(tmp_path, {"cat/a.png": PHOTO, "cat/a.txt": "2 cats", "dog/b.png": PHOTO})
    assert targets(tmp_path) == [None, None]
    write(tmp_path, {"cat/a.txt": ROW, "dog/b.txt": ROW})
    assert [x.label for x in read_samples(tmp_path, INPUTS, labelled=True)] == [0, 1]
    assert boxes(tmp_path) == [([3], CORNERS)] * 2


def test_a_split_with_no_labels_is_not_taken_for_empty_pictures(tmp_path):
    write(
        tmp_path, {"images/val/a.png": PHOTO, "images/test/b.png": PHOTO, "labels/val/a.txt": ROW}
    )
    assert targets(tmp_path / "images/test") == [None]
    with pytest.raises(HalfbyteError, match="test have no labels"):
        targets(tmp_path)


def test_boxes_follow_the_upright_picture_and_the_crop(tmp_path):
    exif = Image.Exif()
    exif[274] = 6
    Image.fromarray(np.rot90(PHOTO)).save(tmp_path / "a.jpg", exif=exif)
    write(tmp_path, {"a.txt": f"1 0.1 0.5 0.2 1\n{ROW}"})
    assert boxes(tmp_path) == [([1, 3], [[0, 5, 4, 15], *CORNERS])]
    assert boxes(tmp_path, Preprocessing(0, 1)) == [([3], [[0, 6, 20, 14]])]


def coco(image=None, annotation=None):
    kinds = [(90, "dog", "pets"), (0, "pets", "none"), (7, "cat", "pets")]
    box = {"id": 1, "image_id": 5, "category_id": 90, "bbox": [10, 6, 20, 8], "iscrowd": 1}
    return {
        "images": [
            {"id": 2, "file_name": "b.png"},
            {"id": 5, "file_name": "a.png", "width": 40, "height": 20} | (image or {}),
        ],
        "annotations": [box | {"segmentation": [[1, 2]]} | (annotation or {})],
        "categories": [dict(zip(("id", "name", "supercategory"), x, strict=True)) for x in kinds],
    }


@pytest.mark.parametrize(
    ("pictures", "file", "folders"),
    [
        ("valid", "valid/_annotations.coco.json", ["valid", "."]),
        ("images", "boxes.JSON", [".", "images"]),
        ("images", "annotations/default.json", [".", "images"]),
        ("val2017", "annotations/instances_val2017.json", [".", "val2017"]),
        ("images/val", "annotations/instances_val.json", [".", "images/val"]),
    ],
)
def test_coco_layouts(tmp_path, pictures, file, folders):
    captions = coco() | {"annotations": [{"image_id": 5, "caption": "a dog"}]}
    others = {
        "annotations/captions.json": captions,
        "notes.json": "{",
        "a.json": {"annotations": 1},
    }
    write(tmp_path, {f"{pictures}/a.png": PHOTO, f"{pictures}/b.png": PHOTO, file: coco()} | others)
    for data in (tmp_path / x for x in (file, *folders)):
        assert boxes(data) == [([1], CORNERS), ([], [])]
        first = targets(data)[0]
        assert (first.value.crowd.tolist(), first.source) == ([True], f"{tmp_path / file} (a.png)")
        assert {tmp_path / file, tmp_path / pictures / "a.png"} <= set(sample_files(data))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.json": coco({"width": 20, "height": 40})}, "a.png as 20×40"),
        ({"x.json": coco({"file_name": "c.png"})}, "c.png, which is missing"),
        ({"x.json": coco({"id": 2})}, "same id"),
        ({"x.json": coco(annotation={"bbox": [1, 1, -2, 2]})}, "a.png the box"),
        ({"x.json": coco(annotation={"bbox": [1, 1, np.nan, 2]})}, "a.png the box"),
        ({"x.json": coco(annotation={"bbox": [99, 1, 2, 2]})}, "outside a.png"),
        ({"x.json": coco(annotation={"category_id": 8})}, "category_id 8"),
        ({"x.json": coco(annotation={"image_id": 8})}, "image_id 8"),
        ({"x.json": coco() | {"images": [{"id": 1}]}}, "no 'file_name'"),
        ({"x.json": json.dumps(coco())[:-9]}, "not whole JSON"),
        ({"x.json": coco(), "y.json": coco()}, "y.json"),
        ({"x.json": coco(), "c.png": PHOTO}, "does not list"),
    ],
)
def test_a_coco_file_that_does_not_fit_is_named(tmp_path, files, message):
    write(tmp_path, {"a.png": PHOTO, "b.png": PHOTO} | files)
    with pytest.raises(HalfbyteError, match=rf"x\.json.*{message}"):
        targets(tmp_path)
    assert set(targets(tmp_path, labelled=False)) == {None}


@pytest.mark.parametrize(
    ("picture", "mask", "data"),
    [
        ("images/a.jpg", "masks/a.png", "."),
        ("images/val/a.png", "annotations/val/a_mask.PNG", "images/val"),
        ("train/images/a.png", "train/labels/a.bmp", "."),
        ("JPEGImages/a.jpg", "SegmentationClass/a.png", "."),
        ("a.jpg", "masks/a.png", "."),
        ("a.jpg", "a.png", "."),
        ("a.png", "a_mask.png", "."),
    ],
)
def test_masks_are_never_samples(tmp_path, picture, mask, data):
    data = write(tmp_path, {picture: PHOTO, mask: SHAPE * 255}) / data
    for labelled in (False, True):
        (sample,) = read_samples(data, INPUTS, labelled=labelled)
        assert (Path(sample.name), sample.label) == (tmp_path / picture, None)
    (target,) = targets(data)
    np.testing.assert_array_equal(target.value, framed(SHAPE).astype(np.int16), strict=True)
    assert Path(target.source) == tmp_path / mask
    assert tmp_path / mask in sample_files(data)


@pytest.mark.parametrize(("photo", "twin"), [(PHOTO, PHOTO), (PHOTO, PHOTO[..., 0]), (SHAPE,) * 2])
def test_a_png_copy_of_a_photo_is_no_mask(tmp_path, photo, twin):
    assert targets(write(tmp_path, {"a.jpg": photo, "a.png": twin})) == [None, None]


def palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(PHOTO.ravel()[:768].tolist())
    return image


VOID = np.where(SHAPE, IGNORED, 0)
SOFT = np.where(SHAPE, 255 - PHOTO[..., 0] // 8, PHOTO[..., 0] // 8)


@pytest.mark.parametrize(
    ("files", "wanted"),
    [
        ({"a.png": SHAPE > 0, "b.png": SHAPE * 0}, [SHAPE, SHAPE * 0]),
        ({"a.png": SHAPE * 255, "b.png": SHAPE * 3}, [VOID, SHAPE * 3]),
        ({"a.png": palette(SHAPE * 255), "b.png": palette(SHAPE * 200)}, [VOID, SHAPE * 200]),
        ({"a.png": SOFT, "b.png": SHAPE * 100}, [SHAPE, SHAPE * 0]),
        ({"a.jpg": SHAPE * 255, "b.jpg": np.dstack([SHAPE * 255] * 3)}, [SHAPE, SHAPE]),
        ({"a.png": SHAPE[..., None] * np.uint8([128, 0, 0])}, [SHAPE]),
        ({"a.png": SHAPE[..., None] * np.uint8([0, 0, 0, 255])}, [SHAPE]),
        ({"a.png": np.dstack([SHAPE * 2] * 3)}, [SHAPE * 2]),
        ({"a.png": SHAPE * np.uint16(700)}, [SHAPE * np.uint16(700)]),
        ({"a.png": SHAPE[::2, ::2]}, [SHAPE]),
    ],
)
def test_what_a_masks_values_mean(tmp_path, files, wanted):
    write(tmp_path / "masks", files)
    write(tmp_path / "images", {f"{name[0]}.png": PHOTO for name in files})
    np.testing.assert_array_equal([x.value for x in targets(tmp_path)], list(map(framed, wanted)))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"b.png": PHOTO}, r"b\.png has more colours"),
        ({"b.png": SHAPE[..., None] * np.uint8([0, 9, 0])}, "differ in colour"),
        ({"b.png": SHAPE[:, :20]}, r"b\.png is 20×20"),
        ({"b.jpg": SHAPE * 5}, r"JPEG has blurred .*b\.jpg"),
        ({"b.tif": SHAPE / np.float32(3)}, r"b\.tif holds values"),
        ({"b.png": "text"}, r"cannot read .*b\.png"),
        ({"c.png": SHAPE}, r"b\.png has no mask"),
    ],
)
def test_a_mask_that_does_not_fit_is_named(tmp_path, files, message):
    write(tmp_path / "masks", {"a.png": SHAPE[..., None] * np.uint8([9, 0, 0])} | files)
    write(tmp_path / "images", {"a.png": PHOTO, "b.png": PHOTO})
    with pytest.raises(HalfbyteError, match=message):
        targets(tmp_path)
    assert targets(tmp_path, labelled=False) == [None, None]


def refilled(y):
    buffer = np.empty_like(y[:2])
    for start in (0, 2, 4):
        buffer[:] = y[start : start + 2]
        yield X[start : start + 2], buffer


@pytest.mark.parametrize(
    "y", [X[:, 0, 0, 0], X[:, 0, 0, :1], X[:, :1], (X[:, 0] * 4).astype(int), X[:, 0, 0] > 0.5]
)
def test_every_form_in_memory_gives_the_same_targets(tmp_path, y):
    np.savez(tmp_path / "a.npz", image=X, mask=y)
    rows = [{"pixel_values": x, "labels": row, "name": "a"} for x, row in zip(X, y, strict=True)]
    forms = (X, y), {"input": X, "target": y}, tmp_path / "a.npz", DataLoader(rows, 4), rows
    loader = DataLoader(TensorDataset(torch.from_numpy(X), torch.from_numpy(y)), 5)
    for data in (*forms, loader, refilled(y), zip(X, y.tolist(), strict=True)):
        samples = list(read_samples(data, INPUTS))
        found = [sample.target(INPUTS, BOXED) for sample in samples]
        np.testing.assert_array_equal([x.value for x in found], y)
        assert found[3].value.dtype.kind == y.dtype.kind


def test_class_numbers_and_names_are_no_targets():
    assert targets((X, np.arange(6))) == targets([(X, list("abcdef"))]) == [None] * 6
    assert targets([(X, [0, 1, 2, 3, 4, 5])]) == [None] * 6
    sample = next(read_samples({"x": X, "label": np.arange(6), "mask": X[:, 0]}, INPUTS))
    assert (sample.label, sample.target(INPUTS, BOXED).source) == (0, "the target of sample 0")


def test_a_pictures_mask_is_framed_with_it():
    pairs = [(PHOTO, SHAPE), (Image.fromarray(PHOTO), palette(SHAPE)), (PHOTO, SHAPE[None])]
    for target, (_, mask) in zip(targets(pairs), pairs, strict=True):
        assert target.value.ndim == np.ndim(mask)
        np.testing.assert_array_equal(target.value.squeeze(), framed(SHAPE))


def test_detection_items_and_batches():
    target = {"boxes": torch.tensor([[10.0, 6, 30, 14]]), "labels": torch.tensor([3])}
    empty = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    items = [(PHOTO, target), (PHOTO[:9], empty)]
    lists = DataLoader(items, 2, collate_fn=lambda batch: tuple(zip(*batch, strict=True)))
    flat = [{"image": image} | labels for image, labels in items]
    for data in (items, lists, next(iter(lists)), DataLoader(items, 1), flat):
        assert boxes(data) == [([3], CORNERS), ([], [])]
    for data in ([(X[:2], [target, empty])], [(list(torch.from_numpy(X[:2])), [target, empty])]):
        assert boxes(data) == [([3], [[10, 6, 30, 14]]), ([], [])]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (X[:5, 0], "6 samples has 5 targets"),
        ([{"boxes": [], "labels": []}], "6 samples has 1 targets"),
        (np.full(6, np.nan), "NaN"),
        ([{"boxes": [[5, 5, 1, 1]], "labels": [0]}] * 6, "left, top"),
    ],
)
def test_bad_targets_matter_only_if_labels_are_wanted(labels, message):
    assert len(targets([(X, labels)], labelled=False)) == 6
    with pytest.raises(HalfbyteError, match=message):
        targets([(X, labels)])


def gathered(data, eval_data=None, given=BOXED, size="20,20", top_up=False):
    text = f"""<ir_version: 9, opset_import: ["" : 17]>
        g (float[N,3,{size}] x) => (float[N,3,{size}] y) {{ y = Relu(x) }}"""
    session, wanted = Session(parser.parse_model(text)), Sampling(10, 2, top_up=top_up)
    return gather(session, data, eval_data, given, wanted, 0, lambda items, *_: items)


@pytest.mark.parametrize("y", [X[:, 0], X[:, 0, 0, 0]])
def test_a_calibration_keeps_targets_beyond_its_memory(monkeypatch, y):
    monkeypatch.setattr(calibration, "MEMORY_BUDGET", 0)
    kept = gathered((X, y), X)
    np.testing.assert_array_equal([x.value for x in kept.targets([4, 1, 0])[:2]], y[[4, 1]])
    assert kept.targets(kept.held_out) is None
    with pytest.raises(HalfbyteError, match="only some"):
        kept.targets([0, 6])
    contents = [[np.asarray(x).tobytes() for x in gathered((X, z)).contents()] for z in (y, y, -y)]
    assert contents[0] == contents[1] != contents[2]


@pytest.mark.parametrize("data", [None, [PHOTO, PHOTO[:9], PHOTO[:, :7]]])
def test_made_up_pictures_have_the_letterboxs_size(data):
    kept = gathered(data, None, Preprocessing(0, 1, 16, letterbox=True), "H,W", top_up=True)
    assert [kept.samples[k]["x"].shape for k in kept.fitted] == [(1, 3, 16, 16)] * 10


def test_a_module_is_exported_on_a_detection_loaders_images():
    target = {"boxes": torch.zeros(0, 4), "labels": torch.zeros(0, dtype=torch.int64)}
    images, module = tuple(torch.from_numpy(X)), Module(torch.nn.Conv2d(3, 2, 1).eval())
    for data in (
        [(images, (target,) * 6)],
        (images, (target,) * 6),
        [{"image": images[0]} | target],
    ):
        (feed,) = find_example(module, data, Preprocessing())[0].feeds.values()
        np.testing.assert_array_equal(feed[0], X[0])

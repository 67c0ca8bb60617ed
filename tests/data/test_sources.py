import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset

from halfbyte import HalfbyteError
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples
from halfbyte.onnxkit.runtime import Input

INPUTS = [Input("x", np.dtype("f4"), (None, 3, 8, 8))]
PIXELS = np.random.default_rng(0).integers(0, 256, (6, 8, 8, 3), np.uint8)
FLOATS = (PIXELS / np.float32(255)).transpose(0, 3, 1, 2)
LABELS = np.array([0, 0, 1, 1, 2, 2])


def read(data, **options):
    samples = list(read_samples(data, INPUTS, labelled=True, **options))
    arrays = [sample.feeds(INPUTS, Preprocessing(0, 1))["x"] for sample in samples]
    return np.concatenate(arrays), [sample.label for sample in samples]


def save_images(folder, names):
    for name, pixels in zip(names, PIXELS, strict=True):
        (folder / name).parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(folder / name)


def dataset():
    return TensorDataset(torch.from_numpy(FLOATS), torch.from_numpy(LABELS))


@pytest.mark.parametrize(
    ("make", "labelled"),
    [
        (lambda: FLOATS, False),
        (lambda: FLOATS.astype("f8"), False),
        (lambda: PIXELS, False),
        (lambda: PIXELS.transpose(0, 3, 1, 2), False),
        (lambda: list(FLOATS), False),
        (lambda: (x[None] for x in FLOATS), False),
        (lambda: [Image.fromarray(x) for x in PIXELS], False),
        (lambda: torch.from_numpy(FLOATS).requires_grad_(), False),
        (lambda: (FLOATS, LABELS), True),
        (lambda: {"x": FLOATS, "labels": LABELS}, True),
        (lambda: zip(PIXELS, LABELS.tolist(), strict=True), True),
        (dataset, True),
        (lambda: DataLoader(dataset(), batch_size=5), True),
    ],
)
def test_every_form_in_memory_gives_the_same_samples(make, labelled):
    arrays, labels = read(make())
    np.testing.assert_array_equal(arrays, FLOATS)
    assert labels == (LABELS.tolist() if labelled else [None] * 6)


def test_array_files(tmp_path):
    np.save(tmp_path / "a.npy", np.asfortranarray(FLOATS))
    np.savez_compressed(tmp_path / "b.npz", images=PIXELS, labels=LABELS, names=list("abcdef"))
    np.testing.assert_array_equal(read(tmp_path / "a.npy")[0], FLOATS)
    np.testing.assert_equal(read(tmp_path / "b.npz"), (FLOATS, LABELS))


@pytest.mark.parametrize("folders", [("ant", "bee", "cat"), ("0", "1", "2")])
def test_a_folder_per_class(tmp_path, folders):
    save_images(tmp_path, [f"{folders[label]}/{i}.PNG" for i, label in enumerate(LABELS)])
    (tmp_path / folders[0] / "._0.png").write_text("a stray file")
    np.testing.assert_equal(read(tmp_path), (FLOATS, LABELS))


@pytest.mark.parametrize(
    "line", ["{} {}\n", "{}\t{}\r\n\r\n", "{},{}\n", '"{}";"{}"\n', "./{}  {}.0 \n"]
)
def test_label_lists_as_people_save_them(tmp_path, line):
    names = [f"my photo {i}.png" for i in range(6)]
    save_images(tmp_path, names)
    rows = [line.format(name.upper(), label) for name, label in zip(names, LABELS, strict=True)]
    (tmp_path / "Labels.txt").write_text("file,label\n" + "".join(rows[::-1]), "utf-8-sig")
    assert read(tmp_path)[1] == LABELS.tolist()


def test_a_limit_takes_a_seeded_subset_and_ends_an_endless_stream():
    assert len({tuple(read((FLOATS, LABELS), limit=2, seed=s)[1]) for s in range(8)}) > 2
    assert len(read(iter(lambda: [FLOATS], None), limit=9)[0]) == 9


def test_object_arrays_are_never_unpickled(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}], object))
    with pytest.raises(HalfbyteError, match="pickled"):
        read(tmp_path / "a.npy")


def test_preprocessing_equals_torchvision():
    from torchvision import transforms

    image = Image.fromarray(np.random.default_rng(0).integers(0, 256, (31, 45, 3), np.uint8))
    mean, std = (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    steps = transforms.Resize(11), transforms.CenterCrop(8), transforms.ToTensor()
    wanted = transforms.Normalize(mean, std)(transforms.Compose(steps)(image))
    np.testing.assert_allclose(
        Preprocessing(mean, std, 11).apply(image, INPUTS[0]), wanted, atol=1e-6
    )


def test_channel_order_layout_and_sixteen_bits():
    spec = Input("x", np.dtype("f4"), (1, 8, 8, 3))
    got = Preprocessing(0, 1 / 255, bgr=True).apply(Image.fromarray(PIXELS[0]), spec)
    np.testing.assert_allclose(got, PIXELS[0, ..., ::-1], atol=1e-4)
    deep = Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) * 257)
    np.testing.assert_allclose(Preprocessing(0, 1).apply(deep, spec)[..., 1], FLOATS[0, 0])

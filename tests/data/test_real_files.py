"""Images, arrays and label lists as people have them."""

import errno
import os
import unicodedata

import numpy as np
import pytest
from PIL import Image

from halfbyte import HalfbyteError
from halfbyte._support.files import write_atomically
from halfbyte.data.preprocessing import Preprocessing
from halfbyte.data.sources import read_samples
from halfbyte.onnxkit.runtime import Input

INPUTS = [Input("x", np.dtype("f4"), (None, 3, None, None))]
GREY = np.repeat(np.repeat(np.array([[40, 120, 200]], np.uint8), 16, 0), 8, 1)


def fed(data, inputs=INPUTS):
    return [x.feeds(inputs, Preprocessing(0, 1 / 255))["x"][0] for x in read_samples(data, inputs)]


def test_every_kind_of_picture_gives_the_same_pixels(tmp_path):
    folder, grey = tmp_path / "фото" / "a b" / "写真", Image.fromarray(GREY)
    folder.mkdir(parents=True)
    for mode, name in {"L": "a.PNG", "LA": "b.png", "RGBA": "c.png", "CMYK": "d.JPG"}.items():
        grey.convert(mode).save(folder / name, quality=100)
    grey.convert("P").save(folder / "e.png", transparency=bytes([128] * 256))
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "f.png")
    Image.fromarray(GREY.astype(np.uint16) * 257).save(folder / "g.TIF")
    (exif := Image.Exif())[0x0112] = 6
    grey.rotate(90, expand=True).save(folder / "é.jpeg", exif=exif, quality=100)
    for stray in ("Thumbs.db", "notes.txt", "._a.png"):
        (folder / stray).write_text("stray")
    np.testing.assert_allclose(fed(tmp_path), np.broadcast_to(GREY, (8, 3, 16, 24)), atol=2)
    Image.fromarray(GREY / np.float32(255)).save(folder / "float.tif")
    with pytest.raises(HalfbyteError, match=r"float\.tif"):
        fed(tmp_path)


def test_arrays_may_have_channels_last_or_be_float64():
    x = np.random.default_rng(0).normal(size=(2, 3, 5, 7)).astype("f4")
    for given in (x.astype("f8"), x.transpose(0, 2, 3, 1), list(x.transpose(0, 2, 3, 1))):
        np.testing.assert_array_equal(fed(given), x)
    last = [Input("x", np.dtype("f4"), (None, 5, 7, 3))]
    np.testing.assert_array_equal(fed(x, last), x.transpose(0, 2, 3, 1))
    with pytest.raises(HalfbyteError, match="over the limit"):
        fed(np.broadcast_to(np.float32(0), (1, 3, 8192, 8192)))


@pytest.fixture
def labels(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("2 cats, café.jpg", "sub/7.png"):
        Image.fromarray(GREY).save(tmp_path / name)

    def read(text):
        (tmp_path / "Labels.CSV").write_text(text, "utf-8")
        return [sample.label for sample in read_samples(tmp_path, INPUTS, labelled=True)]

    return read


@pytest.mark.parametrize(
    "text",
    [
        "2 cats, café.jpg 4\nsub/7.png 0",
        '\ufeffMy labels\r\n\r\nfile;class\r\n"2 cats, café.jpg";"4"\r\n;\r\nsub\\7.png;0;\r\n',
        unicodedata.normalize("NFD", "2 CATS, CAFÉ.JPG\t4.0\n7.png\t0"),
        ',file,label\n0,"2 cats, café.jpg",4\n1,/data/sub/7.png,0',
        "2 cats, café.jpg 4.000e+00\nsub/7.png 0.000e+00",
        '4,"2 cats, café.jpg"\n0,sub/7.png',
        "2 cats, café.jpg,4,tabby\nsub/7.png,0,tench",
        "2 cats, café.jpg,4E+00\nsub/7.png,0e0",
        "4 2 cats, café.jpg\n0 sub/7.png",
        "val\t2 cats, café.jpg\t4\nval\tsub/7.png\t0",
        "0,2 cats, café.jpg,4\n1,sub/7.png,0",
        "label,file,fold\n4,2 cats, café.jpg,1\n0,sub/7.png,2",
        "Label File Fold\n4 2 cats, café.jpg 1\n0 sub/7.png 2",
        "split,file,label\nval,2 cats, café.jpg,4\nval,sub/7.png,0",
        "Photos;;;\nid;Image;width;ClassID\n9;2 cats, café.jpg;24;4\n5;sub/7.png;24;0",
        "file,class,target,fold\n2 cats, café.jpg,tabby,4,1\nsub/7.png,tench,0,1",
        "file,fold,digit\n2 cats, café.jpg,1,4\nsub/7.png,2,0",
        "file,label,predicted_label\n2 cats, café.jpg,4,1\nsub/7.png,0,1",
        '"file","fold","label"\n"1","2 cats, café.jpg",3,4\n"2","sub/7.png",3,0',
        "Validation set\n2 cats, café.jpg 4\nsub/7.png 0\nother/old 7.png 3 3",
        "# file label name\n2 cats, café.jpg 4 tabby cat\nsub/7.png 0 tench",
    ],
)
def test_label_lists(labels, text):
    assert labels(text) == [4, 0]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2 cats, café.jpg 4\nsub/7.png tench", "no label for sub/7.png"),
        ("2 cats, café.jpg 4\nsub/7.png 0 9", "line 2 .* several numbers"),
        ("2 cats, café.jpg 4\nsub/7.png 0\nsub/7.png 1", "two labels"),
        ("2 cats, café.jpg 4\n1,sub/7.png,", "no label"),
        ("4,2 cats, café.jpg,1\n0,sub/7.png,2", "line 1 .* several numbers"),
        ("17,2 cats, café.jpg,tabby\n9,sub/7.png,tench", "no label"),
        ("file,label\n2 cats, café.jpg,4,5\nsub/7.png,0", "line 2 .* several numbers"),
        ("file,label,class\n2 cats, café.jpg,4,4\nsub/7.png,0,1", "line 3 .* several numbers"),
        ("file,a,b\n2 cats, café.jpg,4,1\nsub/7.png,0,1", "line 2 .* several numbers"),
        ("file,fold\n2 cats, café.jpg,4\nsub/7.png,0", "line 1 .* no column of class numbers"),
        (",file\n0,2 cats, café.jpg\n1,sub/7.png", "line 1 .* no column"),
        ("file,label,age\n2 cats, café.jpg,tabby,4\nsub/7.png,tench,0", "line 1 .* no column"),
        ("file,label,fold\n2 cats, café.jpg,4,1\nsub/7.png,,1", "no label for sub/7.png"),
        ("file label fold\n2 cats, café.jpg 4 1\nsub/7.png 1", "line 3 .* does not fit"),
    ],
)
def test_unclear_label_lists_are_refused(labels, text, cause):
    with pytest.raises(HalfbyteError, match=cause):
        labels(text)


def test_a_full_disk_or_a_kill_leaves_nothing_behind(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    write_atomically(output := tmp_path / "out.onnx", b"old")
    with monkeypatch.context() as patch, pytest.raises(HalfbyteError, match="No space"):
        patch.setattr(os, "fsync", full)
        write_atomically(output, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]
    with monkeypatch.context() as patch, pytest.raises(HalfbyteError):  # As if killed.
        patch.setattr(os, "fsync", full)
        patch.setattr(type(output), "unlink", lambda *_, **__: None)
        write_atomically(output, b"new")
    assert len(list(tmp_path.iterdir())) == 2
    write_atomically(output, b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"]

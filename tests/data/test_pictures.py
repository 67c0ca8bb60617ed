"""Every mode and format is read as it looks, or refused by name."""

import struct
import zlib

import numpy as np
import pytest
from PIL import EpsImagePlugin, Image, ImageOps

from halfbyte import HalfbyteError
from halfbyte.data.folders import find_images
from halfbyte.data.preprocessing import Preprocessing, open_image
from halfbyte.onnxkit.runtime import Input

RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)
GREY, DEEP = Image.fromarray(RAMP), RAMP.astype(np.uint16) * 257


def seen(source):
    return np.asarray(open_image(source).convert("L"))


def saved(image, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def deep_colour_png(levels, path):
    """Pillow reads these, but does not write them."""
    rows = b"".join(b"\0" + row.repeat(3).astype(">u2").tobytes() for row in levels)
    head = struct.pack(">IIBBBBB", *levels.shape[::-1], 16, 2, 0, 0, 0)
    chunks = [b"IHDR" + head, b"IDAT" + zlib.compress(rows), b"IEND"]
    parts = [struct.pack(f">I{len(x)}sI", len(x) - 4, x, zlib.crc32(x)) for x in chunks]
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(parts))
    return path


@pytest.mark.parametrize("mode", sorted(set(Image.MODES) - {"F"}))
def test_every_mode_looks_the_same(mode):
    if mode.startswith("I"):
        kind = {"I": "=i4", "I;16B": ">u2", "I;16N": "=u2"}.get(mode, "<u2")
        image = Image.frombytes(mode, GREY.size, DEEP.astype(kind).tobytes())
    else:
        base = {"La": "LA", "RGBa": "RGBA", "P": "L", "PA": "LA"}.get(mode, "RGB")
        image = GREY.convert(base).convert(mode, dither=Image.Dither.NONE)
    wanted = 255 * (RAMP >= 128) if mode == "1" else RAMP
    np.testing.assert_allclose(seen(image), wanted, atol=1)


@pytest.mark.parametrize("suffix", "tga jp2 pcx sgi dds pgm bmp gif tif png".split())  # noqa: SIM905
def test_lossless_formats_are_found_and_read(tmp_path, suffix):
    path = saved(GREY, tmp_path / f"a.{suffix}")
    assert find_images(tmp_path) == [path]
    np.testing.assert_array_equal(seen(path), RAMP)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("suffix", ["png", "jpg", "tif"])
def test_pictures_are_turned_once_and_the_original_is_kept(tmp_path, suffix, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    path = saved(GREY, tmp_path / f"a.{suffix}", exif=exif)
    with Image.open(path) as image:
        wanted, before = ImageOps.exif_transpose(image), (image.tobytes(), dict(image.info))
        for source in (path, image, image.convert("RGB"), open_image(path)):
            np.testing.assert_array_equal(seen(source), wanted)
        assert (image.tobytes(), image.info) == before


def test_a_damaged_tag_does_not_stop_the_turn(tmp_path):
    tags = struct.pack("<HHHIIHHI4sI", 2, 274, 3, 1, 3, 282, 2, 3, b"72", 0)
    path = saved(GREY, tmp_path / "a.png", exif=b"II*\0\x08\0\0\0" + tags)
    np.testing.assert_array_equal(seen(path), RAMP[::-1, ::-1])


@pytest.mark.parametrize("kind", ["<u2", ">u2", "i4", "colour"])
@pytest.mark.parametrize("bits", [8, 10, 12, 14])
def test_a_dark_deep_picture_needs_a_bright_neighbour(tmp_path, kind, bits):
    def write(levels, name):
        if kind == "colour":
            return deep_colour_png(levels, tmp_path / f"{name}.png")
        return saved(Image.fromarray(levels.astype(kind)), tmp_path / f"{name}.tif")

    dark = write(levels := DEEP >> (16 - bits), "dark")
    saved(GREY, tmp_path / "plain.png")
    with pytest.raises(HalfbyteError, match=r"dark\..* fewer than 16 bits"):
        seen(dark)
    np.testing.assert_array_equal(seen(write(DEEP, "bright")), RAMP)
    np.testing.assert_array_equal(seen(dark), levels >> 8)
    assert not seen(write(0 * DEEP, "black")).any()


def test_a_deep_tiff_may_count_from_white(tmp_path):
    path = saved(Image.fromarray(DEEP), tmp_path / "a.tif", tiffinfo={262: 0})
    np.testing.assert_array_equal(seen(path), 255 - RAMP)


@pytest.mark.parametrize(
    "levels", [RAMP / np.float32(255), RAMP.astype("i4"), DEEP.astype("i4") - 9, DEEP * np.int32(9)]
)
def test_pixels_of_no_known_range_are_refused(levels):
    with pytest.raises(HalfbyteError, match="to 8 bits"):
        seen(Image.fromarray(levels))


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_only_in_alpha_is_refused(tmp_path, ink):
    flat, mask = Image.new("L", GREY.size, ink), Image.fromarray((RAMP > 200).astype(np.uint8))
    palette = Image.frombytes("P", GREY.size, mask.tobytes())
    palette.putpalette([ink] * 6)
    drawing = Image.merge("LA", [flat, GREY])
    keyed = saved(mask, tmp_path / "keyed.png", transparency=0)
    indexed = saved(palette, tmp_path / "indexed.gif", transparency=0, optimize=False)
    for source in (drawing, drawing.convert("RGBA"), drawing.convert("PA"), keyed, indexed):
        with pytest.raises(HalfbyteError, match="only in the transparency"):
            seen(source)
    np.testing.assert_array_equal(seen(Image.merge("LA", [GREY, ImageOps.flip(GREY)])), RAMP)
    np.testing.assert_array_equal(seen(flat.convert("RGBA")), flat)


def test_postscript_is_never_run(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(EpsImagePlugin, "Ghostscript", lambda *args: calls.append(args))
    path = saved(GREY, tmp_path / "a.jpg", format="EPS")
    with Image.open(path) as image:
        for source in (path, image):
            with pytest.raises(HalfbyteError, match=r"a\.jpg"):
                seen(source)
    assert not calls


@pytest.mark.parametrize("name", ["b.HEIC", "b.nef", "b.dcm", "b.jxl", "b.eps", "b"])
def test_no_picture_is_left_out_in_silence(tmp_path, name):
    first = saved(GREY, tmp_path / "a.png")
    (tmp_path / "README").write_text("Photos.")
    other = saved(GREY, tmp_path / name, format="TIFF")
    with pytest.raises(HalfbyteError, match=f"{name};"):
        find_images(tmp_path)
    if other.suffix:
        with pytest.raises(HalfbyteError, match="not supported"):
            seen(other)
        copy = saved(GREY, tmp_path / "B.jpg")
        assert find_images(tmp_path) == sorted([first, copy])


def test_links_are_followed_at_any_depth_but_not_in_circles(tmp_path):
    data, elsewhere = tmp_path / "data", tmp_path / "elsewhere"
    first = saved(GREY, data / "a" / "0.png")
    saved(GREY, elsewhere / "deep" / "1.png")
    for link, target in ((data / "a/b", elsewhere), (elsewhere / "c", data), (data / "up", "..")):
        link.symlink_to(target)
    assert find_images(data) == [first, data / "a/b/deep/1.png"]
    (data / "gone.png").symlink_to("nowhere.png")
    with pytest.raises(HalfbyteError, match=r"gone\.png"):
        list(map(seen, find_images(data)))


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("mean", ["0.5", [], [0, [1]], np.nan, {}, 1j, True, [0, 0], 128]),
        ("std", [0, 1e-60, [1, None, 1]]),
        ("resize", [22.5, "224", np.inf, [], 10**30, [1, 2, 3]]),
        ("crop", [0.875, -1, True]),
        ("bgr", ["no"]),
        ("interpolation", ["cubic", 3]),
    ],
)
def test_bad_options_are_named(name, values):
    for value in values:
        with pytest.raises(HalfbyteError, match=name):
            Preprocessing(**{name: value})
    assert Preprocessing(crop=np.float32([8, 9])).to_json() == {"crop": (8, 9)}


def test_integer_inputs_get_whole_levels(caplog):
    def fed(kind, levels):
        return levels.apply(GREY, Input("x", np.dtype(kind), (1, 1, 8, 32)))[0]

    for kind in ("u1", "i4"):
        np.testing.assert_array_equal(fed(kind, Preprocessing(0, 1 / 255)), RAMP)
    np.testing.assert_array_equal(fed("i1", Preprocessing(0.5, 1 / 255)), RAMP.astype(int) - 128)
    for levels in (Preprocessing(0, 1), Preprocessing(0, 1 / 255)):
        with pytest.raises(HalfbyteError, match="cannot hold"):
            fed("i1", levels)
    assert not caplog.records
    for levels in [Preprocessing(0.5, 0.5)] * 2:
        np.testing.assert_array_equal(fed("u1", levels), RAMP)
    assert ["Ignoring --mean" in message for message in caplog.messages] == [True]

"""Pictures to calibrate on when there are few real ones, or none."""

from collections.abc import Iterator

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

_LEAVES = 255
_TEXTURES = 6
_WAVES = 16


def dead_leaves(height: int, width: int, rng: np.random.Generator) -> Iterator[Image.Image]:
    """Draw overlapping textured shapes with power-law sizes, which have the statistics of
    photographs. Colour, contrast, clutter and sharpness vary from picture to picture."""
    waves = np.stack([_noise(height, width, rng, 2.1) for _ in range(_WAVES)])
    textures = np.stack(
        [_noise(height, width, rng, slope) for slope in np.linspace(0.3, 1.6, _TEXTURES)]
    )
    while True:
        # Noise is the slow part, so each picture brings one new texture and shares the rest.
        textures[rng.integers(_TEXTURES)] = _noise(height, width, rng, rng.uniform(0.3, 1.6))
        light, *bends = waves[rng.choice(_WAVES, 3, replace=False)]
        leaf = _leaf_map(bends, rng)
        palette = rng.uniform(10, 245, (6, 1)) + rng.normal(0, rng.uniform(8, 55), (6, 3))
        colours = palette[rng.integers(0, 6, _LEAVES + 1)] + rng.normal(0, 25, (_LEAVES + 1, 1))
        tints = rng.exponential(16, (_LEAVES + 1, 1)) * rng.normal(1, 0.25, (_LEAVES + 1, 3))
        pattern = np.take_along_axis(
            textures, rng.integers(0, _TEXTURES, _LEAVES + 1)[leaf][None], 0
        )
        colour, tint = (table.T.astype(np.float32).take(leaf, 1) for table in (colours, tints))
        pixels = ((colour + tint * pattern) * (1 + 0.2 * light)).clip(0, 255).astype(np.uint8)
        image = Image.fromarray(pixels.transpose(1, 2, 0))
        yield image.filter(ImageFilter.GaussianBlur(rng.uniform(0.3, 0.9)))


def _leaf_map(bends: list[np.ndarray], rng: np.random.Generator) -> np.ndarray:
    """Return the number of the shape that is on top at each pixel."""
    height, width = bends[0].shape
    image = Image.new("L", (width, height))
    draw, side = ImageDraw.Draw(image), max(height, width)
    count = int(rng.integers(20, _LEAVES + 1))
    radii = np.minimum(rng.uniform(0.01, 0.05) / np.sqrt(1 - rng.random(count)), 0.6) * side
    for number, radius in enumerate(np.sort(radii)[::-1].tolist(), 1):
        (x, y), kind = rng.random(2) * (width, height), rng.random()
        if kind < 0.45:
            across, down = radius * rng.uniform(0.5, 1.5, 2)
            draw.ellipse((x - across, y - down, x + across, y + down), number)
        elif kind < 0.85:
            turn = rng.choice([0, rng.uniform(0, 360)])
            draw.regular_polygon((x, y, radius), int(rng.integers(3, 6)), float(turn), number)
        else:
            across, down = rng.normal(0, 5 * radius, 2)
            draw.line((x - across, y - down, x + across, y + down), number, int(radius / 4) + 1)
    # Bend the outlines of some pictures, as in nature; leave others straight, as in buildings.
    bend = max(0, rng.uniform(-0.02, 0.04)) * side
    rows = (np.arange(height)[:, None] + bend * bends[0]).clip(0, height - 1).astype(int)
    columns = (np.arange(width) + bend * bends[1]).clip(0, width - 1).astype(int)
    return np.asarray(image).take(rows * width + columns).astype(int)


def _noise(height: int, width: int, rng: np.random.Generator, slope: float) -> np.ndarray:
    """Return unit noise whose amplitude falls as frequency^−slope, stretched in some direction."""
    down, across = np.fft.fftfreq(height)[:, None], np.fft.rfftfreq(width)
    angle, stretch = rng.uniform(0, np.pi), np.exp(rng.normal(0, 1 / slope))
    along = down * np.cos(angle) + across * np.sin(angle)
    beside = across * np.cos(angle) - down * np.sin(angle)
    amplitude = (along**2 * stretch + beside**2 / stretch + max(height, width) ** -2) ** (
        -slope / 2
    )
    parts = rng.standard_normal((*amplitude.shape, 2), np.float32).view(np.complex64)[..., 0]
    noise = np.fft.irfft2(parts * amplitude.astype(np.float32), (height, width))
    return (noise - noise.mean()) / (noise.std() + 1e-12)


def in_range(picture: Image.Image, like: np.ndarray, channels_last: bool) -> np.ndarray:
    """Return a picture as a sample whose channels span what those of the samples `like` do."""
    others = (0, 1, 2) if channels_last else (0, 2, 3)
    least, most = like.min(others), like.max(others)
    pixels = least + np.asarray(picture) / np.float32(255) * (most - least)
    return np.ascontiguousarray(pixels if channels_last else pixels.transpose(2, 0, 1), like.dtype)


def variation(sample: np.ndarray, channels_last: bool, rng: np.random.Generator) -> np.ndarray:
    """Return a zoomed, shifted and perhaps mirrored copy of one preprocessed picture."""
    planes = sample.transpose(2, 0, 1) if channels_last else sample
    _, height, width = planes.shape
    spans = np.minimum(1, rng.uniform(0.55, 1) * np.exp(rng.uniform(-0.15, 0.15, 2))) * (
        width,
        height,
    )
    corner = rng.random(2) * ((width, height) - spans)
    box = (*corner, *(corner + spans))
    mirror = rng.random() < 0.5
    pictures = (Image.fromarray(plane.astype(np.float32)) for plane in planes)
    zoomed = (
        picture.resize((width, height), Image.Resampling.BICUBIC, box) for picture in pictures
    )
    result = np.stack([np.asarray(picture) for picture in zoomed])[..., :: -1 if mirror else 1]
    result = result.clip(planes.min((1, 2), keepdims=True), planes.max((1, 2), keepdims=True))
    return np.ascontiguousarray(
        result.transpose(1, 2, 0) if channels_last else result, sample.dtype
    )

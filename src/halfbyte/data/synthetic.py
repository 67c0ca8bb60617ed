"""Pictures to calibrate on when there are few real ones, or none."""

import numpy as np
from PIL import Image, ImageDraw, ImageOps


def dead_leaves(height: int, width: int, rng: np.random.Generator) -> Image.Image:
    """Draw overlapping shapes with power-law sizes, which have the statistics of photographs."""
    image = Image.new("RGB", (width, height))
    draw = ImageDraw.Draw(image)
    side = max(height, width)
    count = 600
    radii = np.sort(side * 0.012 * (1 - rng.random(count) * 0.9994) ** -0.5)[::-1]
    grey = rng.uniform(0, 255, (count, 1))
    colours = np.clip(grey + rng.normal(0, 35, (count, 3)), 0, 255).astype(int).tolist()
    draw.rectangle((0, 0, width, height), tuple(colours[-1]))
    for radius, colour in zip(radii, colours):
        x, y = rng.random(2) * (width, height)
        if rng.random() < 0.5:
            draw.circle((x, y), radius, tuple(colour))
        else:
            draw.regular_polygon(
                (x, y, radius), int(rng.integers(3, 6)), rng.uniform(0, 360), tuple(colour)
            )
    return image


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
    result = np.stack([ImageOps.mirror(picture) if mirror else picture for picture in zoomed])
    result = result.clip(planes.min((1, 2), keepdims=True), planes.max((1, 2), keepdims=True))
    return np.ascontiguousarray(
        result.transpose(1, 2, 0) if channels_last else result, sample.dtype
    )

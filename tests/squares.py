"""Pictures of red and green squares, and tiny models whose answers for them are known."""

import numpy as np
from models import parsed
from PIL import Image

RED, GREEN = (255, 0, 0), (0, 255, 0)
PIXELS = {"mean": 0, "std": 1}
_CELLS = """a = Conv<strides=[8,8]>(x, colours)  b = Relu(a)  c = Conv(b, head, bias)
    d = Sigmoid(c)  e = Reshape(d, rows)  f = Transpose<perm=[0,2,1]>(e)  g = Mul(f, units)"""
_COLOURS = np.array([[1, -0.97, 0], [-0.97, 1, 0]])[..., None, None]


def picture(size, *squares, background=(90, 90, 90)):
    """Each square is a colour and its corners."""
    image = Image.new("RGB", size, background)
    for colour, corners in squares:
        image.paste(colour, corners)
    return image


def scenes(count):
    """Return pictures of 64 × 64 with one square each in a cell of 8 × 8, and their boxes."""
    rng, found = np.random.default_rng(0), []
    for index, (x, y) in enumerate(8 * rng.integers(0, 8, (count, 2))):
        box, grey = (x, y, x + 8, y + 8), (int(rng.integers(40, 200)),) * 3
        image = picture((64, 64), ((RED, GREEN)[index % 2], box), background=grey)
        found.append((image, {"boxes": np.array([box], "f4"), "labels": np.array([index % 2])}))
    return found


def _head():
    head = np.array([[0, 0]] * 4 + [[11, 9], [9, -7], [-7, 9]], float)[..., None, None]
    centres = [(8 * x, 8 * y, 0, 0, 0, 0, 0) for y, x in np.ndindex(8, 8)]
    return {
        "colours": np.tile(_COLOURS, (8, 8)) / 64,
        "head": head,
        "bias": np.array([0, 0, 0, 0, -7, 0, 0], float),
        "rows": [0, 7, 64],
        "units": np.array([8, 8, 16, 16, 1, 1, 1], float),
        "cells": np.array(centres, float),
    }


def detector(names=None):
    """A head like YOLOv5's. A red cell is a box of class 0, and a green one of class 1."""
    text = f"g (float[N,3,64,64] x) => (float[N,64,7] y) {{ {_CELLS}  y = Add(g, cells) }}"
    model = parsed(text, **_head())
    if names:
        model.metadata_props.add(key="names", value=names)
    return model


def listing_detector():
    """The same, but it keeps only its sure boxes, as rows of corners, score and class."""
    text = f"""g (float[1,3,64,64] x) => (float[K,6] y) {{ {_CELLS}  h = Add(g, cells)
        i = Squeeze(h)  j = MatMul(i, corners)  k = Gather<axis=1>(i, four)  l = Greater(k, half)
        m = Gather<axis=1>(i, last)  n = Round(m)  o = Concat<axis=1>(j, n)
        y = Compress<axis=0>(o, l) }}"""
    corners = np.zeros((7, 5))
    corners[:4, :4], corners[4, 4] = np.kron([[1, 1], [-0.49, 0.49]], np.eye(2)), 1
    return parsed(text, **_head(), corners=corners, four=4, half=0.5, last=[6])


def segmenter():
    """Red pixels are class 1, green ones class 2, and the others class 0."""
    text = """g (float[N,3,64,64] x) => (float[N,3,64,64] y) {
        a = Conv(x, colours)  b = Relu(a)  y = Conv(b, head, bias) }"""
    head = np.array([[0, 0], [12, 0], [0, 12]], float)[..., None, None]
    return parsed(text, colours=_COLOURS, head=head, bias=np.array([6.0, 0, 0]))


def enlarger():
    """Each pixel becomes four."""
    text = """g (float[N,3,H,W] x) => (float[N,3,A,B] y) {
        a = Conv(x, same)  b = Relu(a)  c = Conv(b, copies)
        y = DepthToSpace<blocksize=2>(c) }"""
    same = np.eye(3)[..., None, None]
    return parsed(text, same=same, copies=np.tile(same, (4, 1, 1, 1)))


def pooled(matrix, ending="Identity"):
    """The mean colour times a `matrix` of [outputs, 3]."""
    text = f"""g (float[N,3,64,64] x) => (float[N,{len(matrix)}] y) {{
        a = Conv(x, w)  b = GlobalAveragePool(a)  c = Flatten(b)  y = {ending}(c) }}"""
    return parsed(text, w=np.array(matrix, float)[..., None, None])

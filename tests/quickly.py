"""Quantize on few samples, to keep the tests short."""

from models import pictures

import halfbyte


def quick(model, data=None, **options):
    return halfbyte.quantize(model, pictures(52) if data is None else data, samples=48, **options)

"""Improve the codes of a model that is already quantized."""

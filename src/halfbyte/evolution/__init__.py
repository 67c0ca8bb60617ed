"""Improve a model that is already quantized."""

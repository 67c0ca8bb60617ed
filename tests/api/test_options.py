"""Options are declared once, and a call changes nothing that the process shares."""

import ctypes
import inspect
from unittest.mock import Mock

import pytest
import torch
import typer
from models import pictures

import halfbyte
from halfbyte.cli import app

PYTHON_ONLY = {"model", "progress", "checkpoint"}


@pytest.mark.parametrize("verb", ["quantize", "evolve", "sensitivity", "evaluate", "bench"])
def test_the_command_has_each_keyword_of_the_function(verb):
    command = typer.main.get_command(app).commands[verb]
    options = {x.name for x in command.params} - {"model", "file", "output", "json"}
    assert options == set(inspect.signature(getattr(halfbyte, verb)).parameters) - PYTHON_ONLY


def test_positional_arguments_and_defaults():
    def shown(verb):
        found = inspect.signature(verb).parameters.values()
        return [x.name for x in found if x.kind is not x.KEYWORD_ONLY], {x.name: x for x in found}

    assert shown(halfbyte.quantize)[0] == shown(halfbyte.sensitivity)[0] == ["model", "data"]
    assert shown(halfbyte.evolve)[0] == ["model", "reference", "data"]
    assert shown(halfbyte.evaluate)[0] == ["model", "data", "reference"]
    verbs = halfbyte.quantize, halfbyte.evolve, halfbyte.sensitivity, halfbyte.evaluate
    assert [shown(verb)[1]["samples"].default for verb in verbs] == [None, 256, 128, None]


@pytest.mark.parametrize("options", [{"activations": 4}, {"method": "aciq"}, {"scales": "tensor"}])
def test_a_call_neither_sets_nor_heeds_torchs_defaults(residual, monkeypatch, options):
    def made():
        result = halfbyte.quantize(residual, data, **options)
        return result, halfbyte.evolve(result, residual, data, held_back=0)

    data, restore = pictures(24), torch.set_default_dtype
    usual = made()
    restore(torch.float64)
    try:
        for name in ("set_default_dtype", "set_num_threads"):
            monkeypatch.setattr(torch, name, Mock(side_effect=AssertionError(name)))
        monkeypatch.setattr(ctypes, "CDLL", Mock(side_effect=AssertionError("malloc")))
        monkeypatch.setattr(torch._C, "_set_cudnn_deterministic", Mock(side_effect=AssertionError))
        assert made() == usual
    finally:
        restore(torch.float32)

"""Faults for the doctor's child, which imports them from here."""

import functools
import os

from ssmjax.diagnosis import doctor


def in_place_of(monkeypatch, function, program):
    """The child runs `program`, which has the function as `real` and its `argument`, and may set a `result`."""
    monkeypatch.setattr(doctor, function, functools.partial(_run, function, program))


def _run(function, program, argument):
    names = {"os": os, "real": getattr(doctor, function), "argument": argument, "result": {}}
    exec(program, names)
    return names["result"]

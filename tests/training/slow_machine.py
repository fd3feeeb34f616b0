"""A machine on which each step takes a second, and nothing else takes any time unless a test says so."""

import dataclasses
import sys
from time import sleep
from types import SimpleNamespace

from ssmjax.training import loop, metrics


def slow_machine(monkeypatch):
    """Set `compiling` to that many seconds, `pace` to a step's, or `suspended[step]` to a suspension during it."""
    machine = SimpleNamespace(now=0.0, used=0.0, pace=1.0, compiling=0, suspended={})
    real_line, real_compile = metrics.Metrics._line, loop._compile

    def work(seconds):
        machine.now += seconds
        machine.used += seconds

    def line(self, values, call):
        work(machine.pace)
        suspension = machine.suspended.pop(self.totals["steps"] + 1, 0)
        machine.now += suspension
        return real_line(self, values, dataclasses.replace(call, seconds=machine.pace + suspension))

    def compile_slowly(*arguments):
        work(machine.compiling)
        return real_compile(*arguments)

    # The clock gets no thread, so that the time never moves while it is read.
    time = SimpleNamespace(monotonic=lambda: machine.now, process_time=lambda: machine.used, sleep=sleep)
    for name, module in list(sys.modules.items()):
        if name.startswith("ssmjax.training.") and name.rpartition(".")[2] in ("budget", "clock", "stopping"):
            monkeypatch.setattr(module, "time", time, raising=False)
            monkeypatch.setattr(module, "_tick", lambda reference: None, raising=False)
    monkeypatch.setattr(metrics.Metrics, "_line", line)
    monkeypatch.setattr(loop, "_compile", compile_slowly)
    return machine

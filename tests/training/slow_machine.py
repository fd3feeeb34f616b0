"""A machine on which each step takes a second, and nothing else takes any time unless a test says so."""

import dataclasses
from time import sleep
from types import SimpleNamespace

from ssmjax.training import clock, compiling, step_log, stopping


def slow_machine(monkeypatch):
    """Set `compiling` to that many seconds, `pace` to a step's, or `suspended[step]` to a suspension during it."""
    machine = SimpleNamespace(now=0.0, used=0.0, pace=1.0, compiling=0, suspended={})
    real_line, real_compile = step_log.Metrics._line, compiling.CompiledSteps._compile

    def work(seconds):
        machine.now += seconds
        machine.used += seconds

    def line(self, values, call):
        work(machine.pace)
        machine.now += machine.suspended.pop(self.totals["steps"] + 1, 0)
        return real_line(self, values, dataclasses.replace(call, seconds=machine.pace))

    def compile_slowly(*arguments):
        work(machine.compiling)
        return real_compile(*arguments)

    # The clock gets no thread, so that the time never moves while it is read.
    time = SimpleNamespace(process_time=lambda: machine.used, sleep=sleep)
    time.monotonic = time.perf_counter = lambda: machine.now
    monkeypatch.setattr(clock, "time", time)
    monkeypatch.setattr(clock, "_tick", lambda reference: None)
    monkeypatch.setattr(stopping, "time", time)
    monkeypatch.setattr(clock.process, "command_started", None)
    monkeypatch.setattr(step_log.Metrics, "_line", line)
    monkeypatch.setattr(compiling.CompiledSteps, "_compile", compile_slowly)
    return machine

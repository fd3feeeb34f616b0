"""What the text of a compiled program says about each of its operations."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from typing import NamedTuple

from ssmjax.profiling.phases import UNATTRIBUTED, UNNAMED, Phase, phase_of

_MODULE = re.compile(r"HloModule ([^\s,]+)")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?([\w.-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.-]+) = ")
_NAME = re.compile(r'op_name="([^"]*)"')
_OPERAND = re.compile(r"%([\w.-]+)")
_COLLECTIVE = re.compile(r" (all-reduce|all-gather|all-to-all|reduce-scatter|collective-permute)(-start|-done)?\(")
_CALLED = re.compile(r"\b(?:calls|to_apply|body|condition|\w+_computations?)=(\{[^}]*\}|%?[\w.-]+)")


class _Instruction(NamedTuple):
    phase: Phase
    computation: str
    calls: list[str]


class Program:
    def __init__(self, text: str) -> None:
        module = _MODULE.match(text)
        self.module = module[1] if module else ""
        self._instructions: dict[str, _Instruction] = {}
        self._members: dict[str, list[str]] = {}
        self._callers: dict[str, str] = {}
        self._users: dict[str, list[str]] = {}
        computation = ""
        for line in text.splitlines():
            if instruction := _INSTRUCTION.match(line):
                name = _NAME.search(line)
                calls = re.findall(r"[\w.-]+", " ".join(_CALLED.findall(line)))
                phase = phase_of(name[1]) if name else UNATTRIBUTED
                if _COLLECTIVE.search(line):  # one exchange serves many phases
                    phase = phase._replace(name="communication")
                for operand in _OPERAND.findall(line, instruction.end()):
                    self._users.setdefault(operand, []).append(instruction[1])
                self._instructions[instruction[1]] = _Instruction(phase, computation, calls)
                self._members.setdefault(computation, []).append(instruction[1])
                self._callers |= dict.fromkeys(calls, instruction[1])
            elif header := _COMPUTATION.match(line):
                computation = header[1]
        self._kernels = {re.sub(r"\W", "_", name): name for name in self._instructions}

    def of_kernel(self, kernel: str) -> str | None:
        """The operation that a GPU kernel was named after."""
        return self._kernels.get(kernel)

    def phase(self, operation: str) -> Phase:
        """By its own name; failing that, by most of what was fused into it; failing that, by the loop it is in."""
        if operation not in self._instructions:
            return UNATTRIBUTED
        own = self._instructions[operation].phase
        if _is_named(own):
            return own
        inner = Counter(self._instructions[name].phase for name in self._inside(operation))
        candidates = [own, *(phase for phase, _ in inner.most_common()), *self._around(operation)]
        known = [phase for phase in candidates if phase != UNATTRIBUTED]
        return next(filter(_is_named, known), known[0] if known else UNATTRIBUTED)

    def encloses(self, operation: str, traced: Collection[str]) -> bool:
        """Whether it is a loop or a call whose body has events of its own. One compiled into a kernel has none."""
        return operation in self._instructions and any(name in traced for name in self._inside(operation))

    def computation(self, operation: str) -> str | None:
        """The loop body, or the whole program, that runs it once each time."""
        return self._instructions[operation].computation if operation in self._instructions else None

    def waiting_for(self, operation: str, traced: Collection[str]) -> set[str]:
        """The nearest `traced` operations that read its result, or the result of the loop that it is in."""
        pending, seen = [operation], set[str]()
        while pending:
            name = pending.pop()
            caller = self._callers.get(self.computation(name) or "", "")
            users = self._users.get(name) or self._users.get(caller) or []
            pending += [user for user in users if user not in seen and user not in traced]
            seen.update(users)
        return {name for name in seen if name in traced}

    def _inside(self, operation: str) -> Iterator[str]:
        for computation in self._instructions[operation].calls:
            for name in self._members.get(computation, ()):
                yield name
                yield from self._inside(name)

    def _around(self, operation: str) -> Iterator[Phase]:
        while caller := self._callers.get(self._instructions[operation].computation):
            operation = caller
            yield self._instructions[caller].phase


def _is_named(phase: Phase) -> bool:
    return phase != UNATTRIBUTED and phase.name != UNNAMED

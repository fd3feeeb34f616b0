"""The table that ends a student's run. A good loss can hide lost recall, and a window can do all of a state's work."""

import dataclasses
import functools
import json
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ssmjax import arrays
from ssmjax.api.load import load
from ssmjax.arrays import Params
from ssmjax.data.needles import Haystack, Needle
from ssmjax.errors import UserError
from ssmjax.inference.blockwise import Blockwise, with_windows
from ssmjax.inference.needles import GUESSES, NEEDLES_A_LENGTH, gives_secret
from ssmjax.inference.timing import decoding_speed
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.caches import state_bytes
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.base import Stream
from ssmjax.models.stack import Stack
from ssmjax.objectives.contract import FrozenModel
from ssmjax.objectives.distillation import compare_logits, load_teacher
from ssmjax.ops.defaults import on_cpu
from ssmjax.reporting import Reporter
from ssmjax.runs import reader
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.safe_files import read_object, replace_file
from ssmjax.runs.scores import TEACHER_TABLE
from ssmjax.training.student import swapped_blocks, teacher_path

_MOST_ROWS = 64
_SHORTEST_ROW = 1024
_NEEDLE_LENGTHS = (1000, 4000)  # about that of the rows of training, and far beyond it
_LONGEST_STATE = 8192  # tokens, after which the state's bytes are counted
_NOT_COMPILING = 0.25  # about this share of a first turn
_GOLDEN = (5**0.5 - 1) / 2  # its multiples are evenly spread, however many are taken


class Contender(NamedTuple):
    name: str
    running: Blockwise


def teacher_table(folder: RunFolder, seconds: float, reporter: Reporter) -> dict[str, Any]:
    """Of the newest checkpoint, which keeps it. It takes as many rows and needles as fit in about `seconds`."""
    deadline = time.monotonic() + seconds
    snapshot = reader.newest_snapshot(folder.path)
    if (kept := read_object(folder.path, TEACHER_TABLE)).get("snapshot") == snapshot:
        return kept
    student = load(folder.path, reporter=reporter)
    teacher = load_teacher(teacher_path(student.settings), student.model.precision)
    if arrays.digest({"teacher": teacher.params}) not in folder.manifest().hashes.values():
        raise UserError(
            f"The student is saved, but its teacher {teacher} has changed. For the table, give `ssmjax resume` the "
            "former one with --teacher."
        )
    contenders = _contenders(teacher, student)
    length = min(_LONGEST_STATE, teacher.model.context_limit() or _LONGEST_STATE)
    # First, while the contenders do not yet fill the device.
    rows = [{"model": it.name, **_costs(it.running, student, length)} for it in contenders]
    text = student.read_held_out().tokens
    scores = _Scores([it.running for it in contenders], student, text, length, reporter)
    scores.fill(deadline, reporter)
    table: dict[str, Any] = {
        "snapshot": snapshot,
        "seq_len": scores.window,
        "tokens": scores.tokens(),
        "state_at": length,
    }
    table["models"] = [row | scores.of(number) for number, row in enumerate(rows)]
    replace_file(folder.locked() / TEACHER_TABLE, json.dumps(table, indent=2).encode())
    return table


def _contenders(teacher: TrainedModel, student: TrainedModel) -> list[Contender]:
    theirs = Blockwise(cast(Stack, teacher.model), teacher.params)
    ours = Blockwise(cast(Stack, student.model), student.params, sharing=theirs)
    blocks = swapped_blocks(theirs.model, ours.model)
    mixer = ours.model.built_mixers()[blocks[0]]
    if isinstance(mixer, Attention) and mixer.window:
        stateless = with_windows(ours, blocks, mixer.window, mixer.sinks)
    else:
        stateless = dataclasses.replace(ours, sharing=ours, forgetful=blocks)

    # A window's bytes rise in equal steps. The baseline gets the first size that has no fewer than the student.
    one, two = (state_bytes(with_windows(theirs, blocks, size).model, _LONGEST_STATE) for size in (1, 2))
    window = 1 + max(0, math.ceil((state_bytes(ours.model, _LONGEST_STATE) - one) / (two - one)))
    return [
        Contender("teacher", theirs),
        Contender("student", ours),
        Contender("student, state off", stateless),
        Contender(f"untrained window of {window}", with_windows(theirs, blocks, window)),
    ]


def _costs(running: Blockwise, student: TrainedModel, length: int) -> dict[str, Any]:
    if running.forgetful:  # that is a test of the student, and no model that could be run
        return {"state_bytes": None, "decoding_tokens_per_second": None}
    trained = TrainedModel(running.model, running.stored, student.tokenizer, student.settings, student.progress)
    return {"state_bytes": state_bytes(running.model, length), "decoding_tokens_per_second": decoding_speed(trained)}


class _Scores:
    """Every model gets the same rows and needles. The first model is the teacher."""

    def __init__(
        self, models: Sequence[Blockwise], student: TrainedModel, text: np.ndarray, longest: int, reporter: Reporter
    ) -> None:
        self._models = models
        jax.block_until_ready([it.params for it in models])  # or two threads might each place the shared ones
        self._text = np.asarray(text, np.int32)
        self._known_tokens = student.tokenizer.vocabulary_size
        self.window = max(0, min(max(student.window, _SHORTEST_ROW), longest, len(text) - 1))
        self._losses: list[list[np.ndarray]] = []  # by row and model: the KL and the loss

        self._needles: dict[int, list[Needle]] = {}
        for length in sorted({min(it, longest) for it in _NEEDLE_LENGTHS}):
            try:
                haystack = Haystack(self._text, student.tokenizer, [length], reporter)
                self._needles[length] = [haystack.needle(length, number) for number in range(NEEDLES_A_LENGTH)]
            except UserError:
                reporter.warn(f"The table has no needles at {length:,} tokens: that or the held-out text is too short.")
        self._found: dict[int, list[list[bool]]] = {length: [] for length in self._needles}  # by needle and model

    def fill(self, deadline: float, reporter: Reporter) -> None:
        """The losses and each length take turns, so that they get equal time. Each gets at least one turn."""
        rows = min(_MOST_ROWS, (len(self._text) - 1) // self.window) if self.window else 0
        turns = [[self._score_row] * rows]
        turns += [[functools.partial(self._score_needle, length)] * NEEDLES_A_LENGTH for length in self._found]
        spent, latest = [0.0] * len(turns), [0.0] * len(turns)
        began, most, shown = time.monotonic(), sum(map(len, turns)), 0
        with reporter.task("comparing with the teacher", 100) as advance:
            while True:
                left = deadline - time.monotonic()
                ready = [n for n, own in enumerate(turns) if own and (not spent[n] or latest[n] < left)]
                if not ready:
                    return
                chosen, start = min(ready, key=spent.__getitem__), time.monotonic()
                turns[chosen].pop()()
                latest[chosen] = (time.monotonic() - start) * (1 if spent[chosen] else _NOT_COMPILING)
                spent[chosen] += latest[chosen]
                # It ends when the turns or the time run out, so the progress is that of whichever is further on.
                share = max(1 - sum(map(len, turns)) / most, (time.monotonic() - began) / max(deadline - began, 1))
                percent = min(round(100 * share), 100)
                advance(percent - shown)
                shown = percent

    def _of_each(self, measure: Callable[[Blockwise], Any]) -> list[Any]:
        """On a CPU, two at a time: one row leaves a core idle, and one model can compile while another runs."""
        if not on_cpu():  # a card may lack the memory
            return list(map(measure, self._models))
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(lambda it: jax.block_until_ready(measure(it)), self._models))

    def _score_row(self) -> None:
        count = (len(self._text) - 1) // self.window
        order = np.argsort(np.arange(count) * _GOLDEN % 1).argsort()
        start = self.window * int(order[len(self._losses)])
        row = self._text[None, start : start + self.window + 1]
        features = self._of_each(lambda it: it.features(it.embed(row[:, :-1])))
        teacher = self._models[0]
        compare = functools.partial(_compare, teacher.model, teacher.ends, features[0], row[:, 1:])
        self._losses.append([np.asarray(compare(it.ends, own)) for it, own in zip(self._models, features, strict=True)])

    def _score_needle(self, length: int) -> None:
        needle = self._needles[length][len(self._found[length])]
        # Padded at its end, a short one needs no programs but those of the rows.
        tokens = np.pad(needle.tokens[:-1], (0, max(0, self.window - length + 1))).astype(np.int32)

        def finds(running: Blockwise) -> bool:
            features = running.features(running.embed(tokens[None]))[:, length - 1 - GUESSES : length - 1]
            return gives_secret(_logits(self._models[0].model, running.ends, features), needle, self._known_tokens)

        self._found[length].append(self._of_each(finds))

    def tokens(self) -> int:
        return len(self._losses) * self.window

    def of(self, model: int) -> dict[str, Any]:
        kl, loss = map(float, np.mean([row[model] for row in self._losses], axis=0)) if self._losses else (None, None)
        needles = {
            str(length): {"found": sum(it[model] for it in outcomes), "of": len(outcomes)}
            for length, outcomes in self._found.items()
        }
        return {"loss": loss, "kl": kl, "needles": needles}


# The models differ only in their blocks, so the teacher's `logits` serves them all.
@functools.partial(jax.jit, static_argnums=0)
def _compare(model: Stack, theirs: Params, wanted: Stream, targets: Array, ours: Params, features: Stream) -> Array:
    kl, loss, _ = compare_logits(FrozenModel(model, ours), FrozenModel(model, theirs), features, wanted, targets)
    return jnp.stack([kl.mean(), loss.mean()])


@functools.partial(jax.jit, static_argnums=0)
def _logits(model: Stack, params: Params, features: Stream) -> Array:
    return model.logits(params, features)

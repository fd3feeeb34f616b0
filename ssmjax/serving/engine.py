"""Decodes many callers' rows as one batch, on a thread of its own, from weights that training may be replacing."""

import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import jax
import numpy as np

from ssmjax.arrays import Params
from ssmjax.callbacks import Callback, SharedWeights, Training
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.inference.decoding import compile_prefill, spare_bytes, states_that_fit
from ssmjax.inference.prefix_cache import PrefixCache
from ssmjax.inference.sampling import TOKENS_A_CALL, Decoder, Row, Sampling
from ssmjax.models.caches import room_for, state_bytes
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter

BATCHES = (1, 8, 32)
_SECONDS_TO_CLOSE = 60  # after which a stalled device is left behind
_MOST_CONVERSATIONS = 32  # whose states are kept between turns
MOST_OPEN = 96  # jobs: those in the batch, and those that wait
_SECONDS_AHEAD = 0.5  # how far a paced row is decoded ahead of its reader, beyond the wait for a training step
_SECONDS_A_CALL = 0.1  # a slow model draws fewer tokens at a time, so that streams flow and newcomers get in
_SECONDS_OF_PREFILL = 0.025  # between two calls that draw tokens
_LONGEST_REST = 2.0  # seconds, however long the call before it took


class Piece(NamedTuple):
    text: str
    tokens: int  # of its row so far
    finish: str | None  # "stop", "length", or None if more will come


@dataclass(eq=False)
class Job:
    row: Row
    deliver: Callable[[Sequence[Piece] | Exception], None]  # called on the engine's thread
    pace: float | None = None  # tokens a second
    cancelled: bool = False
    started: float | None = None


class Capacity(NamedTuple):
    batch: int
    states: int  # of the rows in the batch and outside it


class Busy(Exception):
    """Every slot and every place in the queue is taken. The message says how many there are."""


class Engine(Callback):
    """While there is work, it uses the device for at most `share` of the time. As a callback, it follows training."""

    def __init__(
        self, model: LanguageModel, tokenizer: Tokenizer, weights: SharedWeights, reporter: Reporter, share: float = 1.0
    ) -> None:
        self.tokenizer, self.weights, self.context = tokenizer, weights, model.context_limit()
        self.tokens, self.seconds = 0, 0.0  # generated, and spent with a job open
        self._model, self._reporter, self._share = model, reporter, share
        self._parts = model.language_parts()
        spare = spare_bytes(model)
        for_prefixes = spare // 8 if tokenizer.chat_template else 0
        self._prefixes = PrefixCache(_MOST_CONVERSATIONS if for_prefixes else 0, for_prefixes)
        self._memory = spare - for_prefixes
        self._last_borrowed: Params | None = None
        self._batches = [size for size in BATCHES if size <= self._capacity(0).batch]
        if self._batches[-1] < BATCHES[-1]:
            reporter.note(
                f"A completion's state takes {state_bytes(model, room_for(0)) / 1e6:,.0f} MB, so the memory holds "
                f"batches of {self._batches[-1]}, not {BATCHES[-1]}. Other requests wait their turn."
            )
        self._decoder = Decoder(model, tokenizer, self._batches, self._prefixes)
        self._jobs: list[Job] = []  # oldest first, each until its caller cancels it
        self._working: list[Job] = []  # those being worked on
        self._changed, self._closed = threading.Condition(), False
        self._credit = 0.0  # seconds that it may still decode for
        self._waited = self._spent = 0.0  # lately: for the weights, and on one call
        self._tokens_a_call = 1
        self._thread = threading.Thread(target=self._run, name="decode", daemon=True)

    def needs_weights(self, step: int) -> bool:
        return False

    @contextmanager
    def on_stage(self, training: Training) -> Iterator[None]:
        self.weights = training
        if self.has_weights():
            self.warm_up([1])
        yield

    def has_weights(self) -> bool:
        """An early stage may lack the parts that produce text."""
        return all(part in self.weights.params for part in self._parts)

    @contextmanager
    def _borrow(self) -> Iterator[Params]:
        with (weights := self.weights).lock:
            if weights.params is not self._last_borrowed:  # training has moved on, which outdates the kept states
                self._prefixes.forget()
                self._last_borrowed = weights.params
            yield jax.block_until_ready(weights.for_decoding(weights.params))

    def start(self) -> None:
        self._thread.start()

    def warm_up(self, batches: Sequence[int] | None = None) -> None:
        """Compile now what the first requests would wait for. Given `batches`, only those, and for short prompts."""
        sizes = batches or self._batches
        decoder, random = Decoder(self._model, self.tokenizer, self._batches), np.random.default_rng(0)
        prompt = np.full(2, self.tokenizer.start_token)
        rows = [Row(self.tokenizer, prompt, Sampling(), random) for _ in range(max(sizes))]
        try:
            with self._borrow() as params:
                for size in [*sizes, *reversed(sizes)]:
                    decoder.advance(params, rows[:size], 1)
                if batches is None:
                    compile_prefill(self._model, params)
        except Exception as error:  # smaller batches may still fit, and training must go on
            self._reporter.warn(f"Decoding failed: {error}")

    def submit(self, jobs: Sequence[Job]) -> None:
        with self._changed:
            if self._closed or sum(not job.cancelled for job in [*self._jobs, *jobs]) > MOST_OPEN:
                slots = self._batches[-1]
                raise Busy(f"All {slots} slots and {MOST_OPEN - slots} places in the queue are taken. Try again.")
            self._jobs += jobs
            self._changed.notify()

    def cancel(self, jobs: Sequence[Job]) -> None:
        """Every job needs this in the end, finished or not."""
        with self._changed:
            for job in jobs:
                job.cancelled = True
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join(_SECONDS_TO_CLOSE)
        self._fail(self._jobs, RuntimeError("The server is shutting down"))

    def _run(self) -> None:
        counted, was_open = time.monotonic(), False
        while True:
            with self._changed:
                now, self._jobs = time.monotonic(), [job for job in self._jobs if not job.cancelled]
                self.seconds += (now - counted) * was_open
                # Unused time is saved for only about as long as a step keeps decoding waiting.
                credit = self._credit / self._share + now - counted
                self._credit = self._share * min(max(credit, -_LONGEST_REST), 0.25 + self._waited)
                counted, was_open = now, bool(self._jobs)
                if self._closed:
                    return
                if (rest := max(min(self._slack().values(), default=60), -self._credit / self._share)) > 0:
                    self._changed.wait(rest)
                    continue
            try:
                self._work()
            except Exception as error:  # whatever went wrong, training and later requests go on
                self._reporter.warn(f"Decoding failed: {error}")
                self._decoder = Decoder(self._model, self.tokenizer, self._batches, self._prefixes)
                self._fail(self._working or self._jobs[:], error)

    def _capacity(self, tokens: int) -> Capacity:
        """For rows of at most `tokens`. While a batch changes its size or its room, there are two of them."""
        fitting = states_that_fit(self._model, tokens, self._memory)
        batch = max(size for size in BATCHES if size == 1 or 3 * size <= fitting)
        return Capacity(batch, max(1, fitting - 2 * batch))

    def _admitted(self) -> list[Job]:
        """The oldest jobs with more to come, as far as the memory would hold them all at the length of the longest."""
        unfinished = [job for job in self._jobs[:] if not (job.cancelled or (job.started and job.row.text.finished))]
        longest = 0
        for count, job in enumerate(unfinished):
            longest = max(longest, job.row.most_tokens)
            if count >= self._capacity(longest).states:
                return unfinished[:count]
        return unfinished

    def _slack(self) -> dict[Job, float]:
        """For each job with more to come and with room for its state, the seconds until it needs some."""
        now, ahead = time.monotonic(), _SECONDS_AHEAD + 2 * self._waited
        return {
            job: job.started + job.row.text.tokens / job.pace - ahead - now if job.pace and job.started else 0
            for job in self._admitted()
        }

    def _work(self) -> None:
        asked = time.monotonic()
        self._working = []
        with self._borrow() as params:
            self._waited = max(time.monotonic() - asked, 0.9 * self._waited)
            while self._credit >= 0 and not self._closed and min((slack := self._slack()).values(), default=1) <= 0:
                started = time.monotonic()
                # Paced rows that will soon be due come along, and so fall into step.
                self._working = self._prefill(params, [job for job in slack if slack[job] < _SECONDS_AHEAD])
                if self._working:
                    self._advance(params, self._working)
                spent = time.monotonic() - started
                # A lone spike, such as a compilation, is forgiven.
                self._credit -= min(spent, 2 * self._spent + _SECONDS_A_CALL)
                self._spent = spent

    def _prefill(self, params: Params, jobs: list[Job]) -> list[Job]:
        """Read prompts for a moment, a piece at a time, and return the jobs that can be decoded now.

        The oldest prompt gets the first piece and the batch's last free place, so that it is never starved. The other
        pieces go to the prompt with the least left to read, so that a short one does not wait for long ones.
        """
        until = time.monotonic() + _SECONDS_OF_PREFILL
        most = self._capacity(max((job.row.most_tokens for job in jobs), default=0)).batch
        ready = [job for job in jobs if job.started is not None][:most]
        waiting = [job for job in jobs if job.started is None]
        for pieces in itertools.count():
            if not waiting or len(ready) == most:
                break
            shortest = min(waiting, key=lambda job: self._decoder.unread(job.row))
            job = waiting[0] if pieces == 0 or len(ready) == most - 1 else shortest
            self._working = [job]
            if self._decoder.prefill(params, job.row):
                waiting.remove(job)
                ready.append(job)
            # However slow the model, the oldest and the shortest each get a piece.
            if time.monotonic() >= until and (pieces > 0 or job is shortest):
                break
        return ready

    def _advance(self, params: Params, jobs: list[Job]) -> None:
        wanted = min(math.ceil(job.pace * _SECONDS_AHEAD) if job.pace else TOKENS_A_CALL for job in jobs)
        started = time.monotonic()
        drawn = self._decoder.advance(params, [job.row for job in jobs], min(wanted, self._tokens_a_call))
        now = time.monotonic()
        self._tokens_a_call = max(1, int(len(drawn[0]) * _SECONDS_A_CALL / max(now - started, 1e-6)))
        for job, tokens in zip(jobs, drawn, strict=True):
            text = job.row.text
            pieces: list[Piece] = []
            job.started, before = job.started or now, text.tokens
            for some in np.split(tokens, max(1, len(tokens)) if job.pace else 1):
                if not (pieces and text.finished):
                    shown = text.push(some)
                    finish = ("stop" if text.stopped else "length") if text.finished else None
                    pieces.append(Piece(shown, text.tokens, finish))
            self.tokens += text.tokens - before
            job.deliver(pieces)

    def _fail(self, jobs: Sequence[Job], error: Exception) -> None:
        for job in (job for job in jobs if not job.cancelled):
            job.cancelled = True
            job.deliver(error)

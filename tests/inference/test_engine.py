"""The order in which the engine works, on a clock that only reading and drawing advance."""

import numpy as np
import pytest

import ssmjax
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference import decoding, sampling
from ssmjax.inference.sampling import Row, Sampling
from ssmjax.models.ssm import SSM
from ssmjax.serving import engine as engines

BYTES = named_tokenizer("byte")
SECONDS_A_TOKEN = 4 / (8 * 8192)  # eight of the longest prompts take four seconds


class Simulation:
    """The real engine and decoder, without a model. `after_call` runs after each call to the device."""

    def __init__(self, monkeypatch, seconds_a_token=SECONDS_A_TOKEN):
        self.now, self.tokens_read, self.seconds_a_token = 1.0, 0, seconds_a_token
        self.finished = {}  # job: how many prompt tokens had been read when it ended
        self.after_call = lambda: None
        monkeypatch.setattr(engines, "time", type("Clock", (), {"monotonic": lambda: self.now}))
        monkeypatch.setattr(sampling, "prefill", self.read)
        monkeypatch.setattr(sampling, "draw_tokens", self.draw)
        monkeypatch.setattr(sampling, "resized", lambda *_: ())
        monkeypatch.setattr(sampling, "put_row", lambda *_: ())
        monkeypatch.setattr(sampling, "take_rows", lambda *_: ())
        self.engine = engines.Engine(
            SSM(vocabulary_size=256),
            BYTES,
            engines.SharedWeights(dict.fromkeys(SSM(vocabulary_size=256).plan())),
            ssmjax.Reporter(),
        )
        monkeypatch.setattr(self.engine._changed, "wait", self.spend)

    def spend(self, seconds):
        self.now += seconds + 1e-6
        self.engine._closed |= self.now > 100
        self.after_call()

    def read(self, model, params, prompts, state, earlier):
        self.tokens_read += len(prompts[0])
        self.spend(len(prompts[0]) * self.seconds_a_token)
        return ()

    def draw(self, model, known, params, token, state, uniforms, *_):
        self.spend(0.01)
        return np.full(uniforms.shape, ord("a")), None, ()

    def submit(self, length, max_tokens=8):
        def deliver(pieces):
            if pieces[-1].finish:
                self.finished[job], job.cancelled = self.tokens_read, True

        row = Row(BYTES, "a" * length, Sampling(max_tokens=max_tokens), np.random.default_rng(0))
        job = engines.Job(row, deliver)
        self.engine.submit([job])
        return job


@pytest.mark.parametrize("slowness", [1, 100])
@pytest.mark.parametrize(("count", "length"), [(8, 8192), (40, 8192), (40, 500)])
def test_a_short_prompt_waits_for_only_a_few_pieces_of_long_ones(monkeypatch, count, length, slowness):
    simulation, short = Simulation(monkeypatch, slowness * SECONDS_A_TOKEN), {}
    for _ in range(count):
        simulation.submit(length)

    def arrive():
        if not short and simulation.tokens_read > 1000:
            short[simulation.submit(8)] = simulation.tokens_read

    simulation.after_call = arrive
    simulation.engine._run()
    [(job, read_on_arrival)] = short.items()
    assert simulation.finished[job] - read_on_arrival <= 4 * 512


@pytest.mark.parametrize("max_tokens", [8, 1000])
def test_a_long_prompt_is_not_starved_by_a_queue_that_is_always_full_of_short_ones(monkeypatch, max_tokens):
    simulation = Simulation(monkeypatch)
    long, short = simulation.submit(8192), []

    def refill():
        simulation.engine._closed |= long in simulation.finished
        while not simulation.engine._closed and len(short) - len(simulation.finished) < 90:
            short.append(simulation.submit(20, max_tokens))

    simulation.after_call = refill
    simulation.engine._run()
    assert long in simulation.finished
    if max_tokens == 1000:  # it kept its place in the batch, so it did not wait for one of them to end
        assert list(simulation.finished) == [long]


def test_warming_up_reaches_every_program_that_reads_a_prompt(monkeypatch):
    simulation, programs = Simulation(monkeypatch), set()

    def note(model, params, tokens, lengths, state):
        programs.add((tokens.shape, state is None))
        return ()

    monkeypatch.setattr(sampling, "prefill", decoding.prefill)
    monkeypatch.setattr(decoding, "_prefill", note)
    monkeypatch.setattr(decoding, "resized", lambda *_: ())
    simulation.engine.warm_up()
    warmed = programs.copy()
    programs.clear()
    for length in (5, 100, 520, 600, 8192):
        simulation.submit(length)
    simulation.engine._run()
    assert programs == warmed

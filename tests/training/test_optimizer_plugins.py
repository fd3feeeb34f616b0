import jax
import numpy as np
import optax
import pytest

import ssmjax
from ssmjax.training.stage import Stage
from tests.support import SMALL_SSM, assert_same_run, flags, losses

SETTINGS = SMALL_SSM | {"steps": 4, "schedule.name": "constant", "schedule.warmup_steps": 2, "optimizer.clip": None}
MINE = """
import jax
import optax

def noisy(learning_rate):  # its state holds a random key
    return optax.noisy_sgd(learning_rate, key=jax.random.key(1))

ready_made = optax.adagrad(0.05)
"""


def train(corpus, out, optimizer, callbacks=(), **changes):
    settings = SETTINGS | {"optimizer": optimizer} | changes
    return ssmjax.train("ssm-tiny", data=corpus, out=out, settings=settings, callbacks=callbacks).run


@pytest.mark.numerical
@pytest.mark.slow
def test_a_plug_in_starts_from_its_real_state_and_matches_a_loop_of_optax(corpus, tmp_path, monkeypatch):
    batches, fresh = {}, {}
    inputs, complete = Stage.inputs, Stage.complete
    monkeypatch.setattr(Stage, "inputs", lambda self, step, n: batches.setdefault(step, inputs(self, step, n)))
    monkeypatch.setattr(Stage, "complete", lambda *given: fresh.setdefault("params", complete(*given)))
    trained = ssmjax.load(
        train(corpus, tmp_path, "optax:adagrad", **{"optimizer.options.initial_accumulator_value": 0.5})
    )

    @jax.jit
    @jax.grad
    def gradient(params, tokens):
        return ssmjax.cross_entropy(trained.model(params, tokens[:, :-1])[0], tokens[:, 1:]).mean()

    optimizer = optax.adagrad(optax.linear_schedule(0.015, 0.03, 1), initial_accumulator_value=0.5)
    params, state = fresh["params"], optimizer.init(fresh["params"])
    for step in range(1, 5):
        updates, state = jax.jit(optimizer.update)(gradient(params, batches[step].batch["tokens"][0]), state)
        params = optax.apply_updates(params, updates)
    jax.tree.map(lambda ours, theirs: np.testing.assert_allclose(ours, theirs, atol=1e-6), trained.params, params)


@pytest.mark.parametrize("name", ["noisy", "ready_made", "optax:polyak_sgd"])
@pytest.mark.slow
def test_a_plug_in_learns_and_resumes_exactly(corpus, tmp_path, name):
    (tmp_path / "mine.py").write_text(MINE)
    optimizer = name if ":" in name else f"{tmp_path / 'mine.py'}:{name}"
    whole = train(corpus, tmp_path / "whole", optimizer)
    split = train(corpus, tmp_path / "split", optimizer, [lambda it: it.step == 2 and it.stop()])
    (tmp_path / "mine.py").unlink()
    ssmjax.resume(split)
    assert_same_run(whole, split)
    assert losses(whole)[-1][2] < losses(whole)[0][2]
    assert list(ssmjax.read_metrics(whole))[-1]["learning_rate"] == (0.03 if name == "noisy" else None)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optimizer": "moun"}, "Did you mean 'muon'"),
        ({"optimizer": "math:pi"}, "must be an optax optimizer"),
        ({"optimizer": "optax:lion", "optimizer.options.b9": 1}, "b9"),
        ({"optimizer.options.b1": 0.9}, "for a plug-in"),
    ],
)
def test_mistakes_are_named_before_a_run_is_made(cli, corpus, tmp_path, changes, message):
    command = ("train", "ssm-tiny", "--data", corpus, "--out", tmp_path / "run", *flags(SETTINGS | changes))
    assert message in cli(*command, status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_runs_that_differ_in_their_rates_share_one_compiled_step(corpus, tmp_path):
    def note_program(training):
        programs.append(training.program.runtime_executable())

    programs = []
    for rate in (0.01, 0.02):
        rates = {"optimizer.learning_rate": rate, "optimizer.adam_learning_rate": 2 * rate, "steps": 2}
        train(corpus, tmp_path / str(rate), "muon", [note_program], **rates)
    assert all(program is programs[0] for program in programs)
    assert losses(tmp_path / "0.01") != losses(tmp_path / "0.02")

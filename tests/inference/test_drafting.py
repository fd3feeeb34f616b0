"""Decoding with the adapter's drafts, and rolling the latent part forward."""

import jax
import numpy as np
import pytest
import scipy.stats

import ssmjax
from ssmjax.inference.drafting import DraftDecoder
from ssmjax.inference.sampling import Row, Sampling
from tests.models import literal_dlm as cells
from tests.support import SMALL_DLM, SMALL_SSM, flags, story

pytestmark = pytest.mark.slow
SETTINGS = SMALL_DLM | {"steps": 100, "data.tokenizer": "char", "data.validation_fraction": 0}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, corpus):
    return ssmjax.load(ssmjax.train(data=corpus, out=tmp_path_factory.mktemp("dlm") / "run", settings=SETTINGS).run)


def test_a_stage_with_nothing_held_out_shows_its_training_loss(cli, trained, corpus):
    printed = " ".join(cli("train", "--data", corpus, "--out", trained.path, *flags(SETTINGS)).out.split())
    last = {line["stage"]: line for line in ssmjax.read_metrics(trained.path)}
    assert all(f"{stage}: loss {line['loss']:.4f}" in printed for stage, line in last.items())
    assert f"adapter: second_token {last['adapter']['second_token']:.4f}" in printed


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1, "max_tokens": 33, "prompt": ""},
        {"stop": "dog"},
        {"top_k": 4, "top_p": 0.9, "min_p": 0.05, "repetition_penalty": 1.3},
    ],
)
def test_drafts_leave_the_text_as_it_was(trained, options):
    options = {"prompt": "the c", "seed": 1} | options
    drafted = trained.draft(**options)
    assert drafted.text == trained.sample(**options)
    assert 0 < drafted.accepted <= drafted.drafts


def test_the_drafts_are_those_that_the_adapter_was_trained_to_make(trained):
    drafted, model, params = trained.draft("the cat s", max_tokens=32, seed=0), trained.model, trained.params
    tokens = trained.tokenizer.encode("the cat s" + drafted.text)

    @jax.jit
    def guess(tokens):
        latent = model.latent_states(params["latent"], model.base_states(params, tokens[:, None]))[:, 0]
        return model.logits(params, cells.adapt(params["adapter"], cells.predict(params["latent"], latent))).argmax(-1)

    right, place, outcomes = np.asarray(guess(tokens))[:-2] == tokens[2:], 9, []
    while place < len(tokens):
        outcomes.append(right[place - 2])
        place += 1 + outcomes[-1]
    assert (drafted.drafts, drafted.accepted) == (len(outcomes), sum(outcomes))
    assert 0 < drafted.accepted < drafted.drafts


def test_sampled_pairs_of_tokens_have_the_base_s_own_distribution(trained):
    prompt, size = trained.tokenizer.encode("on a"), trained.tokenizer.vocabulary_size
    texts = np.column_stack([np.tile(prompt, (size, 1)), np.arange(size)])
    chances = np.asarray(jax.jit(lambda: jax.nn.softmax(trained.model(trained.params, texts)[0]))(), float)
    decoder, params = DraftDecoder(trained.model, trained.tokenizer), jax.device_put(trained.params)
    counts = np.zeros(size * size)
    for random in np.random.default_rng(0).spawn(1500):
        [(first, second)] = decoder.advance(params, [Row(trained.tokenizer, prompt, Sampling(2, 1.0), random)])
        counts[first * size + second] += 1
    expected = 1500 * (chances[0, -2, :, None] * chances[:, -1]).ravel()
    observed, expected = ([*it[expected >= 5], it[expected < 5].sum()] for it in (counts, expected))
    assert scipy.stats.chisquare(observed, expected, sum_check=False).pvalue > 0.01
    assert len(observed) > 5 and 100 < decoder.accepted < decoder.drafts - 100


def test_a_rollout_is_the_latent_cell_on_its_own_predictions(trained):
    text, params, zero = story(12), trained.params, np.zeros(16, np.float32)
    base_cell, latent_cell = jax.jit(cells.base_cell), jax.jit(cells.latent_cell)
    states = [zero, zero]
    for token in trained.tokenizer.encode(text):
        states.append(base_cell(params["base"], states[-1], cells.unit(params["manifold"]["embeddings"][token])))
    errors = [[], [], []]
    for known in range(3, len(states) + 1):
        read, latent = states[:known], zero
        for place in range(2, known + 2):
            latent = latent_cell(params["latent"], latent, read[place], read[place - 1], read[place - 2])
            if place + 1 == len(read):
                read.append(cells.predict(params["latent"], latent))
        for each, guess, truth in zip(errors, read[known:], states[known:], strict=False):
            each.append(np.mean(np.square(guess - truth)))
    rollout, truth = trained.roll_out(text, steps=3), np.array(states[2:])
    np.testing.assert_allclose(rollout.errors, list(map(np.mean, errors)), rtol=1e-4)
    np.testing.assert_allclose(rollout.states, read[-3:], atol=1e-4)
    copies = [np.mean(np.square(truth[ahead:] - truth[:-ahead])) for ahead in (1, 2, 3)]
    np.testing.assert_allclose([*rollout.copy_errors, rollout.variance], [*copies, truth.var(0).mean()], rtol=1e-4)


def test_what_is_missing_is_named(trained, corpus):
    early = trained.with_params({name: trained.params[name] for name in ("manifold", "base")})
    for call, message in [
        (early.draft, "needs the latent and adapter, which"),
        (lambda: early.roll_out("the cat"), "needs the latent, which"),
        (ssmjax.new_model("ssm-tiny", data=corpus, settings=SMALL_SSM).draft, "another model"),
        (lambda: trained.draft(temperature=-1), "temperature"),
        (lambda: trained.roll_out("the", steps=3), "from 4 to"),
        (lambda: trained.roll_out("the", steps=0), "from 1 to"),
    ]:
        with pytest.raises(ssmjax.UserError, match=message):
            call()

"""Recall on real text: the slice of repeated rare bigrams, and needles."""

import collections
import dataclasses
import itertools
import json
import string

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from ssmjax.data.counts import Counts
from ssmjax.data.needles import Haystack
from ssmjax.data.recall import RARE_SHARE, with_recall_slice
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import Settings
from tests.support import SMALL, random_params, story

BYTES = named_tokenizer("byte")
WINDOW = {"model.mixer_options.window": 4, "model.mixer_options.sinks": 2}


def plain_slice(row, training, end_of_text):
    counts = collections.Counter(itertools.pairwise(training))
    seen, marks = set(), [False]
    for pair in itertools.pairwise(row):
        if pair[0] == end_of_text:
            seen = set()
        marks.append(pair in seen and counts[pair] <= RARE_SHARE * len(training))
        seen.add(pair)
    return marks


@pytest.fixture(scope="module")
def tiny(corpus):
    sizes = {"model.depth": 1, "model.width": 16, "model.heads": 2, "model.context": 256, "data.tokenizer": "byte"}
    made = ssmjax.new_model("transformer-small", data=corpus, settings=SMALL | sizes)
    return made.with_params(random_params(made.model))


@pytest.mark.parametrize("end_of_text", [None, 200_000])
def test_the_slice_is_that_of_a_plain_count_in_a_large_vocabulary(end_of_text):
    random, ids = np.random.default_rng(0), np.arange(200_000, 200_006, dtype=np.int32)
    training = random.choice(ids, 200_000, p=[0.9, 0.09, 0.007, 0.002, 0.001, 0])
    rows = random.choice(ids, (8, 100))
    found = with_recall_slice({"tokens": rows}, Counts.of(training, 200_006), end_of_text)["recalled"]
    assert found.tolist() == [plain_slice(row, training.tolist(), end_of_text) for row in rows.tolist()]
    assert 0.02 < found.mean() < 0.7


@pytest.mark.slow
def test_evaluation_splits_the_loss_at_the_slice_and_an_import_needs_a_text_to_count(tiny, corpus, tmp_path, cli):
    (path := tmp_path / "new.txt").write_text(text := "the cat saw Zork, Zork saw the cat; Zork ran")
    tokens = BYTES.encode(text)
    logs = jax.nn.log_softmax(jax.jit(tiny.model)(tiny.params, tokens[None, :-1])[0][0])
    losses = -np.asarray(logs)[np.arange(len(logs)), tokens[1:]]
    marks = np.array(plain_slice(tokens.tolist(), list(corpus.read_bytes()), None)[1:])
    expected = {"recall_slice": losses[marks].mean(), "recall_rest": losses[~marks].mean()}
    expected["recall_share"] = marks.mean()

    command = ("eval", tiny.save(tmp_path / "run"), "--data", path, "--seq-len", 64)
    counted = json.loads(cli(*command, "--rare-in", corpus, "--json").out)
    for scores in (ssmjax.evaluate(tiny, data=path, seq_len=64), counted):
        assert {name: scores["terms"][name]["value"] for name in expected} == pytest.approx(expected, rel=1e-5)
    uncounted = dataclasses.replace(tiny, read_held_out=TrainedModel.read_held_out, origin={"recipe": "imported"})
    printed = cli("eval", uncounted.save(tmp_path / "import"), *command[2:]).out
    assert "--rare-in" in printed and "recall_share" not in printed


@dataclasses.dataclass(frozen=True, kw_only=True)
class Copier(LanguageModel):
    """Predicts what followed the latest match of its last 12 tokens, among the `reach` that it keeps."""

    reach: int

    def plan(self):
        return {}

    def initial_state(self, batch_size):
        return np.full((batch_size, self.reach), -1, np.int32)

    def features(self, params, tokens, state, *, lengths=None, resets=None, key=None):
        def step(kept, token):
            kept = jnp.concatenate([kept[:, 1:], token[:, None]], axis=1)
            starts = jnp.arange(self.reach - 12)
            matches = (kept[:, starts[:, None] + jnp.arange(12)] == kept[:, None, -12:]).all(axis=-1)
            return kept, jnp.take_along_axis(kept, (matches * starts).argmax(axis=-1)[:, None] + 12, axis=1)

        state, guesses = ssmjax.Segments(tokens.shape, lengths).scan(step, state, tokens)
        return guesses, state

    def logits(self, params, features):
        return jax.nn.one_hot(features[..., 0], self.vocabulary_size)


def test_a_model_that_copies_finds_exactly_the_needles_within_its_reach(corpus):
    copier = TrainedModel(Copier(vocabulary_size=BYTES.vocabulary_size, reach=400), {}, BYTES, Settings({}, ()))
    result = ssmjax.evaluate(copier, task="needle", data=corpus, lengths=[1028, 200], limit=5)
    assert {length: it["accuracy"] for length, it in result["lengths"].items()} == {"200": 1, "1028": 0.4}
    assert (result["accuracy"], result["questions"]) == (0.7, 10)
    for it in result["lengths"]["1028"]["depths"].values():
        assert it["accuracy"] == (it["distance"] < 400 - 12)


def test_a_needle_has_its_length_and_depth_and_its_own_secret():
    text = BYTES.encode(story(2000))
    needles = [Haystack(text, BYTES, [500], Reporter()).needle(500, number) for number in (0, 1, 2, 3, 4, 0)]
    assert len({it.secret.tobytes() for it in needles}) == len({it.tokens.tobytes() for it in needles}) == 5
    for needle in needles:
        before, after, nothing = BYTES.decode(needle.tokens).split(BYTES.decode(needle.tokens[-48:]))
        assert len(needle.tokens) == 500 and not nothing and needle.distance == len(after) + 48
        assert before + after.removeprefix(".\n") in story(2000)
        assert len(before) / len(before + after) == pytest.approx(needle.depth, abs=0.01)
        assert set(BYTES.decode(needle.secret)) <= set(f" {string.ascii_lowercase}")


def test_a_tokenizer_that_cannot_write_the_sentence_gets_a_fact_of_its_own_tokens(corpus):
    tokenizer = ssmjax.new_model(
        "ssm-tiny", data=corpus, settings={"data.tokenizer": "char", "model.width": 16}
    ).tokenizer
    needle = Haystack(tokenizer.encode(story(500)), tokenizer, [100], Reporter()).needle(100, 0)
    assert len(needle.tokens) == 100
    np.testing.assert_array_equal(needle.tokens[-12:], needle.tokens[-12 - needle.distance : -needle.distance])


@pytest.mark.parametrize(
    ("arguments", "remedy"),
    [
        ({"lengths": [257]}, "at most 256 tokens, not 257. Lower --lengths"),
        ({"lengths": [5000], "settings": WINDOW}, "more text, or lower --lengths"),
        ({"lengths": [50]}, "Raise --lengths"),
        ({"lengths": [0]}, "lengths"),
        ({}, "--lengths 500,1000"),
        ({"lengths": [200], "data": ()}, "Give one with --data"),
        ({"lengths": [200], "settings": {"model.width": 32}}, "no longer fits"),
        ({"lengths": [200], "settings": {"model.mixer_options.sinks": 4}}, "window too"),
    ],
)
def test_needles_that_cannot_be_hidden_are_refused(tiny, corpus, arguments, remedy):
    with pytest.raises(UserError, match=remedy):
        ssmjax.evaluate(tiny, task="needle", **{"data": corpus} | arguments)


@pytest.mark.slow
def test_eval_gives_a_stored_model_a_window_with_sinks_which_exports_refuse(tiny, corpus, tmp_path, cli):
    flags = [piece for key, value in WINDOW.items() for piece in ("--set", f"{key}={value}")]
    command = ("eval", tiny.save(tmp_path / "run"), "--data", corpus, *flags)
    windowed = ssmjax.new_model("transformer-small", data=corpus, init_from=tiny, settings=SMALL | WINDOW)
    loss = json.loads(cli(*command, "--json").out)["loss"]
    assert loss == ssmjax.evaluate(windowed, data=corpus)["loss"] != ssmjax.evaluate(tiny, data=corpus)["loss"]
    table = cli(*command, "--task", "needle", "--lengths", "300,1000", "--limit", 2).out.splitlines()
    assert [line.split() for line in table[-2:]] == [["300", "0%", "0%", "0%"], ["1,000", "0%", "0%", "0%"]]
    assert "500,1000" in cli(*command, "--task", "needle", "--lengths", "1k", status=2).err
    for kind in ("hf", "gguf"):
        with pytest.raises(UserError, match="sinks"):
            ssmjax.export(windowed, out=tmp_path / kind, format=kind)

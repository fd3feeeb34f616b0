"""`--init-from` with a changed model, from outside the package."""

import inspect
import re

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from tests.support import SMALL, flags, random_params

RECIPE = "hybrid-small"
SIZES = {"model.width": 16, "model.heads": 2, "model.mlp_width": 16, "model.mixer_options.deltanet.head_size": 8}
STRANGER = """
import flax.linen as nn
import jax.numpy as jnp


class Stranger(nn.Module):
    def initial_state(self, batch_size):
        return jnp.zeros((batch_size, 1))

    @nn.compact
    def __call__(self, x, state, segments):
        x = x @ self.param("input", nn.initializers.normal(), (16, 68))
        return x[..., :16] @ self.param("output", nn.initializers.normal(), (16, 16)), state
"""


class Notes(ssmjax.Reporter):
    def __init__(self):
        super().__init__()
        self.lines = {}

    def note(self, message):
        if found := re.fullmatch(r"--init-from (.*) [\d,]+ weights: (.*)\.", message):
            self.lines[found[1]] = set(found[2].split(", "))


@pytest.fixture(scope="module")
def source(corpus):
    """Gated DeltaNet, then attention."""
    model = ssmjax.new_model(RECIPE, data=corpus, settings=SMALL | SIZES)
    return model.with_params(random_params(model.model, seed=7))


@pytest.fixture
def start(source, corpus):
    def call(changes, source=source):
        notes = Notes()
        model = ssmjax.new_model(RECIPE, data=corpus, init_from=source, settings=SMALL | changes, reporter=notes)
        return model, notes.lines

    return call


def values(tree):
    return {leaf.tobytes() for leaf in jax.tree.leaves(tree)}


@pytest.mark.parametrize("mixer", ["kda", "deltaproduct", "mamba2", "exclusive", "stranger"])
def test_another_mixer_is_drawn_and_its_block_keeps_the_rest(mixer, start, source, tmp_path):
    (file := tmp_path / "stranger.py").write_text(STRANGER)
    model, lines = start({"model.mixers": [f"{file}:Stranger" if mixer == "stranger" else mixer, "attention"]})
    assert lines == {
        "kept": {"embedding", "block_0.norms", "block_0.mlp", "block_1", "head"},
        "drew anew": {"block_0.mixer"},
        "dropped": {"block_0.mixer"},
    }
    block = source.params["block_0"]
    assert block["input"].shape == (16, 68)  # as the stranger's
    kept = [block[name] for name in ("deltanet_norm", "mlp_norm", "gate", "up", "down")]
    assert values(model.params["block_0"]) & values(block) == values(kept)
    assert values(model.params["block_1"]) == values(source.params["block_1"])


@pytest.mark.parametrize("kind", [pytest.param("copy", marks=pytest.mark.slow), "another label", "subclass"])
def test_the_same_mixer_under_another_name_keeps_everything(kind, start, source, tmp_path):
    code = inspect.getsource(inspect.getmodule(source.model.built_mixers()[0]))
    if kind == "subclass":
        code += "\n\nclass Mine(DeltaNet):\n    label = 'mine'\n    taps: int = 2\n"
    else:
        code = code.replace("DeltaNet", "Mine").replace('"deltanet"', '"deltanet"' if kind == "copy" else '"mine"')
    (file := tmp_path / "mine.py").write_text(code)
    model, lines = start({"model.mixers": [f"{file}:Mine", "attention"]})
    if kind == "subclass":
        assert values(source.params) - values(model.params) == values(source.params["block_0"]["taps"])
    else:
        assert list(lines) == ["kept"]
        assert values(start({"model.mixers": "deltanet,attention"}, model)[0].params) == values(source.params)
    if kind == "copy":
        np.testing.assert_array_equal(model.activations("the cat").logits, source.activations("the cat").logits)


@pytest.mark.parametrize(
    ("changes", "drawn", "dropped"),
    [
        ({"model.depth": 5}, {"block_{2..4}"}, None),
        ({"model.depth": 1}, None, {"block_1"}),
        ({"model.mixers": "attention"}, {"block_0.mixer"}, {"block_0.mixer"}),  # and head_size goes with deltanet
        ({"model.mixer_options.window": 4}, None, None),
        ({"model.mixer_options.taps": 2}, {"block_0.mixer"}, {"block_0.mixer"}),
        ({"model.heads": 4}, {"block_1.mixer"}, {"block_1.mixer"}),
        ({"model.mlp_width": 32}, {"block_{0,1}.mlp"}, {"block_{0,1}.mlp"}),
    ],
)
def test_it_says_what_it_drew_and_dropped(changes, drawn, dropped, start, source):
    model, lines = start(changes)
    assert (lines.get("drew anew"), lines.get("dropped")) == (drawn, dropped)
    assert model.model.width == 16  # and not the recipe's
    assert values(model.params["embedding"]) == values(source.params["embedding"])
    if "model.mixer_options.taps" in changes:
        assert values(source.params["block_0"]) - values(model.params) == values(source.params["block_0"]["taps"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"model.width": 32}, r"model\.width, which it has at 16\. Leave"), ({"model": "gpt"}, "Set model to stack")],
)
def test_a_model_that_nothing_fits_is_refused(changes, message, start):
    with pytest.raises(UserError, match=message):
        start(changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"freeze": "block_0"}, r"freeze block_0\.mixer, drawn anew.*out of freeze"),
        ({"train": "head"}, r"freeze block_0\.mixer, drawn anew.*--set 'train=head,block_0\.mixer'"),
        ({"adapter_rank": 2}, r"freeze block_0\.mixer, drawn anew.*without adapter_rank"),
    ],
)
def test_a_drawn_weight_is_not_frozen(changes, message, source, corpus, tmp_path):
    settings = SMALL | {"model.mixers": "linear,attention"} | changes
    with pytest.raises(UserError, match=message + ".*allow_untrained"):
        ssmjax.train(RECIPE, data=corpus, init_from=source, settings=settings, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_changed_model_trains_resumes_and_reruns(cli, start, source, corpus, tmp_path):
    changes, run = {"model.mixers": "linear,attention"}, tmp_path / "run"
    command = ("train", RECIPE, "--init-from", source.save(tmp_path / "source"), "--data", corpus)
    command += (*flags(SMALL | changes), "--steps", 2)
    for _ in range(2):
        assert "drew anew" in cli(*command, "--set", "train=head,block_0.mixer", "--out", run).err
    cli("resume", run, "--steps", 3)
    assert [line["step"] for line in ssmjax.read_metrics(run)] == [1, 2, 3]
    trained, drawn = ssmjax.load(run).params, start(changes)[0].params
    assert values(trained["block_1"]) == values(source.params["block_1"])
    assert values(trained["block_0"]["up"]) == values(source.params["block_0"]["up"])
    assert values(trained["block_0"]["input"]) != values(drawn["block_0"]["input"])

    cli(*command, "--set", "train=head", "--set", "allow_untrained=true", "--out", tmp_path / "insisted")
    assert values(ssmjax.load(tmp_path / "insisted").params["block_0"]) == values(drawn["block_0"])


def test_new_tokens_in_spare_rows_start_as_the_mean_of_the_real_ones(start, corpus):
    settings = SMALL | SIZES | {"model.depth": 1, "model.tied": False, "model.vocabulary_size": 258}
    padded = ssmjax.new_model(RECIPE, data=corpus, settings=settings | {"data.tokenizer": "byte"})
    padded = padded.with_params(random_params(padded.model))
    for added, rows in [(["<a>"], 258), (["<a>", "<b>", "<c>"], 259)]:
        model, end = start({"data.add_tokens": added}, padded)[0], 256 + len(added)
        tables = [(it.params["embedding"]["tokens"], it.params["head"]["weight"].T) for it in (padded, model)]
        for before, after in zip(*tables, strict=True):
            assert len(after) == rows
            np.testing.assert_array_equal(after[:256], before[:256])
            np.testing.assert_allclose(after[256:end], [before[:256].mean(axis=0)] * len(added), atol=1e-6)
            np.testing.assert_array_equal(after[end:], before[end:])

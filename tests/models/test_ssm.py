import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax import UserError
from ssmjax.models.layers import dropout
from ssmjax.models.ssm import SSM
from ssmjax.settings import plugins
from tests.support import random_params

pytestmark = pytest.mark.numerical
MODEL = SSM(vocabulary_size=11, depth=2, width=8, heads=2)
TOKENS = np.random.default_rng(0).integers(11, size=(1, 12))


def reference(model, params, tokens):
    """The equations of docs/ssm.md, in float64 NumPy."""
    params = jax.tree.map(lambda x: x.astype(float), params)

    def norm(x):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6)

    def logistic(x):
        return 1 / (1 + np.exp(-x))

    def mix(x, taps):
        return sum(tap * np.pad(x, ((back, 0), (0, 0)))[: len(x)] for back, tap in enumerate(taps))

    x = params["embedding"]["tokens"][tokens]
    for block in (params[f"block_{n}"] for n in range(model.depth)):
        mixed = mix(norm(x), block["mixer_taps"])
        value, valve, gate = np.split(mixed @ block["input"], 3, axis=1)
        valve = logistic(valve - 1)
        state, states = np.zeros((model.heads, model.width // model.heads)), []
        for decay, drive in zip(1 - valve * logistic(block["forgetting"]), valve * value, strict=True):
            decay, drive = decay.reshape(state.shape), drive.reshape(state.shape)
            if model.recurrence == "exclusive":
                drive = np.array([b - (b @ h) / (h @ h + 1e-6) * h for b, h in zip(drive, state, strict=True)])
            state = decay * state + drive
            states.append(state.ravel())
        x = x + (norm(np.array(states)) * gate * logistic(gate)) @ block["output"]
        x = x + np.maximum(mix(norm(x), block["mlp_taps"]) @ block["up"], 0) ** 2 @ block["down"]
    return norm(x) @ params["head"]["weight"] + params["head"]["bias"]


@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 1e-5), ({"recurrence": "linear"}, 1e-5), ({"precision": "bf16"}, 0.03)]
)
def test_logits_match_float64(changes, tolerance):
    model = dataclasses.replace(MODEL, **changes)
    params = random_params(model)
    logits, state = jax.jit(model.__call__)(params, TOKENS)
    np.testing.assert_allclose(logits[0], reference(model, params, TOKENS[0]), atol=tolerance)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state)} == {"float32"}


@pytest.mark.slow
def test_rematerialisation_and_a_plain_cell_change_no_gradient():
    model = dataclasses.replace(MODEL, dropout=0.2)
    params = random_params(model)

    def gradient(model):
        return jax.jit(jax.grad(lambda it: jnp.sin(model(it, TOKENS, key=jax.random.key(0))[0]).sum()))(params)

    plugins.trust({"model": "ssmjax.ops.exclusive:exclusive_cell"})
    other = dataclasses.replace(model, rematerialize=True, recurrence="ssmjax.ops.exclusive:exclusive_cell")
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), gradient(model), gradient(other))


def test_an_ngram_table_reads_exactly_its_tokens():
    model = dataclasses.replace(MODEL, depth=1, ngrams=2, ngram_rows=4096)
    params = random_params(model)
    params["block_0"] = jax.tree.map(np.zeros_like, params["block_0"])
    rows = np.array([[1, 2, 3, 4], [9, 2, 3, 4], [1, 9, 3, 4], [1, 3, 2, 4]])
    last = np.asarray(jax.jit(model.__call__)(params, rows)[0][:, -1])
    assert [np.allclose(row, last[0]) for row in last] == [True, True, False, False]


def test_dropout_keeps_the_mean_and_is_independent_across_keys_and_places():
    keys = np.array([[0, 0], [0, 1], [1, 0]], np.uint32)
    kept = np.array([dropout(jnp.ones(100_000), 0.25, key) for key in keys])
    np.testing.assert_allclose(kept.mean(1), 1, atol=0.01)
    np.testing.assert_allclose((kept == 0).mean(1), 0.25, atol=0.01)
    np.testing.assert_allclose(np.corrcoef([*kept, np.roll(kept[0], 1)]), np.eye(4), atol=0.015)


def test_sizes_that_do_not_fit_are_refused():
    with pytest.raises(UserError, match="heads"):
        dataclasses.replace(MODEL, heads=3)
    with pytest.raises(UserError, match="Did you mean 'linear'"):
        dataclasses.replace(MODEL, recurrence="lineer")


@pytest.mark.thorough
def test_an_edited_recurrence_takes_effect_in_the_same_process(tmp_path):
    results = []
    for update in ("drive", "-drive"):
        (tmp_path / "mine.py").write_text(f"def cell(state, decay, drive):\n    return {update}")
        plugins.trust({"model": f"{tmp_path / 'mine.py'}:cell"})
        model = dataclasses.replace(MODEL, depth=1, recurrence=f"{tmp_path / 'mine.py'}:cell")
        results.append(model(random_params(model), TOKENS)[0])
    assert not np.allclose(*results)

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax.convert.nx import read_parts
from ssmjax.models.dlm.manifold import sinusoids
from ssmjax.models.dlm.model import DLM
from ssmjax.objectives.contract import Context
from ssmjax.objectives.dlm import Adapter, Base, Latent
from tests.jaxprs import equations
from tests.models import literal_dlm as cells
from tests.support import DATA, random_params

pytestmark = pytest.mark.numerical


def literal(params, tokens):
    """Both recurrences, a position at a time."""
    zero = jnp.zeros((len(tokens), len(params["base"]["a"])))

    def step(carry, token):
        one_back, two_back, top = carry
        state = cells.base_cell(params["base"], one_back, cells.unit(params["manifold"]["embeddings"])[token])
        top = cells.latent_cell(params["latent"], top, state, one_back, two_back)
        return (state, one_back, top), (state, top)

    return jax.lax.scan(step, (zero, zero, zero), tokens.T)[1]


def tuned(model):
    def states(params, tokens):
        base = model.base_states(params, tokens.T)
        return base, model.latent_states(params["latent"], base)

    return states


@pytest.mark.parametrize("form", ["literal", "tuned"])
@pytest.mark.parametrize("valve", ["scalar_valve", "channel_valve"])
def test_states_outputs_and_logits_match_nx(valve, form):
    folder = DATA / "nx" / valve
    expected = json.loads((folder / "expected.json").read_text())
    parts = read_parts({name: folder / f"phase{n}.bin" for n, name in enumerate(["manifold", "base", "latent"], 1)})
    model, params = DLM(**parts.sizes), parts.params
    base, top = jax.jit(literal if form == "literal" else tuned(model))(params, np.array(expected["tokens"]))
    forward, retro = (cells.base_probes if form == "literal" else model.probes)(params["base"], base)
    actual = {
        "base_state": base,
        "top_state": top,
        "top_output": cells.latent_output(params["latent"], top, base),
        "forward_logits_first3": forward[:3],
        "retro_logits_first3": retro[:3],
    }
    for name, values in actual.items():
        np.testing.assert_allclose(values.swapaxes(0, 1), expected[name], rtol=1e-5, atol=1e-5, err_msg=name)
    np.testing.assert_allclose(sinusoids(6, 8), expected["positional_6x8"], atol=1e-6)


@pytest.mark.parametrize(("vocabulary", "valve", "rematerialize"), [(11, "scalar", False), (300, "channel", True)])
@pytest.mark.slow
def test_tuned_gradients_match_the_cells(vocabulary, valve, rematerialize):
    model = DLM(vocabulary_size=vocabulary, width=10, rank=3, valve=valve, rematerialize=rematerialize)
    params, tokens = random_params(model), np.random.default_rng(0).integers(11, size=(3, 9))

    def gradient(states):
        return jax.jit(jax.grad(lambda params: sum(jnp.sin(x).sum() for x in states(params, tokens))))(params)

    jax.tree.map(
        lambda ours, theirs: np.testing.assert_allclose(ours, theirs, rtol=1e-3, atol=1e-4),
        gradient(tuned(model)),
        gradient(literal),
    )


@pytest.mark.parametrize(
    ("objective", "part", "reverse_scans"), [(Base(), "base", 1), (Latent(), "latent", 1), (Adapter(), "adapter", 0)]
)
def test_no_product_in_a_scan_and_no_gradient_through_a_frozen_one(objective, part, reverse_scans):
    model = DLM(vocabulary_size=11, width=10, rank=3)
    params, batch = random_params(model), {"tokens": np.ones((3, 9), int), "mask": np.ones((3, 9), bool)}

    def loss(trained):
        return objective(model, params | {part: trained}, batch, Context(None, None, True))[0]["loss"].value

    scans = equations(jax.make_jaxpr(jax.grad(loss))(params[part]), "scan")
    assert sum(scan.params["reverse"] for scan in scans) == reverse_scans
    assert scans
    assert not any(equations(scan.params["jaxpr"], "dot_general") for scan in scans)


@pytest.mark.thorough
def test_slopes_at_the_hazards():
    model, one = DLM(vocabulary_size=1, width=1, rank=1), jnp.ones((1, 1))
    latent = {"a": one, "bu": one, "bv": one, "vw": 0 * one, "vb": 10 * one}  # the gate is wide open
    slope = jax.grad(lambda x: model.latent_inputs(latent, x * one)[1].sum())
    assert (slope(0.0), slope(100.0)) == (0.5, 1.0)
    assert np.isfinite(jax.grad(lambda x: model.embed(x).sum())(jnp.zeros(4))).all()


def test_a_long_slow_decay_in_bf16_tracks_float32():
    exact, rounded = (DLM(vocabulary_size=11, width=32, rank=8, precision=it) for it in ("fp32", "bf16"))
    params = random_params(exact)
    # The valve sits at softplus(-3) for every token. In bf16, the resulting 0.999 would round to 1.
    params["base"] |= {"dv": np.zeros((8, 32), np.float32), "a": np.full(32, 0.001 / np.log1p(np.exp(-3)), "f")}
    tokens = np.random.default_rng(0).integers(11, size=(4096, 2))
    expected, actual = (jax.jit(model.base_states)(params, tokens) for model in (exact, rounded))
    assert actual.dtype == np.float32
    assert 0 < np.linalg.norm(actual[-1] - expected[-1]) < 0.02 * np.linalg.norm(expected[-1])

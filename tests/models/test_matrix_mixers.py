"""What is particular to the matrix mixers. The contract suite has the rest."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ssmjax import UserError
from ssmjax.mixers import silu
from ssmjax.models import block
from ssmjax.models.mixers.registry import build_mixer
from ssmjax.models.modern import Modern
from ssmjax.models.parameters import draw
from ssmjax.ops.attention import AttentionCall
from ssmjax.ops.matrix.recurrence import MatrixCall
from ssmjax.settings import plugins
from ssmjax.settings.schema import OptimizerSettings
from ssmjax.training.optimizers import build_optimizer
from tests.jaxprs import equations
from tests.support import manual_example, random_params

EACH = pytest.mark.parametrize("name", ["mamba2", "deltanet", "kda", "deltaproduct"])


def model_of(name, width=16, **options):
    return Modern(vocabulary_size=11, depth=1, width=width, mixers=(name,), mixer_options=options)


@EACH
def test_heads_start_with_a_spread_of_memories(name):
    weights = draw(model_of(name, width=256, head_size=1).plan(), 0)["block_0"]
    steps, rates = np.log1p(np.exp(weights["step_bias"])), np.exp(weights["log_rate"])
    assert 0.00099 < steps.min() < 0.002 and 0.05 < steps.max() < 0.101 and 0.005 < np.median(steps) < 0.02
    assert 1 <= rates.min() < 2 and 15 < rates.max() <= 16 and 7 < rates.mean() < 10
    assert (weights["skip" if name == "mamba2" else "output_gain"] == 1).all()


@EACH
def test_weight_decay_spares_the_vectors(name):
    model = model_of(name)
    params, optimizer = random_params(model), build_optimizer(OptimizerSettings(name="adamw", weight_decay=0.1), model)
    updates = jax.jit(lambda: optimizer.update(jax.tree.map(np.zeros_like, params), optimizer.init(params), params))()[
        0
    ]
    decayed = {key for key, it in updates["block_0"].items() if np.any(jax.tree.leaves(it))}
    assert decayed - {"gate", "up", "down", "step", "output_gate"} == {"input", "taps", "output"}


@pytest.mark.parametrize(("negative", "expected"), [(False, 0), (True, -1)])
def test_only_negative_eigenvalues_flip_what_a_key_finds(negative, expected):
    model = model_of("deltanet", negative_eigenvalues=negative)
    params, state = random_params(model), model.initial_state(1)
    params["embedding"]["tokens"][:] = 1
    weights = params["block_0"]
    weights["input"][:], weights["taps"][:], weights["log_rate"][:] = 2, 1, -50  # beta is at its top; nothing decays
    weights["input"][:, 32:48] = 0  # and the value is zero
    state["blocks"][0]["matrices"] = np.ones((1, 1, 16, 16), np.float32)  # each column lies along the key
    after = jax.jit(model.__call__)(params, np.zeros((1, 1), np.int32), state)[1]
    np.testing.assert_allclose(after["blocks"][0]["matrices"], expected, atol=1e-5)


def test_silu_and_its_gradient_hold_at_extremes():
    x = np.float32([-1e4, -90, -80, -20, -1.3, 0, 0.4, 20, 90, 1e4])
    found, expected = (jax.jit(jax.vmap(jax.value_and_grad(it)))(x) for it in (silu, jax.nn.silu))
    np.testing.assert_allclose(jnp.stack(found), jnp.stack(expected), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("name", "width", "size"), [("mamba2", 96, 64), ("deltanet", 96, 32), ("deltanet", 256, 64)])
def test_the_default_head_size_fits_the_width(name, width, size):
    assert build_mixer(name, model_of(name, width)).head_size == size


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("deltanet", {"head_size": 32}, "head_size is 32, but it must divide deltanet's inner width, 16"),
        ("mamba2", {"head_size": 8, "groups": 3}, "groups is 3, but it must divide 4"),
        ("mamba2", {"chunk": -1}, "chunk.*0 or more"),
    ],
)
def test_mistakes_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        model_of(name, **options)


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-4), ("bf16", 0.03)])
@pytest.mark.parametrize("name", ["mamba2", "deltaproduct"])
def test_a_cards_arrangement_gives_a_cpus_results(monkeypatch, name, precision, tolerance):
    """With one convolution, the kernel, and in bf16 a gradient that computes the gates again."""
    model = dataclasses.replace(model_of(name, head_size=4), precision=precision)
    chance = np.random.default_rng(0)
    params, tokens = random_params(model), chance.integers(11, size=(3, 21))
    state = jax.tree.map(lambda it: chance.normal(size=it.shape).astype(it.dtype), model.initial_state(3))
    marks = {"resets": tokens == 0, "lengths": np.array([21, 2, 14])}

    def results(model):
        def total(params, state):
            logits, state = model(params, tokens, state, **marks)
            logits *= np.arange(21)[:, None] < marks["lengths"][:, None, None]
            return jnp.sin(logits).sum(), (logits, state["blocks"])

        return jax.jit(jax.grad(total, has_aux=True))(params, state)

    fused = dataclasses.replace(model, matrix_kernel=True)
    with monkeypatch.context() as patch:
        if precision == "bf16":  # a CPU rounds in other places, so the reference is a card that keeps everything
            patch.setattr(jax, "default_backend", lambda: "gpu")
            patch.setattr(block, "keeping_bf16", lambda function: function)
        expected = results(fused if precision == "bf16" else model)
    jax.clear_caches()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    found = results(fused)
    jax.clear_caches()  # what was traced for a card must not serve other tests
    for (path, ours), theirs in zip(jax.tree.leaves_with_path(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, theirs, 0, tolerance * np.abs(theirs).max(), err_msg=str(path))


@pytest.mark.parametrize(("option", "found"), [('form="chunked"', []), ('precision="bf16"', ["bf16"])])
def test_a_plug_ins_own_form_and_precision_count(tmp_path, option, found):
    file = manual_example("gated.py", tmp_path)
    file.write_text(file.read_text().replace("segments=segments", f"segments=segments, {option}"))
    plugins.trust({"model.mixers": [f"{file}:Gated"]})
    model = Modern(vocabulary_size=11, depth=1, width=16, heads=2, mixers=(f"{file}:Gated",))
    assert [it.precision for it in model.kernel_calls()] == found


def test_a_plug_ins_calls_are_found_and_follow_the_model(tmp_path):
    name = f"{manual_example('gated.py', tmp_path)}:Gated"
    plugins.trust({"model.mixers": [name]})
    model = Modern(vocabulary_size=11, depth=2, width=16, heads=2, mixers=(name, "attention"))
    assert model.kernel_calls() == [
        MatrixCall(2, 2, 8, 8, writes=1, by_channel=True, erases=False, chunk=None),
        AttentionCall(size=8, group=1, complete=True),
    ]
    for kernel in (False, True):
        chosen = dataclasses.replace(model, matrix_kernel=kernel)
        traced = jax.make_jaxpr(chosen.__call__)(random_params(model), np.ones((1, 5), int))
        assert bool(equations(traced, "pure_callback")) == kernel

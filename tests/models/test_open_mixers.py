"""What a researcher does with mixers and blocks, with public names only."""

import ast
import dataclasses
import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
import ssmjax.mixers
from tests.support import DELTA, SMALL, losses, manual_example

SOURCES = Path(ssmjax.__file__).parent / "models/mixers"
BUILT_IN = {
    "exclusive": ("recurrent.py", "Recurrent"),
    "linear": ("recurrent.py", "Recurrent"),
    "mamba2": ("mamba2.py", "Mamba2"),
    "mamba3": ("mamba3.py", "Mamba3"),
    "deltanet": ("deltanet.py", "DeltaNet"),
    "kda": ("kda.py", "KDA"),
    "deltaproduct": ("deltanet.py", "DeltaProduct"),
    "attention": ("attention.py", "Attention"),
    "sliding_window": ("window.py", "SlidingWindow"),
    "window_state": ("window.py", "WindowState"),
}
SIZES = {"model.depth": 1, "model.width": 16, "model.heads": 2, "data.tokenizer": "byte"}
TOKENS = np.random.default_rng(0).integers(256, size=(2, 9))
# A Mixer may have Flax's layers beside its own maps.
MINE = """
import flax.linen as nn
import jax.numpy as jnp
from ssmjax.mixers import Mixer


class Mine(Mixer):
    reads_positions = False

    def initial_state(self, batch_size):
        return {"before": jnp.zeros((batch_size, self.host.width))}

    @nn.compact
    def __call__(self, x, state, segments):
        late, before = segments.delay(nn.Dense(self.host.width, name="flax")(x), state["before"])
        self.sow("intermediates", "late", late)
        return self.dense("output", late, self.host.width, residual=True), {"before": before}
"""


def copy_of(name, folder):
    file, kind = BUILT_IN[name]
    source = re.sub(rf"\b{kind}\b", "Copy", (SOURCES / file).read_text())
    (folder / "copied.py").write_text(source.replace('= "exclusive"', f'= "{name}"'))
    return f"{folder / 'copied.py'}:Copy"


def new(mixers, recipe="transformer-small", **settings):
    options = {f"model.mixer_options.{key}": value for key, value in settings.pop("options", {}).items()}
    return ssmjax.new_model(recipe, settings=SIZES | {"model.mixers": mixers, "precision": "fp32"} | options | settings)


def program(model, params):
    gradient = jax.grad(lambda params: jnp.sin(model(params, TOKENS)[0]).sum())
    return jax.jit(gradient).lower(params).as_text()


def assert_close(ours, theirs):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


def test_every_built_in_mixer_is_listed_here():
    with pytest.raises(ssmjax.UserError) as refusal:
        new("?")
    assert set(re.findall(r"\b[a-z]\w+(?=, )", str(refusal.value))) == set(BUILT_IN)


@pytest.mark.parametrize("file", sorted({file for file, _ in BUILT_IN.values()}))
def test_a_built_in_mixer_imports_only_public_names(file):
    public = {"ssmjax": ssmjax.__all__, "ssmjax.mixers": ssmjax.mixers.__all__}
    lines = [it for it in ast.parse((SOURCES / file).read_text()).body if "import " in ast.unparse(it)]
    ours = [line for line in lines if "ssmjax" in ast.unparse(line)]
    assert ours and all(name.name in public[line.module] for line in ours for name in line.names)


def test_the_manual_has_every_public_name():
    manual = (Path(__file__).parents[2] / "docs/extending.md").read_text()
    assert [name for name in ssmjax.mixers.__all__ if not re.search(rf"`(\w+ = )?{name}\b", manual)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_copy_has_the_same_weights_state_and_program(name, tmp_path):
    ours, theirs = (new(it, precision="bf16") for it in (copy_of(name, tmp_path), name))
    jax.tree.map(np.testing.assert_array_equal, ours.params, theirs.params)
    jax.tree.map(np.testing.assert_array_equal, ours.model.initial_state(2), theirs.model.initial_state(2))
    assert program(ours.model, ours.params) == program(theirs.model, ours.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", BUILT_IN)
def test_a_copy_gets_the_same_kernels(name, tmp_path):
    def traced(mixer):
        made = new(mixer)
        model = dataclasses.replace(made.model, scan="kernel", matrix_kernel=True, fused_attention=("kernel",))
        return model.kernel_calls(), re.sub(r"0x\w+", "", str(jax.make_jaxpr(model)(made.params, TOKENS)))

    (calls, ours), (expected_calls, theirs) = traced(copy_of(name, tmp_path)), traced(name)
    # Mamba-3's angle has a scan, and a window with a state has both attention and a matrix.
    assert len(calls) == (2 if name in ("mamba3", "window_state") else 1) and calls == expected_calls
    assert "callback" in ours  # which is how a CPU runs a kernel
    assert ours.replace("Copy", "") == theirs


@pytest.mark.slow
def test_a_copy_trains_adapters_in_bf16_to_the_same_losses(corpus, tmp_path):
    settings = SMALL | {"steps": 3, "precision": "bf16", "adapter_rank": 2}
    for label, mixer in {"ours": copy_of("deltanet", tmp_path), "theirs": "deltanet"}.items():
        ssmjax.train("deltanet-small", data=corpus, out=tmp_path / label, init_from=new(mixer), settings=settings)
    assert losses(tmp_path / "ours") == losses(tmp_path / "theirs")
    jax.tree.map(np.testing.assert_array_equal, *(ssmjax.load(tmp_path / it).params for it in ("ours", "theirs")))


@pytest.mark.slow
def test_flax_layers_in_a_mixer_take_adapters(corpus, tmp_path):
    (tmp_path / "mine.py").write_text(MINE)
    start = new(f"{tmp_path / 'mine.py'}:Mine")
    settings = SMALL | {"steps": 3, "precision": "bf16", "adapter_rank": 2}
    ssmjax.train("deltanet-small", data=corpus, out=tmp_path / "run", init_from=start, settings=settings)
    before, after = (it.params["block_0"]["flax"]["kernel"] for it in (start, ssmjax.load(tmp_path / "run")))
    assert np.abs(after - before).max() > 1e-4


@pytest.mark.parametrize(
    ("old", "wrong", "message"),
    [
        ('"output"', '"gate"', "a weight named gate, as the block does"),
        ('"before"', '"mlp"', "an entry named mlp"),
        ('"late", late', '"late", segments.positions', "reads_positions = True"),
        ('{"before": before}', "{}", "Return one like that of initial_state"),
        ("self.host.width, residual", "self.model.width, residual", r"at line \d+ with AttributeError"),
    ],
)
def test_a_mixers_mistakes_are_refused(old, wrong, message, tmp_path):
    (tmp_path / "mine.py").write_text(MINE.replace(old, wrong))
    with pytest.raises(ssmjax.UserError, match=message):
        new(f"{tmp_path / 'mine.py'}:Mine")


def test_an_option_reaches_one_mixer_or_all(tmp_path):
    mixers = ["mamba2", "deltanet", copy_of("deltanet", tmp_path), "kda"]
    options = {"head_size": "8", "deltanet.head_size": "4", "Copy.head_size": 2}
    model = new(mixers, options=options, **{"model.depth": 4}).model
    assert [mixer.head_size for mixer in model.built_mixers()] == [8, 4, 2, 8]


@pytest.mark.parametrize("options", [{}, {"state_size": 8}, {"mamba2.state_size": 8}])
def test_an_absent_mixers_options_change_nothing(options):
    made = new("attention", "mamba2-small", options=options)  # the recipe has a state_size too
    jax.tree.map(np.testing.assert_array_equal, made.params, new("attention").params)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("mamab2.state_size", 8, "Did you mean 'mamba2'"),
        ("mamba2.state_sise", 8, r"Did you mean 'model\.mixer_options\.mamba2\.state_size'"),
        ("deltanet.window", 8, r"model\.mixer_options\.deltanet\.window"),
        ("head_sise", 8, r"Did you mean 'model\.mixer_options\.head_size'"),
        ("mamba2.state_size", 0, "at least 1"),
        ("linear.taps", 8, r"Leave model\.mixer_options\.linear\.taps out"),
    ],
)
def test_a_wrong_option_is_refused(key, value, message):
    with pytest.raises(ssmjax.UserError, match=message):
        new("deltanet", options={key: value})


@pytest.mark.slow
def test_a_sweep_gives_each_mixer_its_own_options(corpus, tmp_path):
    mine = manual_example("decaying.py", tmp_path)
    mine.write_text(mine.read_text().replace("head_size", "size"))
    options = {"mamba2.state_size": 4, "groups": 1, "Decaying.size": 4, "size": 8}
    settings = SMALL | SIZES | {"steps": 1} | {f"model.mixer_options.{key}": it for key, it in options.items()}
    vary = {"model.mixers": ["linear", f"{mine}:Decaying"]}
    trials = ssmjax.sweep("mamba2-small", data=corpus, out=tmp_path / "out", vary=vary, settings=settings)["trials"]
    assert [(trial["state"], trial["error"]) for trial in trials] == [("finished", None)] * 2
    assert ssmjax.load(trials[1]["run"]).model.initial_state(1)["blocks"][0]["mixer"].shape == (1, 4, 4, 4)


@pytest.mark.slow
def test_a_recipes_plug_in_leaves_with_its_options(corpus, tmp_path):
    model = {"name": "ssm", "mixers": [DELTA], "mixer_options": {"Delta": {"head_size": 4}, "window": 4}}
    recipe = {"model": model, "stages": [{"name": "fit", "steps": 1}]}
    ssmjax.train(recipe, data=corpus, out=tmp_path / "run", settings=SMALL | SIZES | {"model.mixers": "linear"})
    assert json.loads((tmp_path / "run/run.json").read_text())["settings"]["model"]["mixer_options"] == {"window": 4}
    described = ssmjax.describe(recipe, settings={"model.mixers": "linear"})
    assert described["settings"]["model"]["mixer_options"] == {"window": 4}


@pytest.fixture(scope="module")
def hybrid():
    made = new("deltanet,attention", **{"model.depth": 2, "model.without_mlp": "attention"})
    return made.model, made.params, jax.jit(made.model.activations)(made.params, TOKENS)


@pytest.mark.slow
def test_blocks_called_in_turn_are_the_model(hybrid):
    model, params, whole = hybrid
    x = model.embed(params, TOKENS)
    for number in range(model.depth):
        x, state = model.block({f"block_{number}": params[f"block_{number}"]}, number, x)
        assert_close((x, state), (whole.outputs[number], whole.states[number]))
    assert_close(model.logits(params, model.final_norm(params, x)), whole.logits)


def test_a_mixer_alone_gives_what_its_block_adds(hybrid):
    model, params, whole = hybrid
    normalised = model.mixer_input(params, 1, whole.outputs[0])
    np.testing.assert_allclose(np.mean(np.square(normalised), axis=-1), 1, atol=0.05)
    assert_close(model.mix(params, 1, normalised)[0], whole.outputs[1] - whole.outputs[0])


def test_a_block_goes_on_from_its_state(hybrid):
    model, params, whole = hybrid
    first, rest = np.split(whole.outputs[0], [8], axis=1)
    _, state = model.block(params, 1, first)
    segments = ssmjax.Segments(rest.shape[:2], earlier=np.array([8, 8]))
    assert_close(model.block(params, 1, rest, state, segments)[0], whole.outputs[1][:, 8:])
    with pytest.raises(ssmjax.UserError, match="earlier="):
        model.block(params, 1, rest, state)
    with pytest.raises(ssmjax.UserError, match="no block 2"):
        model.block(params, 2, rest)


def test_built_in_mixers_sow_their_gates(hybrid):
    of_deltanet, of_attention = hybrid[2].sown
    assert of_attention == {} and of_deltanet["beta"].shape == of_deltanet["log_decay"].shape == (2, 9, 1, 1)
    assert (of_deltanet["log_decay"] < 0).all() and (np.abs(of_deltanet["beta"] - 0.5) < 0.5).all()


@pytest.mark.slow
def test_what_a_plain_module_sows_is_read_and_costs_training_nothing(tmp_path):
    quiet = manual_example("decaying.py", tmp_path)
    sowing = (
        '        self.sow("intermediates", "sine", jnp.sin(x))\n        self.sow("intermediates", "mean", x.mean())\n'
    )
    (tmp_path / "sowing.py").write_text(quiet.read_text().replace("        heads = ", f"{sowing}        heads = "))
    made = new(f"{tmp_path / 'sowing.py'}:Decaying")
    x = made.model.mixer_input(made.params, 0, made.model.embed(made.params, np.array([list(b"cat")])))[0]
    assert_close(made.activations("cat").sown, [{"sine": np.sin(x), "mean": x.mean()}])
    assert program(made.model, made.params) == program(new(f"{quiet}:Decaying").model, made.params)

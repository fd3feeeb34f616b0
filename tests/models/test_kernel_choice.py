"""Which kernels a run gets on each kind of device, and what it says. The CPU poses as each."""

import json
import subprocess
import sys
from types import SimpleNamespace

import jax
import pytest

import ssmjax
from ssmjax.diagnosis import checks as doctor_checks
from ssmjax.errors import UserError
from ssmjax.models.kernel_choice import for_stored_run, with_kernels
from ssmjax.models.registry import build_model
from ssmjax.ops import verdicts
from ssmjax.ops.recurrences import Recurrence, linear_cell, linear_scan
from ssmjax.ops.scans import find_scan
from ssmjax.ops.trials import failure
from ssmjax.settings import recipes
from tests.support import SMALL_SSM, flags

EVERY_KIND = {"model.mixers": "linear,deltanet,attention", "model.depth": 3, "precision": "bf16"}
CAPABILITIES = {"a100": "8.0", "t4": "7.5", "rx7600": "gfx1100", "tpu": ""}


def mixing_cell(state, decay, drive):
    return decay * state[..., ::-1] + drive


own_scan = Recurrence(linear_cell, lambda *inputs: linear_scan(*inputs))


@pytest.fixture
def device(monkeypatch, tmp_path):
    """`device(name, losers)` returns a list that gets the trials of each child process."""

    def pose(name, losers=()):
        def hold(trials):
            children.append(trials)
            faster = {"matches": True, "lax_seconds": 2.0, "kernel_seconds": 1.0, "reason": "it is faster"}
            return [failure("it crashed") if any(word in it.subject() for word in losers) else faster for it in trials]

        children, platform = [], "tpu" if name == "tpu" else "gpu"
        card = SimpleNamespace(platform=platform, device_kind=name, compute_capability=CAPABILITIES[name])
        monkeypatch.setattr(jax, "default_backend", lambda: platform)
        monkeypatch.setattr(jax, "local_devices", lambda: [card])
        monkeypatch.setattr("ssmjax.ops.kernels.jaxlib_call.plugin", lambda backend: None)
        monkeypatch.setattr(verdicts, "hold_apart", hold)
        monkeypatch.setattr(verdicts, "compare", lambda trial: hold([trial])[0])
        return children

    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))
    return pose


def built(changes):
    settings = recipes.load_recipe("ssm-tiny", SMALL_SSM | changes)
    return build_model(settings, 32), settings


def kernels_of(model):
    return model.scan, model.matrix_kernel, model.fused_attention


def chosen(changes, **options):
    model, choices = with_kernels(*built(changes), **options)
    return kernels_of(model), " ".join(it.line for it in choices if it.line)


def test_one_child_tries_all_of_a_models_kernels_once(device):
    children, announced = device("a100"), []
    for _ in range(2):
        kernels, lines = chosen(EVERY_KIND, announce=announced.append)
        assert kernels == ("kernel", True, ("cudnn", "kernel"))
        assert lines.startswith("Using the fused scan: it is faster.")
    assert [[it.kernel for it in trials] for trials in children] == [["scan", "matrix", "cudnn", "attention"]]
    assert len(announced) == 1


@pytest.mark.parametrize(
    ("loser", "expected"),
    [
        ("cell", ("lax", True, ("cudnn", "kernel"))),
        ("matrix", ("kernel", False, ("cudnn", "kernel"))),
        ("cudnn", ("kernel", True, ("kernel",))),
    ],
)
def test_each_kernel_has_its_own_verdict(device, loser, expected):
    device("a100", [loser])
    model, choices = with_kernels(*built(EVERY_KIND))
    (fault,) = [it for it in choices if it.is_fault]
    assert kernels_of(model) == expected
    assert fault.line.startswith("Not using") and "it crashed" in fault.line


def test_each_cell_width_call_and_precision_has_a_trial_and_all_must_win(device):
    children = device("a100", ["by channel"])
    assert chosen({"model.mixers": "linear,exclusive,deltanet,kda", "model.depth": 4})[0] == ("kernel", False, ())
    assert chosen({"model.mixers": "linear", "model.heads": 2})[0][0] == "kernel"
    assert [chosen({"model.mixers": "deltanet", "precision": it})[0][1] for it in ("fp32", "bf16")] == [True, True]
    assert [len(it) for it in children] == [4, 1, 1]


def test_a_kernel_that_lost_on_another_host_is_not_used(device):
    device("a100")
    kernels, lines = chosen({}, agree=lambda wins: 0)
    assert kernels[0] == "lax" and "another process" in lines


def test_nothing_is_tried_where_there_is_no_choice(device):
    children = device("a100")
    assert chosen(EVERY_KIND | {"scan": "lax", "attention": "plain"}) == (("lax", False, ()), "")
    assert chosen({"model.recurrence": f"{__name__}:mixing_cell"}) == (("lax", False, ()), "")
    assert chosen({"model.mixers": "attention"}) == (("lax", False, ()), "")  # in fp32
    named = {"scan": "kernel", "attention": "kernel", "precision": "fp32"}
    assert chosen(EVERY_KIND | named) == (("kernel", True, ("kernel",)), "")
    assert not children


@pytest.mark.parametrize(
    ("name", "expected", "words"),
    [
        ("t4", ("lax", False, ()), "Ampere"),
        ("rx7600", ("kernel", True, ("kernel",)), "Using the attention kernel"),
        ("tpu", ("kernel", False, ()), "not written for a TPU"),
    ],
)
def test_auto_tries_only_what_the_device_can_run(device, name, expected, words):
    children = device(name)
    model, choices = with_kernels(*built(EVERY_KIND))
    assert kernels_of(model) == expected and words in " ".join(it.line or "" for it in choices)
    assert sum(map(len, children)) == sum(it.used for it in choices)
    assert not any(it.is_fault for it in choices)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("t4", {"scan": "kernel"}, "Ampere.*--set scan=lax"),
        ("t4", EVERY_KIND | {"attention": "kernel"}, "Ampere.*--set attention=plain"),
        ("rx7600", EVERY_KIND | {"attention": "cudnn"}, "needs an NVIDIA card"),
        ("a100", {"model.mixers": "attention", "attention": "cudnn"}, "no fp32. Give --precision bf16"),
        ("a100", EVERY_KIND | {"attention": "cudnn", "model.mixer_options.window": 4}, "without a window"),
        ("a100", {"attention": "kernel"}, "has no attention"),
        ("a100", {"model.mixers": "attention", "scan": "kernel"}, "no vector scan and no matrix recurrence"),
        ("a100", {"model.mixers": f"linear,{__name__}:mixing_cell", "model.depth": 2, "scan": "kernel"}, "mixing_cell"),
        ("a100", {"model.recurrence": f"{__name__}:own_scan", "scan": "kernel"}, "a scan of its own"),
        ("tpu", {"model.mixers": "deltanet", "scan": "kernel"}, "not written for a TPU"),
        ("tpu", EVERY_KIND | {"attention": "kernel"}, "not written for a TPU"),
    ],
)
def test_a_named_kernel_that_cannot_run_is_refused_unless_the_run_is_only_opened(device, name, changes, words):
    device(name)
    with pytest.raises(UserError, match=words):
        chosen(changes)
    notes = []
    for_stored_run(*built(changes), notes.append)
    assert "It is opened with" in notes[0]


def test_a_stored_run_keeps_a_named_kernel_that_can_run(device):
    children = device("a100")
    assert for_stored_run(*built({"scan": "kernel"}), pytest.fail).scan == "kernel"
    assert not children


def test_a_tpu_needs_no_triton_and_says_which_half_of_a_hybrid_stays_plain(device, monkeypatch):
    device("tpu")
    monkeypatch.setitem(sys.modules, "triton", None)
    kernels, lines = chosen(EVERY_KIND | {"scan": "kernel"})
    assert kernels == ("kernel", False, ()) and "Not using the matrix" in lines


def test_without_triton_auto_and_doctor_say_so_and_a_name_is_refused(device, monkeypatch):
    children = device("rx7600")
    monkeypatch.setitem(sys.modules, "triton", None)
    model, choices = with_kernels(*built(EVERY_KIND))
    assert (kernels_of(model), children) == (("lax", False, ()), [])
    assert [it.kernel for it in choices if it.is_fault and "[triton]" in it.line] == ["scan", "matrix", "attention"]
    assert [name for name, it in doctor_checks.kernels().items() if "remedy" in it] == ["scan", "matrix", "attention"]
    for ask in (lambda: find_scan("kernel"), lambda: chosen({"model.mixers": "mamba2", "scan": "kernel"})):
        with pytest.raises(UserError, match=r"Triton cannot be imported.*\[triton\]"):
            ask()


def test_a_plugin_that_cannot_launch_is_named(device, monkeypatch):
    def absent(backend):
        raise ImportError("JAX has no CUDA plugin here")

    device("a100")
    monkeypatch.setattr("ssmjax.ops.kernels.jaxlib_call.plugin", absent)
    with pytest.raises(UserError, match=r"no CUDA plugin here.*at one version"):
        chosen({"scan": "kernel"})


def test_doctor_tells_what_earlier_trials_found(device):
    device("rx7600", ["matrix"])
    chosen(EVERY_KIND)
    found = doctor_checks.kernels()
    assert [name for name, it in found.items() if it["runs"]] == ["scan", "attention"]
    assert "it crashed" in found["matrix"]["trials"][0] and "NVIDIA" in found["cudnn"]["reason"]


def test_a_cpu_says_that_it_interprets():
    kernels, lines = chosen(EVERY_KIND | {"scan": "kernel", "attention": "kernel"})
    assert kernels == ("kernel", True, ("kernel",)) and lines.count("a CPU can only interpret") == 3
    with pytest.raises(UserError, match="needs an NVIDIA card"):
        chosen(EVERY_KIND | {"attention": "cudnn"})


@pytest.mark.slow
def test_a_cpu_on_auto_imports_no_compiler_of_kernels():
    program = f"""
import json, sys
from ssmjax.models.kernel_choice import with_kernels
from ssmjax.models.registry import build_model
from ssmjax.settings import recipes
settings = recipes.load_recipe("ssm-tiny", {EVERY_KIND})
choices = with_kernels(build_model(settings, 32), settings)[1]
print(json.dumps([choices, [it for it in ("triton", "jax.experimental.pallas") if it in sys.modules]]))
"""
    assert json.loads(subprocess.check_output([sys.executable, "-c", program])) == [[], []]


@pytest.mark.slow
def test_a_run_with_a_named_kernel_goes_on_where_that_cannot_run(cli, corpus, tmp_path, monkeypatch):
    run, settings = tmp_path / "run", SMALL_SSM | {"scan": "kernel", "steps": 2, "seq_len": 4, "batch_size": 1}
    settings |= {"data.validation_fraction": 0}
    ssmjax.train("ssm-tiny", data=corpus, out=run, settings=settings, callbacks=[lambda training: training.stop()])
    monkeypatch.setitem(sys.modules, "triton", None)
    jax.clear_caches()
    assert "trained with scan=kernel" in cli("sample", run, "--prompt", "the", "--max-tokens", 2).err
    cli("eval", run, "--data", corpus)
    assert ssmjax.describe(run)["settings"]["scan"] == "kernel"
    cli("export", run, "--format", "safetensors", "--out", tmp_path / "export")
    assert ssmjax.load(tmp_path / "export").model.scan == "lax"
    assert "--set scan=lax" in cli("resume", run, status=2).err
    cli("resume", run, *flags({"scan": "lax"}))
    assert [it["step"] for it in ssmjax.read_metrics(run)] == [1, 2]

"""Simulated devices, and real processes on loopback."""

import json
import os
import signal
import socket
import subprocess
import sys

import numpy as np
import pytest

import ssmjax
from ssmjax.runs.stored_arrays import read_arrays
from tests.support import SMALL_DLM, SMALL_SSM, finish, flags, losses, start, wait_until

SETTINGS = SMALL_SSM | {"schedule": "constant", "model.dropout": 0.1, "accumulation": 2, "samples.tokens": 3}
SETTINGS |= {"order": "stream", "carry_state": True, "optimizer.learning_rate": 0.001, "save.keep_best": False}
SHARES = """
import json, sys, jax
from tests.hardware.test_fitting import planned
shares = {}
for sharding in ("data", "full"):
    stage, weights = planned("ssm-small", {"sharding": sharding, "batch_size": 4})
    state, _ = stage.start(weights, None)
    for name, tree in (("weights", state.params), ("optimizer", state.optimizer)):
        leaves = jax.tree.leaves(tree)
        own = sum(x.addressable_shards[3].data.nbytes for x in leaves)
        shares[f"{sharding} {name}"] = own / sum(x.nbytes for x in leaves)
print(json.dumps(shares))
"""


# The command line, except that no array may be gathered. Numbers that the processes vote with are still exchanged.
UNGATHERED = """
import jax
from jax.experimental import multihost_utils
from ssmjax.cli.main import main
gather = multihost_utils.process_allgather
def refusing(x, **options):
    assert not isinstance(x, jax.Array), "gathered"
    return gather(x, **options)
multihost_utils.process_allgather = refusing
from ssmjax.runs import shards
join = shards.join
def measuring(folder, named):
    first, second = (folder.with_name(f"{folder.name}.{n}.npz").stat().st_size for n in range(2))
    assert 0.4 < first / (first + second) < 0.6, "each host writes its half"
    join(folder, named)
shards.join = measuring
main()
"""


def command(corpus, run, steps, **settings):
    return ["train", "ssm-tiny", "--data", corpus, "--out", run, *flags(SETTINGS | {"steps": steps} | settings)]


def assert_like_one_device(cli, corpus, run):
    """Go on for two steps on one device, and compare the whole with a run that never left it."""
    steps = len(losses(run)) + 2
    cli("resume", run, "--steps", steps, "--set", "sharding=data")
    cli(*command(corpus, run.with_name("alone"), steps))
    ours, alone = losses(run), losses(run.with_name("alone"))
    assert [step for _, step, _ in ours] == list(range(1, steps + 1))
    np.testing.assert_allclose([it[2] for it in ours], [it[2] for it in alone], rtol=1e-4)


@pytest.mark.numerical
@pytest.mark.parametrize("sharding", ["data", "full"])
@pytest.mark.slow
def test_four_devices_give_one_devices_losses(cli, corpus, tmp_path, sharding):
    process = start(*command(corpus, tmp_path / "run", 8, sharding=sharding), environment={"JAX_NUM_CPU_DEVICES": "4"})
    assert "4 x cpu" in finish(process)[1]
    assert_like_one_device(cli, corpus, tmp_path / "run")


@pytest.mark.numerical
@pytest.mark.slow
def test_the_kernels_train_and_evaluate_on_each_devices_own_rows(cli, corpus, tmp_path):
    settings = {"model.mixers": "linear,attention", "model.depth": 2, "precision": "bf16", "seq_len": 64}
    settings |= {"carry_state": False, "accumulation": 1, "samples.tokens": 0, "optimizer": "adam"}
    fused = command(corpus, tmp_path / "fused", 4, **settings, scan="kernel", attention="kernel")
    environment = {"JAX_NUM_CPU_DEVICES": "2", "JAX_DUMP_IR_TO": str(tmp_path / "programs")}
    assert "Using the fused scan" in finish(start(*fused, environment=environment))[1]
    for name in ("sparse", "terms"):  # the recipe's step, and its evaluation
        assert "manual_computation" in next(tmp_path.glob(f"programs/*{name}_compile*")).read_text()
    cli(*command(corpus, tmp_path / "plain", 4, **settings))
    ours, plain = (list(ssmjax.read_metrics(tmp_path / name)) for name in ("fused", "plain"))
    np.testing.assert_allclose([it["loss"] for it in ours], [it["loss"] for it in plain], rtol=1e-3)
    assert ours[-1]["val_loss"] == pytest.approx(plain[-1]["val_loss"], rel=1e-3)


@pytest.mark.slow
def test_several_steps_a_call_and_a_stage_of_decisions_run_on_two_devices(cli, corpus, tmp_path):
    two = {"JAX_NUM_CPU_DEVICES": "2"}
    finish(start(*command(corpus, tmp_path / "run", 8, steps_per_call=3, sharding="full"), environment=two))
    assert_like_one_device(cli, corpus, tmp_path / "run")
    rows = [
        {"context": "the cat"[: 1 + n % 5], "choices": ["a", "bc", "d"][: 2 + n % 2], "answer": 1} for n in range(20)
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tune = (
        "train",
        "decisions",
        "--init-from",
        tmp_path / "run",
        "--data",
        tmp_path / "rows.jsonl",
        "--steps",
        3,
        "--out",
    )
    plain = flags({"model.dropout": 0})  # its noise follows a token's place in its row
    finish(start(*tune, tmp_path / "two", *plain, environment=two))
    cli(*tune, tmp_path / "one", *plain)
    np.testing.assert_allclose(*([it[2] for it in losses(tmp_path / name)] for name in ("two", "one")), rtol=1e-4)


@pytest.mark.slow
def test_full_sharding_leaves_each_device_its_share():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4"}
    shares = json.loads(
        subprocess.run([sys.executable, "-c", SHARES], env=environment, capture_output=True, check=True).stdout
    )
    expected = {"data weights": 1, "data optimizer": 1, "full weights": 0.25, "full optimizer": 0.25}
    assert shares == pytest.approx(expected, abs=1e-3)


@pytest.fixture
def start_both():
    started = []

    def both(arguments, **options):
        with socket.create_server(("127.0.0.1", 0)) as server:
            place = ("--coordinator", f"127.0.0.1:{server.getsockname()[1]}", "--processes", 2)
        started.extend(start(*arguments, *place, "--process-id", n, **options) for n in range(2))
        return started[-2:]

    # Gloo connects the processes through the address of the machine's name.
    try:
        on_loopback = socket.gethostbyname(socket.gethostname()).startswith("127.")
    except OSError:
        on_loopback = False
    if not on_loopback:
        pytest.skip("this machine's name does not resolve to loopback")
    yield both
    for process in started:
        process.kill()
        process.communicate()


@pytest.mark.numerical
@pytest.mark.slow
def test_two_processes_survive_a_kill_and_save_together_on_a_signal(cli, corpus, tmp_path, start_both):
    run = tmp_path / "run"
    arguments = command(corpus, run, 10**6, **{"sharding": "full", "save.every_steps": 10})
    leader, other = start_both(arguments)
    wait_until(lambda: any(run.glob("snapshots/1-*")), leader)
    other.kill()
    assert "Another process of this run has ended" in finish(leader, 1)[1]

    before = len(losses(run))
    leader, other = start_both(arguments)
    log = run / "metrics.jsonl"
    wait_until(lambda: log.read_bytes().count(b"\n") > before, leader)
    other.send_signal(signal.SIGTERM)
    assert "already holds stage pretrain" in finish(leader, 143)[1]
    finish(other, 143)
    steps = len(losses(run))
    assert ssmjax.describe(run)["progress"]["step"] == steps

    manifest = json.loads((run / "run.json").read_text())
    manifest["settings"]["stages"][0]["steps"] = steps + 3  # an end to reach, with its evaluation and sample
    (run / "run.json").write_text(json.dumps(manifest))
    for process in start_both(["resume", run]):
        assert "Sample:" in finish(process)[0]
    assert len((run / "samples.jsonl").read_text().splitlines()) == 1
    assert_like_one_device(cli, corpus, run)


@pytest.mark.slow
def test_each_host_saves_its_own_shards_and_one_device_goes_on_from_them(cli, corpus, tmp_path, start_both):
    run = tmp_path / "run [1]"
    changes = {"samples.tokens": 0, "save.every_steps": 4, "save.keep": 2, "model.width": 64}
    options = {"program": ("-c", UNGATHERED), "environment": {"JAX_NUM_CPU_DEVICES": "2"}}
    for process in start_both(command(corpus, run, 12, **changes, sharding="full"), **options):
        finish(process)
    assert sorted(it.name for it in run.glob("snapshots/*")) == ["1-pretrain-0000008", "1-pretrain-0000012"]
    cli(*command(corpus, tmp_path / "one", 12, **changes))
    for folder in ("weights", "training"):
        ours, theirs = (it / "snapshots/1-pretrain-0000012" / folder for it in (run, tmp_path / "one"))
        found, expected = dict(read_arrays(ours)), dict(read_arrays(theirs))
        assert found.keys() == expected.keys()
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, rtol=1e-2, atol=1e-4, err_msg=name)
    for folder in (run, tmp_path / "one"):
        cli("resume", folder, "--steps", 14)
    np.testing.assert_allclose(*([it[2] for it in losses(at)] for at in (run, tmp_path / "one")), rtol=1e-4)


@pytest.mark.slow
def test_a_later_stage_on_two_hosts_builds_on_the_shards_of_an_earlier_one(cli, corpus, tmp_path, start_both):
    train = ["train", "dlm", "--stage", "manifold", "--stage", "base", "--data", corpus, "--steps", 2]
    train += flags(SMALL_DLM | {"sharding": "full"})
    for process in start_both([*train, "--out", tmp_path / "two"]):
        finish(process)
    cli(*train, "--out", tmp_path / "one")
    two, one = (ssmjax.evaluate(tmp_path / name)["loss"] for name in ("two", "one"))
    assert two == pytest.approx(one, rel=1e-4)


def test_half_a_description_of_the_hosts_is_refused(cli):
    assert "--process-id" in cli("train", "--coordinator", "127.0.0.1:1", status=2).err

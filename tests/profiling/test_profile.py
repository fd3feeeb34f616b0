import json
import shutil

import pytest

import ssmjax
from ssmjax.runs.folder import RunFolder
from tests.support import DATA, SMALL, SMALL_GPT, SMALL_SSM, flags


def both_ways(*names):
    return {(name, direction) for name in names for direction in ("forward", "backward")}


def phases(profile):
    assert sum(profile["shares"].values()) == pytest.approx(1)
    assert sum(phase["seconds"] for phase in profile["phases"]) == pytest.approx(profile["busy_seconds"])
    assert profile["shares"]["optimizer"] > 0
    return {(phase["name"], phase["direction"]) for phase in profile["phases"]}


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.thorough
@pytest.mark.numerical
def test_each_block_has_its_own_phases(cli, corpus, tmp_path):
    settings = flags(SMALL_GPT | {"model.depth": 2, "steps_per_call": 4})
    printed = cli("profile", "gpt-nano", "--data", corpus, "--steps", 2, "--trace", tmp_path, "--json", *settings)
    (profile,) = json.loads(printed.out)["stages"].values()
    blocks = [f"block_{n}/{part}" for n in range(2) for part in ("attention", "mlp")]
    assert phases(profile) >= both_ways("embedding", *blocks, "logits", "loss")
    assert list(tmp_path.glob("pretrain/plugins/profile/*/perfetto_trace.json.gz"))


@pytest.mark.slow
def test_loops_of_micro_batches_and_of_blocks_keep_their_phases(corpus):
    settings = SMALL_SSM | {"model.depth": 2, "model.ngrams": 0, "optimizer.name": "adam"}
    settings |= {"accumulation": 2, "rematerialize": True}
    profile = ssmjax.profile("ssm-tiny", data=corpus, steps=2, settings=settings)["stages"]["pretrain"]
    assert phases(profile) >= both_ways("blocks/mixer", "blocks/scan", "blocks/mlp", "logits")


@pytest.mark.slow
def test_a_claimed_run_without_its_data_gains_a_profile_and_nothing_else(cli, tmp_path):
    run = shutil.copytree(DATA / "run_format_1" / "dlm", tmp_path / "run")
    with RunFolder(run).claim():
        before = contents(run)
        settings = flags({"data.paths": tmp_path / "moved", "optimizer.name": "adam"})
        printed = cli("profile", run, "--stage", "latent", "--steps", 2, *settings)
        after = contents(run)
    assert "random tokens" in printed.err
    assert all(word in printed.out for word in ("latent/scan", "optimizer", "One step of"))
    stored = json.loads(after.pop("profile.json"))["stages"]
    after.pop("profile.lock", None)
    assert after == before
    assert stored["latent"]["changed_settings"].keys() == {"data.paths", "optimizer.name"}
    found = phases(stored["latent"])
    assert found >= both_ways("latent/inputs", "latent/scan", "prediction") | {("base/scan", "forward")}
    assert ("base/scan", "backward") not in found  # frozen


@pytest.mark.slow
def test_an_imported_run_borrows_a_recipes_stages(tmp_path):
    files = DATA / "nx" / "scalar_valve"
    run = ssmjax.import_nx(manifold=files / "phase1.bin", base=files / "phase2.bin", out=tmp_path / "run")
    result = ssmjax.profile(run, stages=["base"], steps=1, settings=SMALL | {"optimizer.name": "adam"})
    assert json.loads((run / "profile.json").read_text()) == result
    assert phases(result["stages"]["base"]) >= both_ways("base/inputs", "base/scan", "logits", "loss")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--steps", 0], "from 1 to"),
        (["--stage", "pretrian"], "Did you mean 'pretrain'"),
        (["--data", "absent.txt"], "absent.txt"),
        (["--set", "data.tokenizer=char"], "its own tokenizer"),
        (["--trace", DATA / "run_format_1" / "story.txt"], "another --trace"),
    ],
)
def test_mistakes_get_one_line(cli, tmp_path, arguments, message):
    run = shutil.copytree(DATA / "run_format_1" / "ssm", tmp_path / "run")
    assert message in cli("profile", run, *arguments, status=2).err

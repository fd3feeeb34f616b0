import json
import re
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ssmjax
from ssmjax import arrays
from ssmjax.convert.naming import PYTORCH
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.formats.tensors import read_tensors, write_tensors
from ssmjax.models.registry import build_model
from ssmjax.settings import recipes
from tests.convert.support import BIASED, SMALL_GPT, assert_same_model, edit_json, export, logits, make_run
from tests.support import DATA, SMALL, story

SMALL_SSM = {"name": "ssm", "depth": 1, "width": 8}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return make_run(tmp_path_factory.mktemp("gpt") / "run")


@pytest.fixture
def exported(run, tmp_path):
    ssmjax.export(run, format="safetensors", out=tmp_path / "export")
    return tmp_path / "export"


def test_a_transposed_matrix_is_written_by_rows(tmp_path):
    turned = np.arange(6, dtype=np.float32).reshape(2, 3).T
    write_tensors(tmp_path / "file", {"turned": turned})
    np.testing.assert_array_equal(read_tensors(tmp_path / "file")["turned"], turned)


@pytest.mark.slow
@pytest.mark.parametrize(
    "model",
    [
        SMALL_GPT,
        SMALL_GPT | {"norm_bias": True, "tied": False, "vocabulary_size": 260},
        SMALL_GPT | {"linear_bias": True, "head_bias": True, "norm": "post", "activation": "relu"},
        SMALL_SSM | {"ngrams": 2, "ngram_rows": 4},
    ],
)
def test_an_export_and_its_import_are_the_model_of_the_run(model, tmp_path):
    run = make_run(tmp_path / "run", model)
    folder = export(run)
    assert_same_model(run, folder)
    imported = ssmjax.import_safetensors(folder, out=tmp_path / "again")
    assert_same_model(run, imported)
    assert ssmjax.load(folder).window == ssmjax.load(imported).window == 10


def test_a_dlm_travels_with_only_the_parts_it_has(tmp_path):
    files = DATA / "nx" / "scalar_valve"
    run = ssmjax.import_nx(manifold=files / "phase1.bin", base=files / "phase2.bin", out=tmp_path / "run")
    assert_same_model(run, export(run))


def test_the_sidecar_describes_the_file(run, exported):
    sidecar, tensors = json.loads((exported / "model.json").read_text()), load_file(exported / "model.safetensors")
    assert sidecar.keys() >= {"format", "exported_at", "checkpoint_config", "provenance", "tokenizer_reference"}
    assert sorted(sidecar["tensor_names"]) == sorted(tensors)
    assert sidecar["num_tensors"] == len(tensors)
    assert sidecar["num_parameters"] == ssmjax.describe(run)["parameters"] == ssmjax.describe(exported)["parameters"]
    sizes = {"dim": 8, "max_seq_len": 12, "n_heads": 2, "n_layers": 2, "vocab_size": 256}
    assert sidecar["model_config"].items() >= sizes.items()
    assert tensors["blocks.layers.0.self_attn.in_proj_weight"].shape == (24, 8)
    assert len({file.stat().st_mode for file in exported.iterdir()}) == 1


def test_a_gpt2_small_wsd_export_holds_149_tensors(tmp_path):
    settings = recipes.load_recipe("gpt2-small-wsd", {})
    assert len(PYTORCH.shapes(build_model(settings, 1))) == 149
    run = make_run(tmp_path / "run", settings.model | {"width": 12, "context": 12, "vocabulary_size": 256})
    assert len(load_file(export(run) / "model.safetensors")) == 149


@pytest.mark.slow
def test_a_trained_run_is_shared_without_paths_and_used_like_a_run(cli, corpus, tmp_path, monkeypatch):
    private = tmp_path / "private"
    SubwordTokenizer.learn(270, [story(500)]).save(private)
    (private / "cell.py").write_text("def cell(state, decay, drive):\n    return decay * state + drive\n")
    (own := private / "stage.txt").write_text(story(500).upper())
    settings = SMALL | {"steps": 2, "model.depth": 1, "model.width": 8, "model.ngrams": 0, "paths": [own]}
    settings |= {"data.tokenizer": private / "tokenizer.json", "model.recurrence": f"{private}/cell.py:cell"}
    run = ssmjax.train("ssm-tiny", data=corpus, out=tmp_path / "run", settings=settings).run
    folder = export(run).rename(tmp_path / "moved")
    shutil.rmtree(private)
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert str(tmp_path.parent).encode() not in file.read_bytes(), file
    assert not list(folder.glob("held_out*"))
    assert json.loads((folder / "model.json").read_text())["global_step"] == 2

    first, second = ssmjax.compare([run, folder], data=corpus)
    # An export stands alone, under its own name, and is timed apart.
    names = dict.fromkeys(("run", "group", "seed", "rank", "decoding_tokens_per_second", "mean", "terms"))
    assert first["terms"]["next_token"] == second["terms"]["next_token"]  # the recall slice needs the run's counts
    assert first["verdict"] == second["verdict"] == "tie"
    assert first | names == second | names
    assert "--data" in cli("eval", folder, status=2).err
    assert "one checkpoint" in cli("sample", folder, "--checkpoint", "best", status=2).err

    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "another-user"))
    for command in (["info", folder], ["import", "safetensors", folder, "--out", tmp_path / "again"]):
        assert "would execute" in cli(*command, status=2).err
    monkeypatch.setenv("SSMJAX_TRUST_CODE", "1")
    cli("import", "safetensors", folder, "--out", tmp_path / "again")
    shutil.rmtree(folder)
    assert arrays.digest(ssmjax.load(tmp_path / "again").params) == arrays.digest(ssmjax.load(run).params)


@pytest.mark.slow
def test_an_export_is_sampled_and_fine_tuned_with_parts_frozen(cli, run, exported, corpus, tmp_path):
    options = ["--prompt", "the", "--max-tokens", 5, "--seed", 1]
    assert cli("sample", exported, *options).out == cli("sample", run, *options).out
    settings = SMALL | {"steps": 2, "seq_len": 8, "freeze": ["embedding", "block_0"]}
    tuned = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "tuned", init_from=exported, settings=settings).run
    before, after = ssmjax.load(run).params, ssmjax.load(tuned).params
    assert {part for part in before if arrays.digest(before[part]) != arrays.digest(after[part])} == {"block_1", "head"}


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("blocks.layers.1.linear1.weight", None, "lacks the tensor blocks.layers.1.linear1.weight"),
        ("blocks.layers.1.linear1.weight", np.transpose, "linear1.weight has the shape [8, 20], but the model needs"),
        ("ln_f.weight", lambda x: x * np.nan, "ln_f.weight holds NaN"),
        ("ln_f.weight", lambda x: x.astype(np.int8), "ln_f.weight has the type int8"),
        ("head.weight", lambda x: x + 1, "head.weight differs from the token table"),
        ("ln_f.bias", lambda _: np.ones(8, np.float32), "ln_f.bias is not zero"),
        ("rotary.angles", lambda _: np.ones(8, np.float32), "holds the tensor rotary.angles"),
    ],
)
def test_a_wrong_tensor_is_named(cli, exported, tmp_path, name, change, message):
    tensors = load_file(exported / "model.safetensors")
    old = tensors.pop(name, None)
    save_file(tensors | ({name: change(old).copy()} if change else {}), exported / "model.safetensors")
    assert message in cli("sample", exported, status=2).err
    assert message in cli("import", "safetensors", exported, "--out", tmp_path / "new", status=2).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["model.safetensors", "model.json", "ssmjax_tokenizer.json"])
@pytest.mark.parametrize("end", [0, 20, -4, None])
def test_a_truncated_or_missing_file_is_named(exported, name, end):
    file = exported / name
    file.unlink() if end is None else file.write_bytes(file.read_bytes()[:end])
    with pytest.raises(ssmjax.UserError, match=re.escape(name)):
        ssmjax.load(exported)


@pytest.mark.parametrize(
    ("changes", "message"), [({"ssmjax_format": 2}, "Upgrade ssmjax"), ({"model_config": []}, "is damaged")]
)
def test_a_sidecar_that_cannot_be_used_is_refused(exported, changes, message):
    edit_json(exported / "model.json", **changes)
    with pytest.raises(ssmjax.UserError, match=message):
        ssmjax.load(exported)


def test_what_contradicts_an_export_is_refused(exported, tmp_path):
    with pytest.raises(ssmjax.UserError, match="--norm disagrees"):
        ssmjax.import_safetensors(exported, out=tmp_path / "new", norm="post")
    named_tokenizer("ascii").save(exported)
    with pytest.raises(ssmjax.UserError, match="not the one that was exported"):
        ssmjax.load(exported)


def test_an_import_leaves_an_existing_run_alone(exported, tmp_path):
    other = make_run(tmp_path / "other", SMALL_GPT | BIASED)
    with pytest.raises(ssmjax.UserError, match="already a run"):
        ssmjax.import_safetensors(exported, out=other)
    assert ssmjax.load(other).model.norm_bias


@pytest.mark.parametrize("name", ["gpt", "ssm"])
def test_exports_of_format_1_still_open(name):
    """These files were released. Never write them again."""
    expected = json.loads((DATA / "export_format_1" / "expected.json").read_text())
    found = logits(DATA / "export_format_1" / name, np.array([expected["tokens"]]))
    np.testing.assert_allclose(found[0, -1], expected[name], atol=1e-5)

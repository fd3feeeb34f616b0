"""Files and commands that are almost right: what is accepted, what is said, and what stays private."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import ssmjax
from ssmjax.convert.privacy import without_folders
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from tests.convert.support import FOREIGN_DESIGN, FOREIGN_SIZES, SMALL_GPT, edit_json, export, make_run
from tests.support import story

IMPORT = ("import", "safetensors", "theirs", "--out", "new")


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    tokenizer = SubwordTokenizer.learn(270, [story(500)])
    run = make_run(tmp_path_factory.mktemp("gpt") / "run", SMALL_GPT | {"tied": False}, tokenizer)
    return {"ex": export(run), "hf": export(run, "hf")}


@pytest.fixture(autouse=True)
def here(exports, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, folder in exports.items():
        shutil.copytree(folder, name)
    Path("hf/ssmjax_tokenizer.json").unlink()


def foreign(config=None, *, without=None, notes=None, sidecar="step_2.json", **keys):
    tensors = {name: it for name, it in load_file("ex/model.safetensors").items() if name != without}
    Path("theirs").mkdir()
    save_file(tensors, "theirs/step_2.safetensors", notes)
    sizes = FOREIGN_SIZES | {"vocab_size": len(tensors["token_emb.weight"])}
    Path("theirs", sidecar).write_text(json.dumps({"model_config": sizes | FOREIGN_DESIGN | (config or {}), **keys}))


@pytest.mark.parametrize(
    "claim",
    [
        {"config": {"tie_weights": False}},
        {"config": {"tie_word_embeddings": False}},
        {"num_tensors": 16},
        {},
        {"tensor_names": ["head.weight"]},
    ],
)
def test_a_missing_head_is_refused(cli, claim):
    foreign(without="head.weight", **claim)
    assert "head.weight" in cli(*IMPORT, status=2).err


def test_a_missing_head_is_the_token_table_if_the_sidecar_says_so(cli):
    foreign({"tie_weights": True}, without="head.weight", num_tensors=15)
    cli(*IMPORT)
    assert ssmjax.load("new").model.tied


@pytest.mark.parametrize("folder", ["secret/bpe", "secret/acme/model"])
def test_relative_paths_stay_out_of_exports(folder):
    foreign()
    shutil.copytree("hf", folder)
    runs = [
        ssmjax.import_hf(folder, out="a"),
        ssmjax.import_safetensors("theirs", out="b", tokenizer=folder),
        ssmjax.import_safetensors("theirs", out="c", tokenizer=f"{folder}/tokenizer.json"),
    ]
    shutil.rmtree("secret")
    for file in (file for run in runs for file in export(run).iterdir()):
        assert b"secret/" not in file.read_bytes(), file


def test_a_hub_name_and_a_marker_stay_whole():
    data = {"tokenizer": "acme/model", "paths": ["acme/notes"], "ending": "</s>"}
    assert without_folders(data, "acme/model") == data | {"paths": ["notes"]}


def test_the_step_of_another_checkpoint_is_dropped(cli):
    foreign(sidecar="step_1.json", global_step=1)
    assert "global_step" in cli(*IMPORT).err
    assert not ssmjax.describe("new")["progress"]["part_steps"]


@pytest.mark.parametrize("stage", [{}, 3, {"steps": "1", "tokens": 1, "seconds": 1}])
def test_damaged_totals_are_refused_on_opening(stage):
    edit_json(Path("ex/model.json"), provenance={"progress": {"stages": {"a": stage}}})
    with pytest.raises(ssmjax.UserError, match=r"model\.json is damaged .*stages\.a\.steps"):
        ssmjax.load("ex")


def test_errors_name_the_cause_and_the_remedy(cli):
    def said(*command):
        return " ".join(cli(*command, status=2).err.split())

    foreign({"vocab_size": None}, sidecar="metadata.json")
    assert "import safetensors" in said("sample", "theirs")
    assert "lacks vocab_size" in said(*IMPORT)
    assert "Unknown --norm 'after'" in said(*IMPORT, "--norm", "after")
    assert "Give the folder" in said("sample", "ex/model.safetensors")
    assert "Give its folder" in said("import", "hf", "hf/config.json", "--out", "new")
    Path("ex/tokenizer.json").write_text('{"ver')
    assert "ex/tokenizer.json" in said("sample", "ex")
    Path("hf/tokenizer.json").write_text(SubwordTokenizer.learn(280, [story(500)]).definition)
    assert "import hf hf --out RUN --tokenizer" in said("sample", "hf")
    Path("hf/config.json").unlink()
    assert "neither model.json nor config.json" in said("sample", "hf")
    Path("hf/model.safetensors").rename("hf/pytorch_model.bin")
    assert "pickle" in said("sample", "hf")


def test_notes_nulls_and_other_names_are_understood():
    foreign({"dropout": None, "layer_norm_eps": 1e-3}, notes={"embedding_name": "token_emb.weight"})
    model = ssmjax.load(ssmjax.import_safetensors("theirs", out="new")).model
    assert (model.dropout, model.norm_epsilon) == (0, 1e-3)


@pytest.mark.parametrize(("stated", "taken"), [(5, 5), (50256, 0), (True, 0), (None, 0)])
def test_a_valid_eos_token_id_ends_the_text(stated, taken):
    edit_json(Path("hf/config.json"), eos_token_id=stated)
    assert ssmjax.load(ssmjax.import_hf("hf", out="new")).tokenizer.end_of_text == taken

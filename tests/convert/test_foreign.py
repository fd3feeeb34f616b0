"""Files that other programs wrote. `test_peers.py` checks the layouts against those programs themselves."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ssmjax
from ssmjax import arrays
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from tests.convert.support import (
    BIASED,
    FOREIGN_DESIGN,
    FOREIGN_SIZES,
    SMALL_GPT,
    assert_same_model,
    edit_json,
    export,
    make_run,
)
from tests.support import flags, story


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    run = make_run(tmp_path_factory.mktemp("gpt") / "run", SMALL_GPT | BIASED | {"tied": False})
    export(run), export(run, "hf")
    return run


@pytest.fixture
def tensors(run):
    return load_file(run.with_name("run-safetensors") / "model.safetensors")


@pytest.fixture
def gpt2(run, tmp_path):
    return shutil.copytree(run.with_name("run-hf"), tmp_path / "gpt2")


def write_foreign(folder, tensors, notes=None, **config):
    save_file(tensors, folder / "step_9.safetensors", notes)
    sidecar = {"global_step": 9, "model_config": FOREIGN_SIZES | FOREIGN_DESIGN | config}
    (folder / "step_9_metadata.json").write_text(json.dumps(sidecar), encoding="utf-8-sig")
    return folder / "step_9.safetensors"


def test_the_design_comes_from_the_sidecar_or_the_user(cli, run, tensors, tmp_path):
    wrapped = {f"module._orig_mod.{name}": it for name, it in tensors.items()}
    file = write_foreign(tmp_path, wrapped | {"causal_mask": np.ones((12, 12), bool)})
    cli("import", "safetensors", file, "--out", tmp_path / "plain", "--tokenizer", "byte")
    assert_same_model(run, tmp_path / "plain")
    assert ssmjax.describe(tmp_path / "plain")["progress"]["part_steps"]["head"] == 9

    write_foreign(tmp_path, tensors, **dict.fromkeys(FOREIGN_DESIGN))
    options = ["--norm", "post", "--activation", "relu", "--norm-epsilon", "1e-3"]
    cli("import", "safetensors", tmp_path, "--out", tmp_path / "told", *options)
    told = ssmjax.load(tmp_path / "told")
    assert (told.model.norm, told.model.activation, told.tokenizer.name) == ("post", "relu", "ids:256")
    assert (told.model.norm_epsilon, told.window) == (1e-3, 12)


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"norm_first": None}, "Give --norm pre|post, or"),
        ({"activation": None}, "Give --activation gelu|gelu_tanh|relu, or"),
        ({"layer_norm_eps": None}, "Give --norm-epsilon NUMBER, or"),
        ({"scale_embeddings": True, "attn_dropout": 0.1}, "sets scale_embeddings in its model_config"),
    ],
)
def test_nothing_that_changes_the_logits_is_guessed(cli, tensors, tmp_path, config, remedy):
    file = write_foreign(tmp_path, tensors, **config)
    assert remedy in cli("import", "safetensors", file, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_and_a_shared_table_saved_once(tensors, tmp_path, kind):
    halves = {name: it.astype(kind) for name, it in tensors.items() if name != "token_emb.weight"}
    file = write_foreign(tmp_path, halves, {"token_emb.weight": "head.weight"})
    imported = ssmjax.load(ssmjax.import_safetensors(file, out=tmp_path / "run"))
    assert imported.model.tied
    assert imported.params["embedding"]["tokens"].dtype == np.float32
    np.testing.assert_array_equal(imported.params["embedding"]["tokens"], halves["head.weight"].astype(np.float32))


@pytest.mark.parametrize(
    ("config", "dropped", "message"),
    [
        ({}, "blocks.layers.1.linear2.bias", "lacks the tensor blocks.layers.1.linear2.bias"),
        ({"n_layers": 3}, None, "lacks the tensors blocks.layers.2.norm1.weight"),
        ({"n_layers": 1}, None, "holds the tensors blocks.layers.1."),
        ({"max_seq_len": 13}, None, "pos_emb.weight has the shape [12, 8], but the model needs [13, 8]"),
        ({"n_layers": 10**12}, None, "claims a depth of 1,000,000,000,000"),
        ({"dim": 10**15}, None, "claims a width"),
        ({"n_heads": 3}, None, "must divide the width"),
    ],
)
def test_sizes_that_do_not_fit_the_file_are_named(tensors, tmp_path, config, dropped, message):
    tensors.pop(dropped, None)
    with pytest.raises(ssmjax.UserError, match=re.escape(message)):
        ssmjax.import_safetensors(write_foreign(tmp_path, tensors, **config), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_missing_sidecar_and_a_pickle_are_refused(cli, gpt2, tensors, tmp_path):
    save_file(tensors, tmp_path / "alone.safetensors")
    out = ["--out", tmp_path / "run"]
    assert "Write alone.json" in cli("import", "safetensors", tmp_path, *out, status=2).err
    assert "import hf" in cli("import", "safetensors", gpt2, *out, status=2).err
    (gpt2 / "model.safetensors").rename(gpt2 / "pytorch_model.bin")
    assert "pickle" in cli("import", "hf", gpt2, *out, status=2).err
    assert "pickle" in cli("import", "safetensors", gpt2 / "pytorch_model.bin", *out, status=2).err


def test_an_hf_export_opens_as_it_is_and_imports_from_shards(cli, run, gpt2, tmp_path):
    assert_same_model(run, gpt2)
    tensors = load_file(gpt2 / "model.safetensors") | {"transformer.h.0.attn.bias": np.ones((1, 1, 12, 12), bool)}
    (gpt2 / "model.safetensors").unlink()
    places = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({name: it for name, it in tensors.items() if places[name] == shard}, gpt2 / shard)
    (gpt2 / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    cli("import", "hf", gpt2, "--out", tmp_path / "run")
    assert_same_model(run, tmp_path / "run")
    (gpt2 / "model-1.safetensors").unlink()
    assert "model-1.safetensors is missing" in cli("import", "hf", gpt2, "--out", tmp_path / "new", status=2).err


def test_a_vocabulary_and_merges_make_a_tokenizer(tmp_path):
    learned = SubwordTokenizer.learn(270, [story(500)])
    folder = export(make_run(tmp_path / "run", tokenizer=learned), "hf")
    for file in folder.glob("*tokenizer*"):
        file.unlink()
    learned._inner.model.save(str(folder))
    found = ssmjax.load(folder).tokenizer
    assert found.encode("the cat é\n").tolist() == learned.encode("the cat é\n").tolist()
    assert found.end_of_text == learned.end_of_text == 0


@pytest.mark.parametrize(
    "change", [{"model_type": "llama"}, {"activation_function": "silu"}, {"scale_attn_by_inverse_layer_idx": True}]
)
def test_what_our_gpt_lacks_is_refused(gpt2, tmp_path, change):
    edit_json(gpt2 / "config.json", **change)
    with pytest.raises(ssmjax.UserError, match=next(iter(change))):
        ssmjax.import_hf(gpt2, out=tmp_path / "run")


@pytest.mark.parametrize("model", [SMALL_GPT | {"norm": "post"}, SMALL_GPT | {"head_bias": True}, {"name": "dlm"}])
def test_what_gpt2_lacks_is_refused(tmp_path, model):
    with pytest.raises(ssmjax.UserError, match="cannot express"):
        export(make_run(tmp_path / "run", model), "hf")
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_flat_file_is_read_in_its_order_and_only_at_its_length(cli, tmp_path):
    block = {"attention_norm.gain": (8,), "qkv.weight": (8, 24), "attention_output.weight": (8, 8)}
    block |= {"mlp_norm.gain": (8,), "up.weight": (8, 32), "down.weight": (32, 8)}
    shapes = {"embedding.tokens": (30, 8), "embedding.positions": (12, 8)}
    shapes |= {f"block_{n}.{name}": shape for n in range(11) for name, shape in block.items()}
    chance = np.random.default_rng(0)
    weights = {name: chance.random(shape, np.float32) for name, shape in (shapes | {"head.norm.gain": (8,)}).items()}
    content, file = b"".join(weight.tobytes() for weight in weights.values()), tmp_path / "init.bin"
    sizes = {"depth": 11, "width": 8, "heads": 2, "context": 12, "vocabulary_size": 30}
    command = ["import", "flat", file, "--out", tmp_path / "run"]
    assignments = flags({f"model.{name}": size for name, size in sizes.items()})

    for wrong in (content[:-1], content + bytes(4)):
        file.write_bytes(wrong)
        said = cli(*command, *assignments, status=2).err
        assert all(piece in said for piece in ("init.bin", f"{len(wrong):,} bytes", f"take {len(content):,}"))
    assert "162,417,408" in cli(*command, status=2).err
    assert "Choose another --recipe" in cli(*command, "--recipe", "ssm-tiny", status=2).err
    file.write_bytes(content)
    headless = flags({f"model.{name}": size for name, size in sizes.items() if name != "heads"})
    assert "--set model.heads=N" in cli(*command, *headless, "--recipe", "gpt-nano", status=2).err
    assert "has 256 tokens" in cli(*command, *assignments, "--tokenizer", "byte", status=2).err
    cli(*command, *assignments)
    imported = ssmjax.load(tmp_path / "run")
    assert arrays.digest(imported.params) == arrays.digest(weights)
    assert imported.tokenizer.name == "ids:30"

"""GGUF exports in real llama.cpp, whose programs must be on PATH."""

import importlib
import json
import subprocess

import gguf
import numpy as np
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

import ssmjax
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from tests.convert.support import (
    LLAMA_3,
    MAMBA_OPTIONS,
    SMALL_GPT,
    SMALL_GRANITE,
    SMALL_LLAMA,
    SMALL_MAMBA,
    SMALL_QWEN2,
    SMALL_QWEN3,
    SMALL_QWEN3_5,
    export,
    logits,
    make_run,
    sentence_pieces,
    with_options,
)
from tests.support import SMALL, story

pytestmark = pytest.mark.peers

TEXT = "the cat's 12345 é\n\n  I'LL sat\\ 😀!\tx"
GPT4_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def word_pattern(rules):
    if rules.startswith("qwen"):
        return importlib.import_module(f"transformers.models.{rules}.tokenization_{rules}").PRETOKENIZE_REGEX
    return GPT4_WORDS


def llama(program, file, *arguments):
    done = subprocess.run([f"llama-{program}", "-m", file, *arguments], capture_output=True, timeout=120, input=b"")
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout.decode(errors="replace")


def assert_same_in_llama_cpp(run, tolerance=1e-4, dtype="f32"):
    (file,) = ssmjax.export(run, format="gguf", out=run.with_name(f"{dtype}.gguf"), dtype=dtype)
    folder = run.with_name(f"{dtype}-logits")
    ours = ssmjax.load(run).tokenizer
    exact = ["-t", "1", "-c", "256", "-ctk", "f32", "-ctv", "f32", "-fa", "off", "--no-escape"]
    llama("debug", file, "-p", TEXT, "--save-logits", "--logits-output-dir", folder, *exact)
    (ids,) = folder.glob("*-tokens.bin")
    tokens = ours.encode_prompt(TEXT)
    assert np.fromfile(ids, np.int32).tolist() == tokens.tolist()
    theirs = np.fromfile(str(ids).replace("-tokens.bin", ".bin"), np.float32)
    expected = logits(run, tokens[None])[0, -1, : ours.vocabulary_size]
    print(f"largest difference {np.abs(expected - theirs).max():.2e} in logits of up to {np.abs(theirs).max():.1f}")
    np.testing.assert_allclose(theirs, expected, atol=tolerance, rtol=0)
    return file


def assert_same_text(run, file):
    # llama-completion prints through its log, whose end it sometimes loses on a busy machine.
    text = llama("simple", file, "-n", "20", "the c")
    assert text.rstrip("\n") == ("the c" + ssmjax.load(run).sample("the c", max_tokens=20, temperature=0)).rstrip("\n")


def test_a_mamba2_trained_here_gives_the_same_logits_and_text(corpus, tmp_path):
    stage = {"name": "pretrain", "steps": 30, "optimizer": {"name": "adamw", "learning_rate": 0.02}}
    recipe = {"model": SMALL_MAMBA, "data": {"tokenizer": "byte"}, "stages": [stage]}
    run = ssmjax.train(recipe, data=corpus, out=tmp_path / "run", settings=SMALL).run
    assert_same_text(run, assert_same_in_llama_cpp(run))


def test_a_hybrid_small_trained_here_gives_the_same_logits_and_text(corpus, tmp_path):
    settings = SMALL | {"steps": 30, "model.context": 256, "data.tokenizer": "byte"}
    run = ssmjax.train("hybrid-small", data=corpus, out=tmp_path / "run", settings=settings).run
    assert_same_text(run, assert_same_in_llama_cpp(run))


FAMILIES = {
    "qwen2": with_options(SMALL_QWEN2, attention_head_size=0),
    "qwen3": SMALL_QWEN3,
    "qwen35": with_options(SMALL_QWEN3_5, key_size=0, rope_share=0.75) | {"depth": 5},
    "qwen35 without attention": SMALL_LLAMA | {"mixers": ["deltanet"], "mixer_options": {"head_size": 6}},
    "granitehybrid": with_options(SMALL_GRANITE, groups=2, state_size=5),
    "granitehybrid from a llama": SMALL_LLAMA
    | {
        "depth": 5,
        "mixers": ["attention", "mamba2", "mamba2", "attention", "mamba2"],
        "without_mlp": [],
        "mixer_options": LLAMA_3 | MAMBA_OPTIONS,
    },
    "granitehybrid without attention": SMALL_MAMBA | {"without_mlp": []},
    "granite": SMALL_LLAMA | {"logits_divisor": 2.0, "mixer_options": {"rope_share": 0.0}},
}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_family_gives_the_same_logits_and_text(name, tmp_path):
    # An untied head, since a random model with a tied one only repeats its last token.
    model = FAMILIES[name] | {"tied": False}
    run = make_run(tmp_path / "run", model, CharacterTokenizer.learn([TEXT]))
    file = assert_same_in_llama_cpp(run)
    assert gguf.GGUFReader(file).fields["general.architecture"].contents() == name.split()[0]
    if " " not in name:  # a variant decodes by the same steps as its family
        assert_same_text(run, file)


def test_a_mamba2_with_groups_characters_and_a_state_that_must_be_padded(tmp_path):
    options = MAMBA_OPTIONS | {"groups": 2, "state_size": 5}
    model = SMALL_MAMBA | {"tied": False, "vocabulary_size": 64, "mixer_options": options}
    assert_same_in_llama_cpp(make_run(tmp_path / "run", model, CharacterTokenizer.learn([TEXT])))


def test_a_llama(tmp_path):
    assert_same_in_llama_cpp(
        make_run(tmp_path / "run", SMALL_LLAMA, SubwordTokenizer.learn(300, [story(500), TEXT] * 2))
    )


def test_a_llama_with_grouped_queries_scaled_rope_and_a_start_token(tmp_path):
    tokenizer = sentence_pieces()
    tokenizer.prompt_start = (1,)
    model = SMALL_LLAMA | {"tied": False, "mixer_options": LLAMA_3}
    assert_same_in_llama_cpp(make_run(tmp_path / "run", model, tokenizer))


def test_a_gpt(tmp_path):
    model = SMALL_GPT | {"context": 64, "activation": "gelu_tanh"}
    # llama.cpp looks GELU up in a table of float16.
    assert_same_in_llama_cpp(make_run(tmp_path / "run", model, named_tokenizer("byte")), tolerance=1e-3)


def stored_tensors(file):
    return {it.name: (it.tensor_type.name, it.data.tobytes()) for it in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize(
    ("model", "dtypes"),
    [
        (SMALL_LLAMA | {"width": 32, "mlp_width": 64, "tied": False}, ["f16", "bf16", "q8_0"]),
        # These have tensors that stay in float32, whatever the type.
        (SMALL_MAMBA | {"width": 32, "mixer_options": MAMBA_OPTIONS | {"groups": 2}}, ["f16"]),
        (SMALL_GPT | {"width": 32, "mlp_width": 96, "context": 64, "activation": "gelu_tanh"}, ["q8_0"]),
    ],
    ids=["llama", "mamba2", "gpt2"],
)
def test_smaller_types_run_and_are_what_llama_quantize_makes(model, dtypes, tmp_path):
    run = make_run(tmp_path / "run", model)
    whole = export(run, "gguf")
    for dtype in dtypes:
        ours = assert_same_in_llama_cpp(run, {"f16": 3e-3, "bf16": 3e-2, "q8_0": 5e-2}[dtype], dtype)
        subprocess.run(["llama-quantize", whole, tmp_path / "theirs", dtype, "1"], check=True, capture_output=True)
        assert stored_tensors(ours) == stored_tensors(tmp_path / "theirs")


def test_rows_that_do_not_fill_blocks_of_q8_0_are_kept_in_f16(tmp_path):
    stored = stored_tensors(
        assert_same_in_llama_cpp(make_run(tmp_path / "run", SMALL_LLAMA | {"width": 32}), 5e-2, "q8_0")
    )
    assert [stored[f"blk.0.ffn_{name}.weight"][0] for name in ("norm", "up", "down")] == ["F32", "Q8_0", "F16"]


@pytest.mark.parametrize("rules", ["digits", "gpt-4", "llama 3", "qwen2", "qwen3_5"])
def test_other_ways_to_split_words_give_the_same_ids(rules, tmp_path):
    text = f"{TEXT} हिन्दी"  # with marks that no normalizer composes
    inner = Tokenizer(models.BPE(ignore_merges=rules == "llama 3"))
    first = (
        pre_tokenizers.Digits(True)
        if rules == "digits"
        else pre_tokenizers.Split(Regex(word_pattern(rules)), "isolated")
    )
    inner.pre_tokenizer = pre_tokenizers.Sequence([first, pre_tokenizers.ByteLevel(False, use_regex=rules == "digits")])
    inner.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    inner.train_from_iterator([text], trainers.BpeTrainer(special_tokens=["</s>"], initial_alphabet=alphabet))
    definition = json.loads(inner.to_str())
    del definition["model"]["merges"][-3:]  # so that ignore_merges matters
    tokenizer = SubwordTokenizer(rules, json.dumps(definition))
    file = export(make_run(tmp_path / "run", SMALL_LLAMA, tokenizer), "gguf")
    found = llama("tokenize", file, "-p", text, "--ids", "--no-escape", "--log-disable")
    assert json.loads(found) == tokenizer.encode(text).tolist()

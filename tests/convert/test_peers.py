"""Against real PyTorch and transformers. They are imported late, because the default suite runs without them."""

import json

import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.data.encoding import encoder_for
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.formats.text import cut_into_pieces
from ssmjax.inference.decoding import Filter, Penalties, choose
from ssmjax.settings.schema import DataSettings
from tests.convert.support import BIASED, FOREIGN_SIZES, SMALL_GPT, export, logits, make_run
from tests.support import SMALL, story

pytestmark = pytest.mark.peers

TOKENS = np.random.default_rng(0).integers(0, 256, (3, 12))


def stock_module(norm="pre", activation="gelu", norm_bias=False, linear_bias=False, head_bias=False, tied=True):
    from torch import nn

    bias = norm_bias or linear_bias
    options = {"activation": activation, "norm_first": norm == "pre", "bias": bias, "batch_first": True}
    module = nn.Module()
    module.token_emb, module.pos_emb = nn.Embedding(256, 8), nn.Embedding(12, 8)
    module.blocks = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 20, **options), 2, None, False)
    module.ln_f, module.head = nn.LayerNorm(8, bias=bias), nn.Linear(8, 256, bias=head_bias)
    if tied:
        module.head.weight = module.token_emb.weight
    return module.eval()


def stock_logits(module):
    import torch

    mask = torch.nn.Transformer.generate_square_subsequent_mask(12)
    x = module.token_emb(torch.tensor(TOKENS)) + module.pos_emb.weight
    return module.head(module.ln_f(module.blocks(x, mask))).detach().numpy()


def transformers_logits(model, tokens):
    import torch

    return model(torch.tensor(tokens)).logits.detach().numpy()


def assert_close(ours, theirs, rtol=0.0, atol=1e-4):
    print(f"largest difference {np.abs(ours - theirs).max():.2e} in logits of up to {np.abs(theirs).max():.1f}")
    np.testing.assert_allclose(ours, theirs, rtol=rtol, atol=atol)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_bias": True, "tied": False},
        {"linear_bias": True, "head_bias": True},
        BIASED | {"norm": "post", "activation": "relu", "tied": False},
    ],
)
def test_pytorch_loads_an_export_strictly(options, tmp_path):
    from safetensors.torch import load_file

    run, module = make_run(tmp_path / "run", SMALL_GPT | options), stock_module(**options)
    module.load_state_dict(load_file(export(run) / "model.safetensors"), strict=True)
    assert_close(logits(run, TOKENS), stock_logits(module))


@pytest.mark.parametrize("options", [{}, BIASED | {"norm": "post", "activation": "relu", "tied": False}])
def test_what_pytorch_saved_is_imported(options, tmp_path):
    import torch
    from safetensors.torch import save_model

    torch.manual_seed(0)
    module = stock_module(**options)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    save_model(module, tmp_path / "weights.safetensors")
    (tmp_path / "weights.json").write_text(json.dumps({"model_config": FOREIGN_SIZES}))
    chosen = {"norm": options.get("norm", "pre"), "activation": options.get("activation", "gelu"), "norm_epsilon": 1e-5}
    run = ssmjax.import_safetensors(tmp_path, out=tmp_path / "run", **chosen)
    assert_close(logits(run, TOKENS), stock_logits(module))


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({}, "byte"),
        ({"norm_bias": True, "tied": False, "activation": "relu"}, "char"),
        (BIASED | {"activation": "gelu_tanh", "norm_epsilon": 1e-3}, "bpe"),
    ],
)
def test_transformers_loads_an_hf_export(options, kind, tmp_path):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = "the cat , sat\n\té ¡ 😀\x7f "
    learned = {"char": CharacterTokenizer.learn([text]), "bpe": SubwordTokenizer.learn(270, [story(500)])}
    tokenizer = learned.get(kind) or named_tokenizer(kind)
    run = make_run(tmp_path / "run", SMALL_GPT | options | {"vocabulary_size": 272}, tokenizer)
    folder = export(run, "hf")
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(logits(run, TOKENS), transformers_logits(model, TOKENS))
    theirs = AutoTokenizer.from_pretrained(folder)
    assert theirs(text).input_ids == tokenizer.encode(text).tolist()
    assert theirs.decode(theirs(text).input_ids) == text
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.vocabulary_size, tokenizer.end_of_text)
    if kind == "char":
        with pytest.raises(Exception, match="not found in the vocabulary"):
            theirs("the ß")

    model.save_pretrained(tmp_path / "saved", max_shard_size="5KB")
    again = ssmjax.import_hf(tmp_path / "saved", out=tmp_path / "again")
    assert_close(logits(again, TOKENS), transformers_logits(model, TOKENS))


def test_gpt2_from_the_hub():
    tokenizer = named_tokenizer("openai-community/gpt2")
    assert tokenizer.encode("Hello world").tolist() == [15496, 995]
    assert (tokenizer.vocabulary_size, tokenizer.end_of_text) == (50257, 50256)
    long = ("The café's cat sat on the mat 🙂, and the other cat sat too.\n" * 20 + "\n\n    indented  text\n") * 150
    blocks = encoder_for(tokenizer, DataSettings()).encode(cut_into_pieces([long]))
    np.testing.assert_array_equal(np.concatenate([*blocks]), tokenizer.encode(long))


@pytest.mark.parametrize(
    ("penalty", "temperature", "top_k", "top_p", "min_p"),
    [(1.7, 1.0, 50, 1.0, 0.0), (1.0, 1.5, 50, 1.0, 0.2), (1.3, 0.7, 20, 0.9, 0.1), (0.6, 2.0, 30, 0.7, 0.3)],
)
def test_tokens_are_drawn_from_the_distribution_that_transformers_gives(penalty, temperature, top_k, top_p, min_p):
    import torch
    import transformers

    chance, rows = np.random.default_rng(0), 5000
    scores, text = 2 * chance.standard_normal((1, 50), np.float32), chance.integers(0, 50, (1, 30))
    steps = [
        transformers.RepetitionPenaltyLogitsProcessor(penalty),
        transformers.TemperatureLogitsWarper(temperature),
        transformers.TopKLogitsWarper(top_k),
        transformers.TopPLogitsWarper(top_p),
        transformers.MinPLogitsWarper(min_p),
    ]
    theirs = transformers.LogitsProcessorList(steps)(torch.tensor(text), torch.tensor(scores)).softmax(-1)[0]
    seen = np.tile(np.isin(np.arange(50), text), (rows, 1))
    chosen = choose(
        np.tile(scores, (rows, 1)),
        (np.arange(rows) + 0.5) / rows,
        np.full(rows, temperature),
        Filter(np.full(rows, top_k), np.full(rows, top_p)),
        Penalties(np.full(rows, penalty), np.full(rows, min_p), seen),
    )
    np.testing.assert_allclose(np.bincount(chosen, minlength=50) / rows, theirs.numpy(), atol=2 / rows)


def test_the_real_gpt2_gives_the_same_logits_text_and_branch_scores_and_is_fine_tuned(cli, corpus, tmp_path):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, prompt, run = "openai-community/gpt2", "The capital of France, as every child knows, is", tmp_path / "run"
    cli("import", "hf", name, "--out", run)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
    inputs = tokenizer(prompt, return_tensors="pt")
    # Its logits pass 100 in size, where one step of a float32 is already 8e-6.
    assert_close(logits(run, inputs.input_ids.numpy()), transformers_logits(model, inputs.input_ids.numpy()), 1e-5)
    theirs = tokenizer.decode(model.generate(**inputs, max_new_tokens=30, do_sample=False)[0])
    assert cli("sample", run, "--prompt", prompt, "--max-tokens", 30, "--temperature", 0).out == theirs + "\n"
    penalised = tokenizer.decode(model.generate(**inputs, max_new_tokens=40, repetition_penalty=1.3)[0])
    assert not penalised.startswith(theirs)
    assert prompt + ssmjax.load(run).sample(prompt, max_tokens=40, temperature=0, repetition_penalty=1.3) == penalised

    rows = [
        {"context": prompt, "choices": [" Paris", " a city on the Seine", " Lyon."]},
        {"context": "A", "choices": ["!", " b"]},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for row, decided in zip(rows, ssmjax.decide(run, data=tmp_path / "rows.jsonl")["rows"], strict=True):
        context, expected = tokenizer(row["context"]).input_ids, []
        for ids in tokenizer(row["choices"]).input_ids:
            loss = model(torch.tensor([context + ids]), labels=torch.tensor([[-100] * len(context) + ids])).loss
            expected.append(-loss.item() * len(ids))
        np.testing.assert_allclose(decided["scores"], expected, rtol=1e-5, atol=1e-4)

    settings = SMALL | {"steps": 2, "batch_size": 1, "train": ["block_11"]}
    tuned = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "tuned", init_from=run, settings=settings).run
    before, after = ssmjax.load(run).params, ssmjax.load(tuned).params
    assert [part for part in before if arrays.digest(before[part]) != arrays.digest(after[part])] == ["block_11"]

"""An export computes what its run does, or is refused."""

import dataclasses
import json

import pytest
import tokenizers

import ssmjax
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.models.gpt import GPT
from ssmjax.settings import plugins
from ssmjax.settings.schema import DataSettings, ServeSettings, StageSettings
from tests.convert.support import SMALL_GPT, SMALL_LLAMA, export, make_run, sentence_pieces

SUBCLASSES = """
from dataclasses import dataclass

from ssmjax.models.dlm.model import DLM


@dataclass(frozen=True, kw_only=True)
class Sharper(DLM):
    ratio: str = "3/2"

    def logits(self, params, features):
        return 1.5 * super().logits(params, features)
"""
SMALL_DLM = {"name": "dlm", "width": 8, "rank": 2}


@pytest.fixture
def sharper(tmp_path):
    (tmp_path / "own.py").write_text(SUBCLASSES)
    model = SMALL_DLM | {"name": f"{tmp_path}/own.py:Sharper"}
    plugins.trust({"model": model})
    return model


@pytest.mark.parametrize("format", ["nx", "hf", "gguf"])
def test_a_subclass_is_refused_where_its_code_cannot_go(sharper, tmp_path, format):
    with pytest.raises(ssmjax.UserError, match=r"Sharper.*--format safetensors"):
        export(make_run(tmp_path / "run", sharper), format)
    assert not (tmp_path / f"run-{format}").exists()


def test_a_slash_in_a_models_setting_is_kept_and_a_path_is_refused(sharper, tmp_path):
    model = ssmjax.load(export(make_run(tmp_path / "run", sharper))).model
    assert (type(model).__name__, model.ratio) == ("Sharper", "3/2")
    with pytest.raises(ssmjax.UserError, match=r"model\.ratio holds a path"):
        export(make_run(tmp_path / "other", sharper | {"ratio": str(tmp_path / "own.py")}))


def test_a_class_that_was_swapped_in_memory_is_refused(tmp_path):
    class Changed(GPT):
        pass

    trained = ssmjax.load(make_run(tmp_path / "run"))
    changed = dataclasses.replace(trained, model=Changed(**dataclasses.asdict(trained.model)))
    with pytest.raises(ssmjax.UserError, match="Changed, is not the gpt"):
        ssmjax.export(changed, format="safetensors", out=tmp_path / "out")


def test_the_notebook_gets_no_ids_that_it_would_take_for_character_codes(tmp_path):
    with pytest.raises(ssmjax.UserError, match="cannot hold the tokenizer char"):
        export(make_run(tmp_path / "run", SMALL_DLM, CharacterTokenizer("abc")), "nx")


def test_llama_cpp_gets_neither_exact_gelu_nor_more_end_tokens_than_it_holds(tmp_path):
    with pytest.raises(ssmjax.UserError, match=r"model\.activation=gelu_tanh"):
        export(make_run(tmp_path / "gelu", SMALL_GPT), "gguf")
    tokenizer = sentence_pieces()
    tokenizer.other_endings = (3, 4, 5)
    with pytest.raises(ssmjax.UserError, match="has 4 end tokens"):
        export(make_run(tmp_path / "endings", SMALL_LLAMA, tokenizer), "gguf")


@pytest.mark.parametrize("name", ["char", "ascii", "byte"])
def test_an_hf_tokenizer_gives_the_runs_ids_or_refuses_the_text(name, tmp_path):
    ours = CharacterTokenizer("\nabé") if name == "char" else named_tokenizer(name)
    folder = export(make_run(tmp_path / "run", tokenizer=ours), "hf")
    theirs = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    text = "\ufeffa\r\nb\r" + ("" if name == "ascii" else "e\u0301")
    assert theirs.encode(text).ids == ours.encode(text).tolist()
    if name != "byte":
        with pytest.raises(Exception, match=r"a character of this text.* not found in the vocabulary"):
            theirs.encode("aßb")


@pytest.mark.parametrize("text", ["Q: {question}\nA (yes/no): {answer}", "{a}\\{b}", "/tmp/{name}", "<s>{a}</s>"])
def test_only_paths_are_cut(text, tmp_path):
    trained, private = ssmjax.load(make_run(tmp_path / "run")), str(tmp_path / "my texts" / "a.jsonl")
    data = DataSettings(paths=(private, "secret/b.jsonl"), field=text, add_tokens=(text,))
    objective = {"name": "next_token", "template": "{a} and/or {b}", "table": private}
    stage = StageSettings("pretrain", objective, paths=(private,), batch_starts="secret/starts.bin")
    settings = dataclasses.replace(trained.settings, data=data, stages=(stage,), serve=ServeSettings("workstation"))
    ssmjax.export(dataclasses.replace(trained, settings=settings), format="safetensors", out=tmp_path / "out")
    stored = json.loads((tmp_path / "out/model.json").read_text())["checkpoint_config"]
    data, (stage,) = stored["data"], stored["stages"]
    assert (data["field"], data["add_tokens"]) == (text, [text])
    assert (data["paths"], stage["paths"], stage["batch_starts"]) == (["a.jsonl", "b.jsonl"], ["a.jsonl"], "starts.bin")
    assert stage["objective"] == objective | {"table": "a.jsonl"}
    assert stored["serve"]["host"] == "127.0.0.1"

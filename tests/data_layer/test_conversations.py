"""Conversations as running text, in the model's own chat format."""

import json
from pathlib import Path
from random import Random

import pytest

from ssmjax import UserError
from ssmjax.data.chat import taught_by, with_chat_format
from ssmjax.data.corpus import load_corpus, prepare_to_score
from ssmjax.data.mixture import load_mixture
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.template import ChatTemplate
from ssmjax.reporting import Reporter
from ssmjax.runs import upgrading
from ssmjax.settings.schema import DataSettings
from tests.chat_families import FAMILIES, TOOLS, chat_tokenizer, definition, random_record

END = "<|endoftext|>"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def tokenizer():
    return with_chat_format(named_tokenizer("byte"))


def write(name, *records):
    Path(name).write_text("".join(json.dumps(it) + "\n" for it in records), "utf-8")
    return name


def exchange(question="Hi", reply="Yes."):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


def written(question="Hi", reply="Yes."):
    return f"<|user|>{question}<|assistant|>{reply}{END}"


def load(tokenizer, *paths, **settings):
    return load_corpus(DataSettings(paths, **{"validation_fraction": 0} | settings), Reporter(), tokenizer)


def text_of(tokenizer, *paths, **settings):
    return tokenizer.decode(load(tokenizer, *paths, **settings).train)


@pytest.mark.parametrize("special_tokens", ["text", "tokens"])
def test_every_layout_gets_the_ids_that_chat_trains_on(tokenizer, special_tokens):
    call = {"role": "assistant", "reasoning": "Hm.", "tool_calls": [{"name": "count", "arguments": {"shelf": 3}}]}
    records = [
        exchange(f"<|assistant|>\n{END}\nCafé"),
        exchange("a long question " * 5000),
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yes."}]},
        {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief."},
        {"prompt": "Hi", "completion": "Yes."},
        {"messages": [{"role": "user", "content": "Count."}, call], "tools": TOOLS},
    ]
    corpus = load(tokenizer, write("chats.jsonl", *records), special_tokens=special_tokens)
    assert corpus.train.tolist() == [token for it in records for token in taught_by(it, tokenizer)[0].ids]
    assert corpus.train.tolist().count(tokenizer.token_id("<|assistant|>")) == len(records)
    assert not corpus.warnings


def test_text_beside_conversations_stays_text(tokenizer):
    Path("data").mkdir()
    Path("data/a.txt").write_text("A story.")
    write("data/b.jsonl", {"text": "One."}, exchange(), exchange() | {"text": "Two."})
    assert text_of(tokenizer, "data") == f"A story.{END}One.{END}{written()}Two.{END}"


def test_a_mixture_and_its_validation_files(tokenizer):
    paths = write("a.jsonl", exchange()), write("b.jsonl", {"text": "One."})
    held_out = write("c.jsonl", exchange("Oh")), write("d.jsonl", {"text": "Two."})
    sources = load_mixture(DataSettings(paths, held_out, weights=(1, 1)), Reporter(), tokenizer)
    found = [tokenizer.decode(ids) for it in sources for ids in (it.corpus.train, it.corpus.validation)]
    assert found == [written(), written("Oh"), f"One.{END}", f"Two.{END}"]


def test_markers_count_for_no_bytes_in_a_score(tokenizer):
    corpus = prepare_to_score(DataSettings((write("a.jsonl", exchange("é")),)), Reporter(), tokenizer).corpus
    assert tokenizer.decode(corpus.train) == written("é")
    assert corpus.bytes_from(1) == len("éYes.".encode())


@pytest.mark.parametrize(("count", "held_out"), [(3, 0), (40, 4)])
def test_whole_conversations_are_held_out_as_their_transcripts_are(tokenizer, count, held_out):
    questions = [f"Question {number}?" for number in range(count)]
    path = write("a.jsonl", *map(exchange, questions))
    corpus = load(tokenizer, path, validation_fraction=0.1)
    transcripts = tokenizer.decode(
        load(tokenizer, path, validation_fraction=0.1, conversations="transcript").validation
    )
    chosen = [it for it in questions if it in transcripts]
    assert len(chosen) == held_out
    assert tokenizer.decode(corpus.validation) == "".join(map(written, chosen))
    assert tokenizer.decode(corpus.train) == "".join(written(it) for it in questions if it not in chosen)


def test_the_cache_tells_templates_apart(tokenizer):
    path = write("a.jsonl", exchange())
    transcript = f"User: Hi\n\nAssistant: Yes.{END}"
    assert text_of(tokenizer, path, conversations="transcript") == transcript
    assert text_of(tokenizer, path) == written()
    tokenizer.chat_template = ChatTemplate("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    assert text_of(tokenizer, path) == f"[Hi][Yes.]{END}"
    tokenizer.chat_template = None
    assert text_of(tokenizer, path) == transcript
    with pytest.raises(UserError, match=r"a.jsonl, line 1 .* no chat template.*data.conversations=transcript"):
        load(tokenizer, path, conversations="template")


def test_a_chosen_field_and_a_stored_run_keep_their_transcripts(tokenizer):
    path = write("a.jsonl", exchange())
    stored = upgrading.settings({"data": {}})["data"]
    assert text_of(tokenizer, path, field="messages").startswith("User: Hi")
    assert text_of(tokenizer, path, **stored).startswith("User: Hi")


def test_what_a_template_refuses_or_drops_is_told(tokenizer):
    text = "{{ raise_exception('No') if messages[0].content == 'Bad' }}{{ messages[1].content }}"
    tokenizer.chat_template = ChatTemplate(text)
    corpus = load(tokenizer, write("a.jsonl", exchange("Bad"), exchange() | {"tools": TOOLS}, exchange("Bad")))
    assert tokenizer.decode(corpus.train) == f"Yes.{END}"
    refused, abridged = corpus.warnings
    assert "refuses the turns of 2" in refused and "reasoning out of 1" in abridged


def test_an_unknown_role_is_named_with_its_line(tokenizer):
    path = write("a.jsonl", exchange(), {"messages": [{"role": "narrator", "content": "Once"}]})
    with pytest.raises(UserError, match=r"line 2: the role 'narrator'.*data.roles"):
        load(tokenizer, path)
    assert text_of(tokenizer, path, roles={"narrator": "user"}) == f"{written()}<|user|>Once{END}"


def assert_as_transformers(ours, theirs, features=()):
    random = Random(0)
    records = [random_record(random, features) for _ in range(20)]
    expected = []
    for record in records:
        ids = theirs.apply_chat_template(record["messages"], tools=record["tools"], return_dict=False)
        is_ended = theirs.decode(ids).rstrip().endswith(theirs.eos_token)
        expected += ids if is_ended else [*ids, theirs.eos_token_id]
    assert load(ours, write("a.jsonl", *records)).train.tolist() == expected


@pytest.mark.peers
@pytest.mark.parametrize("name", FAMILIES)
def test_the_ids_are_those_of_transformers(name):
    from tokenizers import Tokenizer
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[name]
    inner = Tokenizer.from_str(definition(family.has_pieces, True))
    options = {"bos_token": "<s>", "eos_token": family.end, "chat_template": family.template}
    theirs = PreTrainedTokenizerFast(tokenizer_object=inner, **options)
    assert_as_transformers(chat_tokenizer(family.template, family.end, family.has_pieces), theirs, family.features)


@pytest.mark.peers
def test_so_are_those_of_a_published_model():
    from transformers import PreTrainedTokenizerFast

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ours = named_tokenizer(name)
    theirs = PreTrainedTokenizerFast.from_pretrained(name)  # AutoTokenizer drops the file's rule for digits
    ours.chat_template = ChatTemplate(theirs.chat_template)
    ours.end_of_text = theirs.eos_token_id
    assert_as_transformers(ours, theirs)

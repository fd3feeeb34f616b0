"""Text is encoded in pieces. The library, given the whole text at once, says what must come of that."""

import random

import numpy as np
import pytest
import tokenizers

from ssmjax import Reporter
from ssmjax.data import encoding
from ssmjax.data.corpus import load_corpus
from ssmjax.data.tokenizers import bulk
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.formats import text as reader
from ssmjax.hardware import heap
from ssmjax.settings.schema import DataSettings
from tests.tokenizer_kinds import KINDS, sentence_pieces, word_pieces

WORDS = {
    "prose": ["The ", "cat ", "sat", "café ", ", ", ".\n", "\n\n", "    ", "1234567 ", "unheard-of "],
    "no spaces": ["乌鸦", "藏起了", "地图", "。\n", "山羊"],
    "one line": ["gatt", "aca", "cc", "tag", "."],
}


def load(folder, text, definition, **settings):
    (folder / "text.txt").write_text(text)
    (folder / "tokenizer.json").write_text(definition)
    return load_corpus(DataSettings((str(folder / "text.txt"),), tokenizer=str(folder), **settings), Reporter())


@pytest.mark.parametrize("style", WORDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_long_file_gives_the_ids_and_bytes_of_the_whole(kind, style, tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "PIECE_CHARACTERS", 1024)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 3000)
    text = "".join(random.Random(0).choices(WORDS[style], k=8000))
    definition = kind(text[:2000])
    corpus = load(tmp_path, text, definition, validation_limit=700)
    whole = tokenizers.Tokenizer.from_str(definition).encode(text)
    ending = [] if corpus.tokenizer.end_of_text is None else [corpus.tokenizer.end_of_text]
    assert np.concatenate([corpus.train, corpus.validation]).tolist() == whole.ids + ending
    assert corpus.bytes_from(0) == len(text.encode())
    scored = text[whole.offsets[len(corpus.train)][1] :]
    # The library's offsets round a token that is part of a character up to the whole one.
    assert 0 <= corpus.bytes_from(len(corpus.train) + 1) - len(scored.encode()) <= 2 * (kind.__name__ == "byte_level")


@pytest.mark.parametrize("kind", [sentence_pieces, word_pieces])
def test_text_that_becomes_the_unknown_token_gets_a_warning(kind, tmp_path, caplog):
    assert load(tmp_path, "the cat sat " * 50, kind("the cat sat")).reading.unknown_tokens == 0
    assert "unknown" not in caplog.text
    assert load(tmp_path, "кот сидел " * 50, kind("the cat sat")).reading.unknown_tokens == 100
    assert "% of the tokens are the unknown token" in caplog.text


def test_text_that_is_dropped_gets_a_warning(tmp_path, caplog):
    narrow = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    narrow.decoder = tokenizers.decoders.Fuse()
    load(tmp_path, "abzz" * 50, narrow.to_str())
    assert "spell only 50%" in caplog.text


def test_the_size_of_a_batch_changes_no_token(monkeypatch):
    def ids():
        encoder = encoding.encoder_for(tokenizer, DataSettings(special_tokens="tokens"))
        return np.concatenate(list(encoder.encode(["the cat<|endoftext|>", "", "sat", ""] * 3))).tolist()

    tokenizer = SubwordTokenizer.learn(260, ["the cat sat"])
    whole = ids()
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 1)
    assert ids() == whole and whole.count(tokenizer.end_of_text) == 6


@pytest.mark.slow
@pytest.mark.parametrize("reads_specials", [False, True])
@pytest.mark.parametrize(
    "added, before, by_words",
    [
        ({}, None, True),
        ({"lstrip": True}, None, True),
        ({"single_word": True}, None, True),
        ({"rstrip": True}, None, False),
        (None, None, False),
        ({}, tokenizers.pre_tokenizers.Digits(individual_digits=True), True),
        ({}, tokenizers.pre_tokenizers.Digits(individual_digits=False), True),
        ({}, tokenizers.pre_tokenizers.Split("b a", "isolated"), False),
    ],
)
def test_remembered_words_give_the_ids_of_the_library(added, before, by_words, reads_specials, monkeypatch):
    monkeypatch.setattr(bulk, "_MOST_REMEMBERED", 2000)
    spaces = [chr(code) for code in range(0x3001) if chr(code).isspace()] + ["\u180e", "\u200b"]
    parts = [*spaces, *" " * 20, *"\n" * 5, *["ab", "'s", "'", "12", "?!", "é", "<|endoftext|>", "<b>"] * 4]
    draw = random.Random(0)
    texts = ["".join(draw.choices(parts, k=draw.randrange(40))) for _ in range(1000)]
    # Learned with no splitting, so that it has tokens that run over any wrong cut.
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    inner.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=3000, show_progress=False))
    split = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.pre_tokenizer = split if before is None else tokenizers.pre_tokenizers.Sequence([before, split])
    inner.add_special_tokens(["<|endoftext|>"])
    inner.add_tokens(["ab ab" if added is None else tokenizers.AddedToken("<b>", **added)])
    tokenizer = SubwordTokenizer("made", inner.to_str())
    encoder = bulk.BulkEncoder(tokenizer, reads_specials)
    found = [ids.tolist() for start in range(0, 1000, 100) for ids in encoder(texts[start : start + 100])]
    assert found == tokenizer.encode_each(texts, reads_specials)
    assert bool(encoder._known) == by_words


def test_another_process_learns_and_encodes_as_this_one_does(tmp_path, monkeypatch):
    (tmp_path / "text.txt").write_text("".join(random.Random(0).choices([*WORDS["prose"], "a<|endoftext|>"], k=3000)))
    monkeypatch.setattr(heap, "_LEAST_CHARACTERS", 0)
    made = []
    for is_tuned in (False, True):
        monkeypatch.setattr(heap, "_is_tuned", is_tuned)
        monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / str(is_tuned)))
        corpus = load_corpus(DataSettings((str(tmp_path / "text.txt"),), tokenizer="bpe:300"), Reporter())
        made.append((corpus.tokenizer.fingerprint, corpus.train_hash, corpus.validation_hash))
    assert made[0] == made[1]
    assert corpus.tokenizer.end_of_text not in corpus.train

import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import ssmjax
from ssmjax.data.builtin import builtin_text
from ssmjax.data.corpus import load_corpus, prepare
from ssmjax.data.tokenizers import named_tokenizer, subword
from ssmjax.data.tokenizers.simple import CharacterTokenizer
from ssmjax.errors import UserError
from ssmjax.formats import nx
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

NX = Path(__file__).parents[1] / "data/nx"
BYTE = named_tokenizer("byte")


class Recorder(Reporter):
    def __init__(self):
        self.warnings, self.progress = [], {}

    def warn(self, message):
        self.warnings.append(message)

    @contextmanager
    def task(self, description, total, done=0):
        steps = self.progress[description] = []
        yield lambda amount, status="": steps.append(amount)


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path / "cache"))


def write(name, content):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def load(*paths, given=None, **settings):
    reporter = Recorder()
    return load_corpus(DataSettings(paths=paths, **settings), reporter, given), reporter


def all_ids(corpus):
    return np.concatenate([corpus.train, corpus.validation])


def prose(length, seed=0, alphabet=b"etaoinshr  \n"):
    return np.random.default_rng(seed).choice(np.frombuffer(alphabet, np.uint8), length).tobytes().decode()


def start(setup="", **environment):
    """Load a.txt in another process, which prints the hash of the training ids."""
    script = f"""
import contextlib, os, pathlib, resource, signal
from ssmjax.settings.schema import DataSettings
from ssmjax.data.corpus import load_corpus
from ssmjax.reporting import Reporter
{setup}
print(load_corpus(DataSettings(paths=("a.txt",)), Reporter()).train_hash)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | environment
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.Popen([sys.executable, "-c", script], env=environment, text=True, **pipes)


def output(process):
    return process.communicate(timeout=60)[0].strip()


def test_char_splits_as_nanogpt_does():
    text = prose(1_115_394)
    corpus, reporter = load(write("a.txt", text), tokenizer="char")
    assert (len(corpus.train), len(corpus.validation)) == (1_003_854, 111_540)
    assert corpus.tokenizer.decode(range(corpus.tokenizer.vocabulary_size)) == "".join(sorted(set(text)))
    assert corpus.tokenizer.decode(all_ids(corpus)) == text
    assert isinstance(corpus.train, np.memmap) and not reporter.warnings


def test_the_split_can_be_capped_dropped_or_replaced():
    write("a.txt", prose(1000))
    assert len(load("a.txt", validation_limit=7)[0].validation) == 7
    assert len(load("a.txt", validation_fraction=0)[0].train) == 1000
    corpus, _ = load("a.txt", validation_paths=(write("b.txt", "Quiz"),), tokenizer="char")
    assert (len(corpus.train), corpus.tokenizer.decode(corpus.validation)) == (1000, "Quiz")


def test_the_built_in_text_repeats_no_paragraph():
    corpus, reporter = load()
    paragraphs = corpus.tokenizer.decode(all_ids(corpus)).split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000
    assert not reporter.warnings


def test_cafe_with_crlf_under_an_ascii_locale():
    write("a.txt", "café\r\n" * 10)
    process = start(LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert output(process) == hashlib.sha256(("café\n" * 9).encode()).hexdigest()


@pytest.mark.parametrize(
    ("tokenizer", "expected"),
    [("byte", "one\ntwo\n\ufffd\nend"), ("char", "one\ntwo\n\ufffd\nend"), ("bpe:257", "one|two\n|\ufffd|end|")],
)
def test_documents_are_kept_apart(tokenizer, expected):
    write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in ("one", "", "two\r\n", "\ud83d")))
    corpus, _ = load("a.jsonl", write("b.txt", "end"), tokenizer=tokenizer, validation_fraction=0)
    assert corpus.tokenizer.decode(all_ids(corpus)).replace(subword.END_OF_TEXT, "|") == expected


@pytest.mark.parametrize("tokenizer", ["byte", "char", "bpe"])
def test_data_without_a_token_is_refused(tokenizer):
    with pytest.raises(UserError, match=r"a\.jsonl gave no tokens"):
        load(write("a.jsonl", '{"text": ""}'), tokenizer=tokenizer)


def test_id_70000_stays_intact_and_hashes_ignore_the_files_form():
    ids = np.arange(69_901, 70_001)
    ids.astype("<u4").tofile("a.u32")
    np.save("b.npy", np.asfortranarray(ids.reshape(4, 25).astype(">i8")))
    first, second = (load(name, tokenizer="ids:70001")[0] for name in ("a.u32", "b.npy"))
    np.testing.assert_array_equal(all_ids(first), ids)
    assert (first.train_hash, first.validation_hash) == (second.train_hash, second.validation_hash)


@pytest.mark.parametrize("last", [128, -1])
def test_an_id_out_of_range_at_the_very_end_is_reported(last):
    np.save("a.npy", np.append(np.zeros(5_000_000, np.int16), np.int16(last)))
    with pytest.raises(UserError, match=f"a.npy has id {last} at position 5,000,000"):
        load("a.npy", tokenizer="ascii")


def test_a_curly_quote_at_the_very_end_is_respelt_and_the_cache_keeps_the_warnings():
    for name, built in [("a.txt", True), ("moved.txt", False)]:
        corpus, reporter = load(write(name, prose(99) + "”"), tokenizer="ascii")
        assert corpus.validation[-1] == ord('"')
        assert "1 of 100 characters" in reporter.warnings[0]
        assert ("Tokenizing" in reporter.progress) == built


def test_a_nanogpt_folder():
    os.mkdir("set")
    np.arange(65, dtype="<u2").tofile("set/train.bin")
    np.array([5, 6], "<u2").tofile("set/val.bin")
    write("set/input.txt", "ignored")
    write("set/meta.pkl", "never opened")
    corpus, _ = load("set", tokenizer="ids:65")
    assert (corpus.train.tolist(), corpus.validation.tolist()) == (list(range(65)), [5, 6])
    for default in ("byte", "ascii"):
        with pytest.raises(UserError, match=r"train\.bin holds ids that are not the bytes.*--tokenizer.*ids:65"):
            load("set", tokenizer=default)
    assert load("set", strict=False)[0].train.tolist() == list(range(65))
    np.array(list(b"bytes, stored wide"), "<u2").tofile("set/train.bin")
    np.array(list(b"more"), "<u2").tofile("set/val.bin")
    assert BYTE.decode(load("set")[0].train) == "bytes, stored wide"
    with pytest.raises(UserError, match=r"original text.*ids:N"):
        load("set", tokenizer="char")


@pytest.mark.parametrize("name", ["scalar_valve/dataset.bin", "as_saved/dataset_u8.bin"])
def test_an_nx_dataset(name):
    shutil.copy(NX / name, "dataset")
    corpus, _ = load("dataset", tokenizer="ascii", validation_fraction=0)
    np.testing.assert_array_equal(corpus.train, nx.read_dataset(NX / "scalar_valve/dataset.bin"))


def test_the_same_file_for_training_and_validation_is_reported():
    write("a.txt", prose(1000))
    with pytest.raises(UserError, match=r"a\.txt: named as both.*Leave --val-data out"):
        load("a.txt", validation_paths=("a.txt",))
    corpus, _ = load("a.txt", write("b.txt", "other"), validation_paths=(shutil.copy("a.txt", "c.txt"),))
    assert corpus.tokenizer.decode(corpus.train) == "other"


def test_a_validation_excerpt_of_the_training_text_is_reported():
    text = prose(100_000)
    write("b.txt", text[33_333:43_333] + prose(10_000, seed=1))
    assert "About 49% of the validation" in load(write("a.txt", text), validation_paths=("b.txt",))[1].warnings[0]


@pytest.mark.parametrize("tail", ["", " qqqqqqqqqqqqqqqq" * 500], ids=["even", "few tokens in a long tail"])
def test_bpe_never_learns_from_validation_text(tail, monkeypatch):
    samples = []
    monkeypatch.setattr(subword, "_break_long_runs", lambda texts: samples.append("".join(texts)) or texts)
    corpus, _ = load(write("a.txt", prose(5000) + tail), tokenizer="bpe:400")
    assert len(samples[-1]) > 4000 and corpus.tokenizer.decode(corpus.train).startswith(samples[-1])
    assert (len(samples) > 1) == bool(tail)


def test_bpe_on_one_long_line_sees_a_bounded_sample_and_shows_progress(monkeypatch):
    words, break_runs = [], subword._break_long_runs
    monkeypatch.setattr(subword, "SAMPLE_BYTES", 100_000)
    monkeypatch.setattr(subword, "_break_long_runs", lambda texts: words.extend(break_runs(texts)) or words)
    text = prose(2_200_000, alphabet=b"acgt")
    corpus, reporter = load(write("a.txt", text), tokenizer="bpe:270")
    assert 100_000 <= sum(map(len, words)) < 170_000 and max(map(len, words)) == 64
    assert corpus.tokenizer.byte_lengths()[all_ids(corpus)].sum() == len(text)
    assert len(reporter.progress["Tokenizing"]) > 2 and sum(reporter.progress["Tokenizing"]) == len(text)


def test_an_edit_that_keeps_size_and_time_rebuilds_the_cache():
    before, _ = load(write("a.txt", "the first text"))
    times = os.stat("a.txt")
    os.utime(write("a.txt", "the final text"), ns=(times.st_atime_ns, times.st_mtime_ns))
    after, _ = load("a.txt")
    assert after.tokenizer.decode(all_ids(after)) == "the final text"
    assert after.train_hash != before.train_hash


def test_a_tokenizer_of_equal_size_or_another_field_rebuilds_the_cache():
    write("a.jsonl", '{"text": "abb", "title": "ba"}')
    assert all_ids(load("a.jsonl", given=CharacterTokenizer("ab"))[0]).tolist() == [0, 1, 1]
    assert all_ids(load("a.jsonl", given=CharacterTokenizer("ba"))[0]).tolist() == [1, 0, 0]
    assert all_ids(load("a.jsonl", given=CharacterTokenizer("ba"), field="title")[0]).tolist() == [0, 1]


@pytest.mark.parametrize("name", ["char", "bpe:300"])
def test_a_learned_tokenizer_given_back_finds_the_same_tokens_with_or_without_the_cache(name):
    paths = write("a.txt", builtin_text()[:5000]), write("b.txt", "more")
    first, _ = load(*paths, tokenizer=name)
    assert "Tokenizing" not in load(*paths, given=first.tokenizer)[1].progress
    shutil.rmtree("cache")
    again, _ = load(*paths, given=first.tokenizer)
    assert (again.train_hash, again.validation_hash) == (first.train_hash, first.validation_hash)


@pytest.mark.parametrize("name", ["tokens.bin", "ssmjax_store.json", "ssmjax_tokenizer.json"])
@pytest.mark.parametrize("damage", [lambda old: b"", lambda old: old[::-1]], ids=["emptied", "garbled"])
def test_a_damaged_cache_entry_is_rebuilt(name, damage):
    _, folder, _ = prepare(DataSettings(paths=(write("a.txt", prose(500)),), tokenizer="char"), None, Reporter())
    write(folder / name, damage((folder / name).read_bytes()))
    corpus, _ = load("a.txt", tokenizer="char")
    assert corpus.tokenizer.decode(all_ids(corpus)) == prose(500)


def test_after_a_kill_midway_two_processes_at_once_get_whole_tokens():
    text = prose(3_000_000)
    write("a.txt", text)
    killed = start("""
def advance(amount):
    if any(file.stat().st_size for file in pathlib.Path("cache").rglob("tokens.bin")):
        os.kill(os.getpid(), signal.SIGKILL)
Reporter.task = lambda *arguments: contextlib.nullcontext(advance)
""")
    assert output(killed) == "" and killed.returncode == -signal.SIGKILL
    expected = hashlib.sha256(text[:2_700_000].encode()).hexdigest()
    assert [output(process) for process in (start(), start())] == [expected, expected]
    assert len(list(Path("cache").rglob("tokens.bin"))) == 1


def test_a_full_disk_is_reported_and_leaves_nothing_behind():
    write("a.txt", prose(50_000))
    last_line = output(start("resource.setrlimit(resource.RLIMIT_FSIZE, (9999, 9999))")).splitlines()[-1]
    assert "RunError: Cannot write tokens" in last_line and "SSMJAX_CACHE" in last_line
    assert not list(Path("cache").rglob("tokens.bin"))


def test_a_prepared_store_moves_and_keeps_its_tokenizer_and_split():
    settings = DataSettings(paths=(write("a.txt", prose(1000)),), tokenizer="char", validation_fraction=0.25)
    made, *_ = prepare(settings, Path("store"), Reporter())
    os.remove("a.txt")
    os.rename("store", "moved")
    opened, _ = load("moved")
    assert (opened.tokenizer.decode(opened.validation), opened.train_hash) == (prose(1000)[750:], made.train_hash)
    assert load("moved", given=made.tokenizer)[0].train_hash == made.train_hash
    assert "keeps its tokenizer" in load("moved", tokenizer="ascii")[1].warnings[0]
    with pytest.raises(UserError, match="another tokenizer"):
        load("moved", given=BYTE)
    with pytest.raises(UserError, match="only --data"):
        load("moved", write("b.txt", "more"))
    os.truncate("moved/tokens.bin", 900)
    with pytest.raises(UserError, match="damaged"):
        load("moved")


def test_prepare_never_replaces_another_store():
    def into(out, path, **settings):
        return prepare(DataSettings(paths=(path,), validation_fraction=0, **settings), Path(out), Reporter())

    os.mkdir("store")
    write("store/.DS_Store", "")
    with pytest.raises(UserError, match="not valid JSON"):
        into("store", write("bad.jsonl", "{"))
    into("store", write("a.txt", "old"))
    os.truncate("store/tokens.bin", 1)
    into("store", "a.txt")  # the same data mends it
    shutil.copytree(NX.parent / "store_format_1", "older")
    for out, path, tokenizer in [
        ("store", write("b.txt", "new"), "byte"),
        ("store", "a.txt", "char"),
        ("older", "a.txt", "byte"),
    ]:
        with pytest.raises(UserError, match="holds another token store"):
            into(out, path, tokenizer=tokenizer)
    assert BYTE.decode(load("store")[0].train) == "old"
    assert len(load("older")[0].train) == 220
    for out in (".", "a.txt"):
        with pytest.raises(UserError, match="not a token store"):
            into(out, "a.txt")


@pytest.mark.parametrize("out", [None, Path("store")])
@pytest.mark.parametrize(("file_mode", "folder_mode"), [(0o600, 0o755), (0o644, 0o700), (0o644, 0o755)])
def test_tokens_are_no_more_readable_than_their_text(out, file_mode, folder_mode):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # pytest's own folders are private
        source = write(f"{folder}/a.txt", prose(500))
        os.chmod(source, file_mode)
        os.chmod(folder, folder_mode)
        settings = DataSettings(paths=(source,), tokenizer="bpe:260")

        def shared():
            files = prepare(settings, out, Reporter()).path.glob("[a-z]*")
            return {file.stat().st_mode & 0o077 for file in files}

        ordinary = os.stat(write("ordinary", "")).st_mode & 0o077
        assert shared() == {ordinary if (file_mode, folder_mode) == (0o644, 0o755) else 0}
        os.chmod(source, 0o600)
        assert shared() == {0}


def test_pruning_cannot_take_the_folder_of_a_prepare_that_is_about_to_lock_it(monkeypatch):
    make_folder = Path.mkdir

    def make_and_prune(folder, *arguments, **options):
        make_folder(folder, *arguments, **options)
        if folder.parent.name == "tokens":
            ssmjax.cache(prune=True)
            assert folder.is_dir()

    monkeypatch.setattr(Path, "mkdir", make_and_prune)
    assert BYTE.decode(all_ids(load(write("a.txt", prose(100)))[0])) == prose(100)


def test_a_prepare_that_starts_while_its_entry_is_being_pruned_waits(monkeypatch):
    load(write("a.txt", prose(100)))
    remove, started = shutil.rmtree, []

    def remove_and_prepare(folder):
        remove(folder)
        started.append(start("Reporter.note = lambda self, message: print(message, flush=True)"))
        assert started[0].stdout.readline().startswith("Waiting")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", remove_and_prepare)
        ssmjax.cache(prune=True)
    assert output(started[0]) == hashlib.sha256(prose(100)[:90].encode()).hexdigest()


def test_weights_of_any_size_give_their_shares():
    paths = write("a.txt", prose(100)), write("b.txt", prose(100, seed=1))
    made = ssmjax.prepare(paths, settings={"data.weights": (1e308, 1e308)})
    assert [source["share"] for source in made["sources"]] == [0.5, 0.5]
    with pytest.raises(UserError, match=r"b\.txt too small a share"):
        ssmjax.prepare(paths, settings={"data.weights": (1e308, 1e-308)})

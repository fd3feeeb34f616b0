"""`eval --task` on made-up rows, against the prompts written out in full and scored one at a time."""

import dataclasses
import json

import jax
import numpy as np
import pyarrow.parquet
import pytest

import ssmjax
from ssmjax.data.tasks import Question, read_questions
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.inference.tasks import Result, score_questions, summarise
from ssmjax.models.gpt import GPT
from ssmjax.settings.schema import DataSettings, Settings
from tests.support import random_params, story

SWAG = {"activity_label": "Pets", "ctx_a": "[header] Feed a cat [title] Sit. [step] Wait.", "ctx_b": "the DOG"}
SWAG |= {"endings": ["ran. [substeps] It sat.", " sat "]}
PIQA = {"goal": "mat", "sol1": "sit on it ", "sol2": "eat it"}
WINO = {"sentence": "The cat bit the dog as _ was cross.", "option1": "the cat", "option2": "the dog", "answer": "2"}
ARC = [{"text": "a dog", "label": "1"}, {"text": "a cat", "label": "2"}, {"text": "it", "label": "3"}]
# For each task: the authors' record, the hub's, and what the harness makes of them.
LAYOUTS = {
    "lambada": ({"text": "a cat\n\nsat on it"}, {"text": "a cat\n\nsat on it"}, ([("a cat\n\nsat on", "it")], 0)),
    "hellaswag": (
        SWAG | {"label": 1},
        SWAG | {"label": "1"},
        ([("Pets: Feed a cat. Sit. Wait. The dog", it) for it in ("ran. It sat.", "sat")], 1),
    ),
    "piqa": (PIQA, PIQA | {"label": 1}, ([("Question: mat\nAnswer:", it) for it in ("sit on it ", "eat it")], 1)),
    "arc": (
        {"question": {"stem": "Who sat?", "choices": ARC}, "answerKey": "2"},
        {"question": "Who sat?", "choices": {key: [it[key] for it in ARC] for key in ARC[0]}, "answerKey": "2"},
        ([("Question: Who sat?\nAnswer:", it) for it in ("a dog", "a cat", "it")], 1),
    ),
    "winogrande": (WINO, WINO, ([(f"The cat bit the dog as the {it}", "was cross.") for it in ("cat", "dog")], 1)),
}


def write(path, *records):
    path.write_text("".join(json.dumps(it) + "\n" for it in records))
    return path


def read(task, *paths):
    return [it for _, it in read_questions(task, DataSettings(paths=tuple(map(str, paths))), ssmjax.Reporter())]


def small_gpt(tokenizer):
    model = GPT(vocabulary_size=tokenizer.vocabulary_size, depth=1, width=16, context=24)
    return ssmjax.TrainedModel(model, random_params(model), tokenizer, Settings({}, precision="fp32"))


@pytest.fixture(scope="module")
def trained():
    """With a start token, and with merges that a choice's place in the text changes."""
    tokenizer = SubwordTokenizer.learn(280, [story(2000)])
    tokenizer.prompt_start = (tokenizer.end_of_text,)
    return small_gpt(tokenizer)


_call = jax.jit(lambda model, params, tokens: jax.nn.log_softmax(model(params, tokens[None])[0][0]), static_argnums=0)


def plainly(trained, tokens, count):
    """The log-probability of the last `count` tokens, from as many as the model reads."""
    tokens = np.array(tokens[-25:])
    logs = np.asarray(_call(trained.model, trained.params, np.pad(tokens, (0, 25 - len(tokens)))[:-1]))
    return logs[np.arange(len(tokens) - 1), tokens[1:]][-count:].sum()


@pytest.mark.parametrize("task", LAYOUTS)
def test_both_layouts_give_the_harness_s_texts(task, tmp_path):
    original, hub, expected = LAYOUTS[task]
    (tmp_path / "valid-labels.lst").write_bytes(b"1\r\n")
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([hub]), tmp_path / "hub.parquet")
    assert read(task, write(tmp_path / "valid.jsonl", original), tmp_path / "hub.parquet") == [expected] * 2


def test_lambada_as_lines_and_piqa_s_answers_under_another_name(tmp_path):
    (tmp_path / "plain.txt").write_bytes(b"\xef\xbb\xbfa cat sat\r\n\r\non it \r\n")
    assert read("lambada", tmp_path / "plain.txt") == [([("a cat", "sat")], 0), ([("on", "it")], 0)]
    (tmp_path / "answers.lst").write_text("1\n0\n")
    questions = read("piqa", tmp_path / "answers.lst", write(tmp_path / "a.jsonl", PIQA, PIQA))
    assert [it.answer for it in questions] == [1, 0]
    with pytest.raises(ssmjax.UserError, match="2 answers for 1 questions"):
        read("piqa", tmp_path / "answers.lst", write(tmp_path / "a.jsonl", PIQA))


def test_each_choice_scores_as_it_does_alone(trained):
    questions = [
        Question([("the cat", "sat on a mat"), ("the cat", "ran")], 0),
        Question([("the dog \n", "ran"), ("the dog \n", "it.")], 0),  # the spaces go to the choice
        Question([("a cat", "sat"), ("a dog and a cat", "sat")], 1),
        Question([(story(200), "it"), (story(200), "sat on a mat and ran")], 1),  # each keeps what context it can
    ]
    results = score_questions(trained, enumerate(questions), ssmjax.Reporter())
    for question, result in zip(questions, results, strict=True):
        expected = []
        for context, text in question.pairs:
            before, whole = (trained.tokenizer.encode(it).tolist() for it in (context.rstrip(), f"{context} {text}"))
            tokens = [trained.tokenizer.end_of_text, *before, *whole[len(before) :]]
            expected.append(plainly(trained, tokens, len(whole) - len(before)))
        np.testing.assert_allclose(result.scores, expected, rtol=1e-5)


def test_a_word_is_right_only_if_all_its_tokens_are_likeliest_and_a_long_one_goes_in_pieces(tmp_path, caplog):
    trained = small_gpt(named_tokenizer("ascii"))
    # Every position gives the same logits, in which a space is likeliest.
    norm, table = trained.params["head"]["norm"], trained.params["embedding"]["tokens"]
    trained.params["head"]["norm"], table[32] = {"gain": 0 * norm["gain"], "bias": np.ones(16, np.float32)}, 1
    trained = dataclasses.replace(trained, model=dataclasses.replace(trained.model, norm_bias=True), _names=None)
    trained.params["block_0"] = random_params(trained.model)["block_0"]
    logs, words = np.asarray(jax.nn.log_softmax(table.sum(axis=1))), ["  ", " a", "a ", " " * 60, " " * 59 + "a"]
    results = score_questions(trained, enumerate(Question([("a", it)], 0) for it in words), ssmjax.Reporter())
    assert [it.greedy[0] for it in results] == [True, False, False, True, False]
    expected = [logs[list(f" {it}".encode())].sum() for it in words]
    np.testing.assert_allclose([it.scores[0] for it in results], expected, rtol=1e-4, atol=1e-4)
    assert "2 of 5 questions lost their start" in caplog.text


def test_the_scores_and_their_standard_errors():
    question = Question([("", "é"), ("", "abcd")], 1)  # lengths are in characters, without the space
    scores = [[-1, -3.9], [-1, -4.1], [-2, -1], [-1, -2]]
    summary = summarise("arc", [Result(question, np.array(it), None) for it in scores])
    expected = {"accuracy": 0.25, "accuracy_stderr": 0.25, "accuracy_norm": 0.75, "accuracy_norm_stderr": 0.25}
    assert summary == pytest.approx(expected | {"task": "arc", "questions": 4, "chance": 0.5})
    summary = summarise("lambada", [Result(question, np.array([it]), np.array([it > -2])) for it in (-1.0, -3.0)])
    expected = {"accuracy": 0.5, "accuracy_stderr": 0.5, "perplexity": np.e**2, "perplexity_stderr": np.e**2}
    assert summary == pytest.approx(expected | {"task": "lambada", "questions": 2})


def test_decide_and_eval_begin_with_the_start_token(trained, tmp_path):
    tokens, count = [0, *trained.tokenizer.encode("the cat sat")], len(trained.tokenizer.encode(" sat"))
    data = write(tmp_path / "a.jsonl", {"context": "the cat", "choices": [" sat", " ran"]})
    [row] = ssmjax.decide(trained, data=data)["rows"]
    assert row["scores"][0] == pytest.approx(plainly(trained, tokens, count), rel=1e-5)
    (tmp_path / "a.txt").write_text("the cat sat")
    result = ssmjax.evaluate(trained, data=tmp_path / "a.txt")
    ended = [*tokens, trained.tokenizer.end_of_text]
    assert result["loss"] * result["tokens"] == pytest.approx(-plainly(trained, ended, len(tokens)), rel=1e-5)


@pytest.fixture(scope="module")
def run(corpus, tmp_path_factory):
    settings = {"model.width": 8, "model.rank": 4}
    return ssmjax.new_model("dlm", data=corpus, settings=settings).save(tmp_path_factory.mktemp("tasks") / "run")


def test_the_command_prints_the_scores_of_the_first_questions(cli, run, tmp_path):
    data = write(tmp_path / "a.jsonl", PIQA | {"label": 1}, PIQA | {"label": 1}, PIQA | {"label": 0}, {})
    arguments = "eval", run, "--task", "piqa", "--data", data, "--limit"
    result = json.loads(cli(*arguments, 3, "--json").out)
    assert (result["questions"], result["accuracy"]) == (
        3,
        pytest.approx(2 / 3),
    )  # an untrained model picks the shorter
    assert "accuracy 66.67% 33.33%" in " ".join(cli(*arguments, 3).out.split())
    assert json.loads(cli(*arguments, 1, "--json").out)["accuracy_stderr"] is None


@pytest.mark.parametrize(
    ("task", "record", "more", "message"),
    [
        ("piqa", PIQA, (), "Put a-labels.lst beside it"),
        ("piqa", PIQA | {"label": -1}, (), "Use the validation split"),
        ("hellaswag", SWAG, (), "Use the validation split"),
        ("hellaswag", SWAG | {"label": 2}, (), "not one of 0, 1"),
        ("winogrande", WINO | {"sentence": "No blank"}, (), "line 1: the sentence has no _"),
        ("arc", WINO, (), "'question' must be text (the fields are sentence, "),
        ("arc", {"question": "a", "choices": 3}, (), "'choices' must be"),
        ("lambada", {"text": "word"}, (), "the word to predict"),
        ("lambada", {"text": "a " * 9000}, (), "at most 16,384 characters"),
        ("lambada", [], (), "no questions"),
        ("lambda", {}, (), "Did you mean 'lambada'"),
        ("lambada", {}, ("--limit", 0), "at least 1"),
        ("lambada", {}, ("--seq-len", 8), "Leave --seq-len out"),
        (None, {}, ("--limit", 1), "Give --task"),
    ],
)
def test_mistakes_are_named(cli, run, tmp_path, task, record, more, message):
    arguments = "--data", write(tmp_path / "a.jsonl", record), *more, *(("--task", task) if task else ())
    assert message in cli("eval", run, *arguments, status=2).err


@pytest.mark.parametrize("is_from_hub", [False, True])
def test_an_arc_folder_gives_the_test_split_of_one_set(tmp_path, is_from_hub):
    for name in ("ARC-Easy", "ARC-Challenge"):
        (folder := tmp_path / name).mkdir()
        for split in ("train", "validation" if is_from_hub else "dev", "test"):
            record = LAYOUTS["arc"][1] | {"question": f"{name} {split}"}
            if is_from_hub:
                table = pyarrow.Table.from_pylist([record])
                pyarrow.parquet.write_table(table, folder / f"{split}-00000-of-00001.parquet")
            else:
                path = write(folder / f"{name}-{split.title()}.jsonl", record)
                path.with_suffix(".csv").write_text("AnswerKey,question\nA,Who? (A) it (B) a cat\n")
    found = read("arc", tmp_path / "ARC-Easy", tmp_path / "ARC-Challenge")
    assert [it.pairs[0][0] for it in found] == [f"Question: ARC-{it} test\nAnswer:" for it in ("Easy", "Challenge")]
    with pytest.raises(ssmjax.UserError, match="both ARC-Easy and ARC-Challenge"):
        read("arc", tmp_path)


@pytest.mark.parametrize(("task", "scored"), [("lambada", "test"), ("winogrande", "validation")])
def test_a_folder_gives_the_split_that_the_harness_scores(tmp_path, task, scored):
    for split in ("train", "validation", "test"):
        write(tmp_path / f"{split}.jsonl", LAYOUTS[task][0] if split == scored else {})
    assert read(task, tmp_path) == [Question(*LAYOUTS[task][2])]

"""The standard benchmarks: from their published files to the texts that lm-evaluation-harness scores."""

import itertools
import re
import reprlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ssmjax.errors import UserError, blaming
from ssmjax.formats.cells import as_text, as_written
from ssmjax.formats.fields import find
from ssmjax.formats.records import Place, Record
from ssmjax.formats.sources import Source, find_files
from ssmjax.formats.streams import Listener
from ssmjax.formats.text import read_text
from ssmjax.reporting import Reporter
from ssmjax.settings.schema import DataSettings

MOST_CHARACTERS = 16_384  # of one field
_SCORED_ON_TEST = ("arc", "lambada")  # the others keep their test split's answers secret
_ARC_SET = re.compile("(?<![a-z])(?:easy|challenge)(?![a-z])")


class Question(NamedTuple):
    pairs: list[tuple[str, str]]  # for each choice, a context and the text that follows it after a space
    answer: int


def _lambada(record: Record) -> Question:
    context, _, word = _text(record, "text").rpartition(" ")
    if not (context and word):
        raise UserError("a passage must end with a space and the word to predict. Fix or remove it.")
    return Question([(context, word)], 0)


def _hellaswag(record: Record) -> Question:
    def clean(text: str) -> str:
        """Of WikiHow's marks, such as [header]."""
        return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")

    activity, start, subject = (_text(record, name) for name in ("activity_label", "ctx_a", "ctx_b"))
    context, endings = clean(f"{activity}: {start} {subject.capitalize()}"), _texts(record, "endings")
    return Question([(context, clean(it)) for it in endings], _answer(record, "label", range(len(endings))))


def _piqa(record: Record) -> Question:
    context = f"Question: {_text(record, 'goal')}\nAnswer:"
    return Question([(context, _text(record, name)) for name in ("sol1", "sol2")], _answer(record, "label", (0, 1)))


def _arc(record: Record) -> Question:
    choices = as_written(find(record, "choices"))
    if isinstance(nested := as_written(find(record, "question")), dict):  # the authors' layout, where the hub's is flat
        record, choices = record | {"question": _text(nested, "stem")}, find(nested, "choices")
    context = f"Question: {_text(record, 'question')}\nAnswer:"
    if isinstance(choices, list) and all(isinstance(it, dict) for it in choices):
        choices = {name: find(choices, name) for name in ("text", "label")}
    if not isinstance(choices, dict):
        raise _lacks(record, "choices", "a text and a label for each choice")
    texts = _texts(choices, "text")
    answer = _answer(record, "answerKey", _texts(choices, "label")[: len(texts)])
    return Question([(context, it) for it in texts], answer)


def _winogrande(record: Record) -> Question:
    start, blank, rest = _text(record, "sentence").partition("_")
    if not blank:
        raise UserError("the sentence has no _ to fill. Fix or remove it.")
    pairs = [(start + _text(record, name), rest.strip()) for name in ("option1", "option2")]
    return Question(pairs, _answer(record, "answer", (1, 2)))


TASKS: dict[str, Callable[[Record], Question]] = {
    "lambada": _lambada,
    "hellaswag": _hellaswag,
    "piqa": _piqa,
    "arc": _arc,
    "winogrande": _winogrande,
}


def read_questions(task: str, settings: DataSettings, reporter: Reporter) -> Iterator[tuple[Place, Question]]:
    sources = [source for pattern in settings.paths for source in _sources(task, pattern, settings, reporter)]
    lists = [it.path for it in sources if it.path.suffix.lower() == ".lst"]
    sources = [it for it in sources if it.path not in lists]
    for source in sources:
        records = _records(task, source, settings)
        if task == "piqa":
            beside = source.path.with_name(f"{source.path.name.partition('.json')[0]}-labels.lst")
            labels = lists[0] if len(lists) == len(sources) == 1 else beside
            records = _with_labels(records, labels, settings.encoding)
        for place, record in records:
            with blaming(place):
                yield place, TASKS[task](record)


def _sources(task: str, pattern: str, settings: DataSettings, reporter: Reporter) -> list[Source]:
    """Of a folder, the split that the harness scores."""
    sources = find_files([pattern], settings, reporter, "scoring", prefers_test=task in _SCORED_ON_TEST).used
    if task != "arc":
        return sources
    # Its authors publish each split as a CSV file too, which does not list the choices.
    twins = {it.path.with_suffix(".csv") for it in sources if it.path.suffix == ".jsonl"}
    sources = [it for it in sources if it.path not in twins]
    sets = {names[-1]: it.path for it in sources if (names := _ARC_SET.findall(str(it.path).lower()))}
    if len(sets) > 1:
        raise UserError(
            f"{pattern} holds both ARC-Easy and ARC-Challenge, which are scored apart. "
            f"Give --data one of them: {sets['easy']} or {sets['challenge']}."
        )
    return sources


def _records(task: str, source: Source, settings: DataSettings) -> Iterator[tuple[Place, Record]]:
    if task == "lambada" and source.kind == "text":  # its authors published a passage on each line
        lines = _lines(source.path, settings.encoding)
        return ((Place(source.path, "line", number), {"text": line}) for number, line in lines)
    return source.records(settings, Listener())


def _with_labels(records: Iterator[tuple[Place, Record]], path: Path, encoding: str) -> Iterator[tuple[Place, Record]]:
    """PIQA's authors keep the answers in a file of their own."""
    first = list(itertools.islice(records, 1))
    if not first or find(first[0][1], "label") is not None or find(first[0][1], "goal") is None:
        return itertools.chain(first, records)
    questions = [*first, *records]
    if not path.is_file():
        raise UserError(
            f"{first[0][0].path} holds no answers. Put {path.name} beside it, or name that with --data too."
        )
    labels = [label for _, label in _lines(path, encoding)]
    if len(labels) != len(questions):
        raise UserError(f"{path} has {len(labels):,} answers for {len(questions):,} questions. Give files that match.")
    return ((place, record | {"label": label}) for (place, record), label in zip(questions, labels, strict=True))


def _lines(path: Path, encoding: str) -> Iterator[tuple[int, str]]:
    lines = "".join(read_text(path, encoding, Listener())).split("\n")
    return ((number, line.strip()) for number, line in enumerate(lines, 1) if line.strip())


def _text(record: Record, name: str) -> str:
    if not isinstance(value := find(record, name), str | int | float):
        raise _lacks(record, name, "text")
    _at_most(len(text := as_text(value)))
    return text


def _texts(record: Record, name: str) -> list[str]:
    texts = as_written(find(record, name))
    if isinstance(texts, list):
        texts = [as_text(text) if isinstance(text, int | float) else text for text in texts]
    if not (isinstance(texts, list) and 2 <= len(texts) <= 26 and all(isinstance(it, str) for it in texts)):
        raise _lacks(record, name, "a list of 2 to 26 texts")
    _at_most(sum(map(len, texts)))
    return texts


def _answer(record: Record, name: str, labels: Sequence[int | str]) -> int:
    """The same label is a number in one layout and text in another."""
    if (answer := find(record, name)) in (None, "", -1):
        raise UserError(
            f"{name!r} gives no answer, as in a test split that keeps them secret. Use the validation split."
        )
    if str(answer) not in (known := list(map(str, labels))):
        raise UserError(f"{name!r} is {reprlib.repr(answer)}, and not one of {', '.join(known)}. Fix or remove it.")
    return known.index(str(answer))


def _lacks(record: Record, name: str, expected: str) -> UserError:
    fields = ", ".join(list(record)[:12]) or "none"
    return UserError(f"{name!r} must be {expected} (the fields are {fields}). Check that the file is that of --task.")


def _at_most(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise UserError(f"a field may have at most {MOST_CHARACTERS:,} characters. Shorten or remove the record.")

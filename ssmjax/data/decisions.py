"""From a record to a decision: its context, its choices, and what its answer means."""

import re
import reprlib
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.cells import as_written
from ssmjax.formats.fields import find
from ssmjax.settings.validation import Count

MOST_TOKENS = 16_384  # of a context and all its branches
_ROUNDING = 0.02  # how far from 1 a list of probabilities may add up to


class Decision(NamedTuple):
    context: np.ndarray  # at least one token
    branches: list[np.ndarray]
    answer: np.ndarray | None  # a probability for each branch
    shortened: bool = False  # whether the context lost its start to the model's limit

    @property
    def length(self) -> int:
        """Packed. Each branch is fed the context's last token in place of its own last, which predicts nothing."""
        return len(self.context) - 1 + sum(map(len, self.branches))


class _Layout(NamedTuple):
    context: str
    choices: str
    answer: str
    labels: tuple[str, ...] = ()  # what the answers call the choices, where the rows do not say
    blank: str = ""


# HellaSwag, PIQA, WinoGrande, ARC in both of its layouts, OpenBookQA and MMLU.
_PUBLISHED = [
    _Layout("ctx", "endings", "label"),
    _Layout("goal", "sol1,sol2", "label", ("0", "1")),
    _Layout("sentence", "option1,option2", "answer", ("1", "2"), "_"),
    _Layout("question", "choices.text", "answerKey"),
    _Layout("question.stem", "question.choices.text", "answerKey"),
    _Layout("question_stem", "choices.text", "answerKey"),
    _Layout("question", "choices", "answer"),
]


@dataclass(frozen=True, kw_only=True)
class DecisionFormat:
    context_field: str = "context"
    choices_field: str = "choices"  # or one field for each choice, with commas between them
    answer_field: str = "answer"
    answer_kind: Literal["auto", "index", "letter", "text", "label"] = "auto"
    separator: str = ""  # put before each choice
    blank: str = ""  # the mark in the context that a choice replaces
    context_tokens: Count | None = None  # keep only the last so many

    def decision(self, record: dict[str, Any], tokenizer: Tokenizer, limit: int | None) -> Decision:
        """`limit` is the most tokens that the model can read. The context loses its start to fit."""
        layout, is_recognised = self._layout(record)
        context, choices = find(record, layout.context), _choices(record, layout.choices)
        context = _number_as_text(context)
        if not isinstance(context, str):
            raise _lacks(record, "context_field", layout.context, "text")
        if not (isinstance(choices, list) and len(choices) > 1 and all(isinstance(it, str) for it in choices)):
            raise _lacks(record, "choices_field", layout.choices, "a list of at least two texts")
        _at_most(len(choices))
        texts = [self.separator + choice for choice in choices]
        if layout.blank:
            context, blank, rest = context.partition(layout.blank)
            if not blank:
                raise UserError(f"the context has no {layout.blank} to fill. Fix or remove the record.")
            texts = [text + rest for text in texts]
        elif is_recognised and not context[-1:].isspace():
            texts = [text if text[:1].isspace() else f" {text}" for text in texts]
        ids, branches = self._encode(tokenizer, context, texts)
        if empty := [number for number, branch in enumerate(branches) if not (len(branch) and choices[number])]:
            raise UserError(f"choice {empty[0]} is empty, so it has no score. Fix or remove it.")
        longest = max(map(len, branches))
        if limit and longest > limit:
            raise UserError(f"a choice has {longest:,} tokens, and this model reads at most {limit:,}. Shorten it.")
        wanted = min(self.context_tokens or len(ids), len(ids))
        kept = min(wanted, limit + 1 - longest) if limit else wanted
        ids = ids[-kept:] if len(ids) else np.array([tokenizer.start_token], np.int32)
        found = Decision(ids, branches, self._answer(record, layout, choices), kept < wanted)
        _at_most(found.length)
        return found

    def _encode(self, tokenizer: Tokenizer, context: str, texts: list[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        return tokenizer.encode_choices(context, texts)

    def _layout(self, record: dict[str, Any]) -> tuple[_Layout, bool]:
        """The fields to read, and whether they were recognised, and not named by the settings."""
        own = _Layout(self.context_field, self.choices_field, self.answer_field, blank=self.blank)
        if self.context_field == DecisionFormat.context_field and find(record, self.context_field) is None:
            for known in _PUBLISHED:
                choices = _choices(record, known.choices)
                has_context = isinstance(_number_as_text(find(record, known.context)), str)
                if has_context and isinstance(choices, list) and all(choices[:1]):
                    is_named = self.answer_field != DecisionFormat.answer_field
                    return known._replace(answer=self.answer_field if is_named else known.answer), True
        known = next((it for it in _PUBLISHED if it[:2] == own[:2]), own)
        return own._replace(labels=known.labels, blank=own.blank or known.blank), False

    def _answer(self, record: dict[str, Any], layout: _Layout, choices: list[str]) -> np.ndarray | None:
        answer = given_answer = find(record, layout.answer)
        if answer is None or answer == "" or (layout.labels and str(answer) == "-1"):  # as in benchmarks' test splits
            return None
        if isinstance(listed := answer if answer in choices else as_written(answer), list):
            return _probabilities(listed, len(choices))
        if isinstance(given := as_written(find(record, layout.choices)), list) and given != choices:
            answer = _number_as_text(answer)  # among numbers, it could be a choice as well as an index
        readings, shown = self._by_label(record, layout, answer), reprlib.repr(answer)
        readings = self._readings(answer, layout, choices) if readings is None else readings
        if not readings or max(readings) >= len(choices):
            raise UserError(
                f"the answer {shown} names none of the {len(choices)} choices. "
                "Give an index from 0, a letter from A, a choice's text or a list of probabilities."
            )
        if len(readings) > 1:
            meanings = " or ".join(f"choice {index} by its {kind}" for index, kind in readings.items())
            remedies = ["give the index as a number"] * (answer is given_answer)
            remedies += ["use --set objective.answer_kind=index, letter, text or label"] * (
                len({*readings.values()}) > 1
            )
            remedy = ", or ".join(remedies or ["give a list of probabilities"]).capitalize()
            raise UserError(f"the answer {shown} is ambiguous: {meanings}. {remedy}.")
        return (np.arange(len(choices)) == next(iter(readings))).astype(np.float32)

    def _by_label(self, record: dict[str, Any], layout: _Layout, answer: Any) -> dict[int, str] | None:
        """A row's own labels decide, as ARC's do, where "1" is the first choice. None if they do not apply."""
        labels = self._labels(record, layout)
        is_index = not (isinstance(answer, str) or layout.labels or layout.answer == "answerKey")
        if not (labels and isinstance(labels, list | tuple)) or self.answer_kind not in ("auto", "label"):
            return None
        words = list(map(_word, labels))
        if (is_index and self.answer_kind == "auto") or _word(answer).isdecimal() != words[0].isdecimal():
            return None
        found = {number: "label" for number, word in enumerate(words) if word == _word(answer)}
        return found if found or words[0].isdecimal() else None

    def _labels(self, record: dict[str, Any], layout: _Layout) -> Any:
        if layout.choices.endswith(".text"):
            return find(record, f"{layout.choices.removesuffix('text')}label")
        return layout.labels

    def _readings(self, answer: Any, layout: _Layout, choices: list[str]) -> dict[int, str]:
        """Each choice that the answer could name, and how."""
        if self.answer_kind in ("text", "label") and type(answer) in (int, float):
            answer = str(answer)
        found: list[tuple[Any, str]] = [(answer, "index")] if type(answer) in (int, float) else []
        if isinstance(answer, str):
            word, fields = answer.strip(), layout.choices.split(",")
            same = [n for n, it in enumerate(choices) if it == answer]
            found += [(n, "text") for n in same or (n for n, it in enumerate(choices) if it.strip() == word)]
            if re.fullmatch("[0-9]{1,9}", word if found else _word(word)):  # "2.0" may be a choice's own text
                found.append((int(_word(word)), "index"))
            if len(fields) > 1:  # "2" may mean the field choice2
                found += [(n, "label") for n, it in enumerate(fields) if word in (it, re.sub(r".*\D", "", it))]
            if letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", word):
                found.append((ord(letter[1].upper()) - ord("A"), "letter"))
            found = [reading for reading in found if self.answer_kind in ("auto", reading[1])]
        return {int(index): kind for index, kind in found if index in range(len(choices))}


def _choices(record: dict[str, Any], fields: str) -> Any:
    if "," in fields and fields not in record:
        found = [find(record, name.strip()) for name in fields.split(",")]
        while len(found) > 2 and found[-1] in (None, ""):  # a row may have fewer choices than the table has columns
            found.pop()
    else:
        found = as_written(find(record, fields))
    return list(map(_number_as_text, found)) if isinstance(found, list) else found


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _word(label: Any) -> str:
    """A spreadsheet may have made 1.0 or 1E+00 of a 1."""
    return re.sub(r"(?<=\d)(\.0+)?(E\+0+)?$", "", str(label).strip())


def _lacks(record: dict[str, Any], setting: str, name: str, expected: str) -> UserError:
    fault = f"{name!r} must be {expected}" if find(record, name) is not None else f"{name!r} is missing or null"
    return UserError(
        f"{fault} (the fields are {', '.join(it[:40] for it in list(record)[:12]) or 'none'}). "
        f"Fix the record, or name another with --set objective.{setting}=NAME."
    )


def _probabilities(values: list[Any], choices: int) -> np.ndarray:
    numbers = all(type(value) in (int, float) and 0 <= value <= 1 for value in values)
    if not numbers or len(values) != choices or abs(sum(values) - 1) > _ROUNDING:
        raise UserError(f"the answer {reprlib.repr(values)} must be {choices} probabilities that add up to 1. Fix it.")
    return np.array(values, np.float32) / np.float32(sum(values))


def _at_most(tokens: int) -> None:
    if tokens > MOST_TOKENS:
        raise UserError(
            f"a decision may have at most {MOST_TOKENS:,} tokens in all. "
            "Shorten it, or keep the end of each context with --set objective.context_tokens=N."
        )

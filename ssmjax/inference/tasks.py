"""A model's score on a benchmark's questions, as lm-evaluation-harness computes it."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ssmjax.data.decisions import Decision
from ssmjax.data.tasks import Question
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import RunError, UserError, blaming
from ssmjax.formats.records import Place
from ssmjax.inference.branches import judge_decisions
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter


class Result(NamedTuple):
    question: Question
    scores: np.ndarray  # each choice's log-probability
    greedy: np.ndarray  # whether each choice is made of the likeliest tokens


def score_questions(
    trained: TrainedModel, questions: Iterable[tuple[Place, Question]], reporter: Reporter
) -> list[Result]:
    asked, decisions, owners = [], [], []  # an owner is a question's number, and the choices that a decision scores
    for number, (place, question) in enumerate(questions):
        asked.append((place, question))
        with blaming(place):
            for choices, decision in _decisions(question, trained.tokenizer, trained.model.context_limit()):
                decisions.append(decision)
                owners.append((number, choices))
    if shortened := {number for (number, _), it in zip(owners, decisions, strict=True) if it.shortened}:
        reporter.warn(f"{len(shortened):,} of {len(asked):,} questions lost their start, to fit this model's context.")
    results = [Result(it, np.zeros(len(it.pairs)), np.ones(len(it.pairs), bool)) for _, it in asked]
    judged = judge_decisions(trained.model, trained.language_params, decisions, reporter)
    for (number, choices), (scores, misses) in zip(owners, judged, strict=True):
        if not np.isfinite(scores).all():
            raise RunError(f"{asked[number][0]}: the model's scores are not finite. Try an earlier --checkpoint.")
        results[number].scores[choices] += scores
        results[number].greedy[choices] &= misses == 0
    return results


def summarise(task: str, results: Sequence[Result]) -> dict[str, Any]:
    summary: dict[str, Any] = {"task": task, "questions": len(results)}
    if task == "lambada":
        loss, error = mean_and_error([-it.scores[0] for it in results])
        with np.errstate(over="ignore"):
            perplexity = float(np.exp(loss))
        summary["accuracy"], summary["accuracy_stderr"] = mean_and_error([it.greedy[0] for it in results])
        return summary | {"perplexity": perplexity, "perplexity_stderr": error and error * perplexity}
    right = [it.scores.argmax() == it.question.answer for it in results]
    summary["accuracy"], summary["accuracy_stderr"] = mean_and_error(right)
    if task != "winogrande":  # whose choices all end in the same text
        with np.errstate(divide="ignore"):
            chosen = [(it.scores / [len(text) for _, text in it.question.pairs]).argmax() for it in results]
        right = [choice == it.question.answer for choice, it in zip(chosen, results, strict=True)]
        summary["accuracy_norm"], summary["accuracy_norm_stderr"] = mean_and_error(right)
    return summary | {"chance": mean_and_error([1 / len(it.scores) for it in results])[0]}


def mean_and_error(values: Sequence[Any]) -> tuple[float, float | None]:
    return float(np.mean(values)), float(np.std(values, ddof=1)) / math.sqrt(len(values)) if len(values) > 1 else None


def _decisions(question: Question, tokenizer: Tokenizer, limit: int | None) -> list[tuple[list[int], Decision]]:
    """Each with the choices that its branches belong to. Choices that share a context read it once."""
    encoded = [_encode(context, f" {text}", tokenizer) for context, text in question.pairs]
    fits = not limit or all(len(context) + len(branch) <= limit + 1 for context, branch in encoded)
    if fits and len({context for context, _ in question.pairs}) == 1:
        return [(list(range(len(encoded))), Decision(encoded[0][0], [branch for _, branch in encoded], None))]
    return [([choice], it) for choice, pair in enumerate(encoded) for it in _fitted(*pair, limit)]


def _encode(context: str, continuation: str, tokenizer: Tokenizer) -> tuple[np.ndarray, np.ndarray]:
    """The continuation gets the tokens that it has within the whole text, and the spaces that end the context."""
    before = tokenizer.encode_prompt(context.rstrip())
    after = tokenizer.encode_prompt(context + continuation)[len(before) :]
    if not len(after):
        raise UserError("a choice has no tokens, so it has no score. Fix or remove the record.")
    return before if len(before) else np.array([tokenizer.start_token], np.int32), after


def _fitted(context: np.ndarray, branch: np.ndarray, limit: int | None) -> list[Decision]:
    """The context loses its start. A branch that is too long by itself, which the harness refuses, goes in pieces."""
    text = np.concatenate([context, branch])
    limit = limit or len(text)
    size, pieces = limit if len(branch) <= limit else max(1, limit // 2), []
    for start in range(len(context), len(text), size):
        end = min(start + size, len(text))
        first = max(0, end - limit - 1)
        pieces.append(Decision(text[first:start], [text[start:end]], None, shortened=first > 0))
    return pieces

"""`evaluate`: everything that a run's weights can be scored on."""

import dataclasses
import functools
import itertools
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ssmjax import arrays
from ssmjax.api.load import Source, load
from ssmjax.data import corpus
from ssmjax.data.counts import Counts, HeldOut, Portion
from ssmjax.data.feeds import windows
from ssmjax.data.recall import with_recall_slice
from ssmjax.data.tasks import TASKS, read_questions
from ssmjax.errors import UserError, unknown
from ssmjax.inference.needles import NEEDLES_A_LENGTH, score_needles
from ssmjax.inference.tasks import score_questions, summarise
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import growing
from ssmjax.models.kernel_choice import for_stored_run
from ssmjax.models.registry import build_model, model_settings
from ssmjax.objectives.contract import Objective
from ssmjax.objectives.examples import ExampleObjective
from ssmjax.objectives.registry import OBJECTIVES, build_objective
from ssmjax.objectives.scoring import Scores, score, score_each_source
from ssmjax.reporting import Reporter
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.settings.validation import Count, build

_TOKENS_A_BATCH, _LOGITS_A_BATCH = 2048, 2**26


@dataclass(frozen=True)
class _Sizes:
    limit: Count | None
    lengths: tuple[Count, ...]


def evaluate(
    run: Source,
    *,
    data: recipes.Paths = (),
    task: str | None = None,
    limit: int | None = None,
    lengths: Sequence[int] = (),
    seq_len: int | None = None,
    rare_in: recipes.Paths = (),
    checkpoint: str = "latest",
    precision: str | None = None,
    settings: dict[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Score the run's validation split, or all of `data`, which `settings` may say how to read.

    Returns `loss` (next token, nats), `bits_per_byte`, `tokens`, `seq_len`, and every term with its baselines.
    The term `recall_slice` is the loss where a rare bigram repeats: rare in the training text, or in `rare_in`.

    With a `task`, such as "lambada", `data` is that benchmark's file. The result is then the `accuracy` on its first
    `limit` questions, and the task's other scores. The task "needle" hides `limit` facts in the text of `data` for
    each of `lengths`, in tokens.

    `settings` may also change the model in ways that keep its weights, such as `model.mixer_options.window`.
    """
    reporter = reporter or Reporter()
    if task is not None:
        _check_task(task, data, seq_len, rare_in)
    elif limit is not None:
        raise UserError("--limit counts a benchmark's questions. Give --task too, or leave it out.")
    sizes = build(_Sizes, {"limit": limit, "lengths": lengths})
    if (task == "needle") != bool(sizes.lengths):
        raise UserError("--task needle and --lengths go together, as in --task needle --lengths 500,1000.")
    changes = recipes.changes(settings, data)
    recipes.check_groups(changes, "data", "model")
    of_model = {key: changes.pop(key) for key in list(changes) if key.startswith("model.")}
    stored = load(run, checkpoint=checkpoint, precision=precision, reporter=reporter)
    trained = _changed(stored, of_model, reporter) if of_model else stored
    if task == "needle":
        prepared = corpus.prepare_to_score(recipes.change_data(trained.settings, changes), reporter, trained.tokenizer)
        return score_needles(
            trained, prepared.corpus.all_tokens(), sizes.lengths, sizes.limit or NEEDLES_A_LENGTH, reporter
        )
    if task is not None:
        reading = recipes.change_data(Settings({}, ()), changes)
        most = min(sizes.limit or sys.maxsize, sys.maxsize)
        results = score_questions(trained, itertools.islice(read_questions(task, reading, reporter), most), reporter)
        if not results:
            raise UserError(f"That data has no questions. Give --data the file that holds those of {task}.")
        return summarise(task, results)

    held_out = trained.read_held_out()
    counts = _count(trained, changes | recipes.changes(None, rare_in), reporter) if rare_in else held_out.counts
    reading = recipes.change_data(trained.settings, changes)
    if data:
        prepared = corpus.prepare_to_score(reading, reporter, trained.tokenizer)
        own = trained.settings.data
        is_split = own.keep_splits is not False and prepared.files.leaves_training_out
        for path in () if is_split else set(reading.paths) & set(own.paths):
            reporter.warn(f"{run} was trained on {path}, so this is not a held-out loss.")
        text, start = prepared.corpus, trained.tokenizer.prompt_start
        tokens = text.all_tokens()
        if tuple(tokens[: len(start)]) != tuple(start):  # once, as in lm-evaluation-harness, and not in each window
            tokens = np.concatenate([np.array(start, np.int32), tokens])
        whole = Portion("", 1, len(tokens), text.bytes_from(0 if start else 1))
        held_out = HeldOut(tokens, held_out.counts, portions=(whole,))
    recorded = {} if data else _on_records(trained)
    if len(held_out.tokens) < 2 and recorded:
        return {"loss": None, "bits_per_byte": None, "tokens": 0, "seq_len": trained.window, "terms": recorded}
    if len(held_out.tokens) < 2:
        cause = "That data has fewer than 2 tokens" if data else f"{run} has no validation split that can be read here"
        raise UserError(f"{cause}. Give the text to score with --data.")

    # A changed model is scored in the stored one's windows, so that the two losses compare.
    window = stored.window if seq_len is None else build(StageSettings, {"name": "any", "seq_len": seq_len}).seq_len
    trained.model.check_window(window)
    is_imported = not (stored.settings.stages or stored.progress.window)
    if seq_len is None and is_imported and window < (context := trained.model.context_limit() or 0):
        reporter.note(f"Scoring in windows of {window:,} tokens. --seq-len can be as long as the context, {context:,}.")
    shape = (max(1, min(_TOKENS_A_BATCH, _LOGITS_A_BATCH // trained.model.vocabulary_size) // window), window)
    terms: Scores = {}
    params = jax.device_put(trained.params)

    def scores_of(objective: Objective, boundary: int | None, slices: bool, text: HeldOut) -> Scores:
        batches = windows(text.tokens, shape, objective.shortest_row, boundary)
        if slices and counts:
            marked = (with_recall_slice(it, counts, trained.tokenizer.end_of_text) for it in batches.each)
            batches = batches._replace(each=marked)
        return score(trained.model, objective, params, batches, text, reporter)

    for name, (objective, resets) in _objectives(trained).items():
        if counts or not (name == "next_token" and name in terms):
            boundary = trained.tokenizer.end_of_text if resets else None
            found = score_each_source(held_out, functools.partial(scores_of, objective, boundary, name == "next_token"))
            # A plug-in may mean anything by a name, so it replaces no standard term.
            taken = set() if name in OBJECTIVES else {"next_token", *terms} - {"loss"}
            terms |= {f"{type(objective).__name__}.{term}" if term in taken else term: found[term] for term in found}
    terms.pop("loss", None)  # each objective's own sum; its terms say more

    loss = terms["next_token"]["value"] if "next_token" in terms else None
    bits = held_out.bits_per_byte(loss, trained.tokenizer.byte_lengths())
    targets = sum(max(0, portion.tokens - 1) for portion, _ in held_out.each())
    return {"loss": loss, "bits_per_byte": bits, "tokens": targets, "seq_len": window, "terms": recorded | terms}


def _count(trained: TrainedModel, changes: Mapping[str, Any], reporter: Reporter) -> Counts:
    reading = dataclasses.replace(
        recipes.change_data(trained.settings, changes), validation_paths=(), validation_fraction=0
    )
    return Counts.of(
        corpus.prepare(reading, None, reporter, trained.tokenizer).corpus.train, trained.tokenizer.vocabulary_size
    )


def _changed(trained: TrainedModel, changes: Mapping[str, Any], reporter: Reporter) -> TrainedModel:
    """The same weights in a model with other settings."""
    written_out = dataclasses.replace(trained.settings, model=model_settings(trained.settings, trained.model))
    settings = recipes.change(written_out, changes)
    model = build_model(settings, trained.tokenizer.vocabulary_size)
    found = growing.transfer(trained.params, trained.model, model)
    if misfits := [*found.missing, *found.dropped]:
        raise UserError(
            f"With {' and '.join(changes)} changed, the weight {misfits[0]} no longer fits. "
            "Leave that out, or train the changed model with --init-from."
        )
    model = for_stored_run(model, settings, reporter.note)
    return TrainedModel(
        model,
        arrays.unflatten(found.kept),
        trained.tokenizer,
        settings,
        dataclasses.replace(trained.progress, val_loss=None),
        read_held_out=trained.read_held_out,
    )


def _on_records(trained: TrainedModel) -> Scores:
    """A run keeps no held-out records, but it has their scores if training evaluated these very weights."""
    progress = trained.progress
    scores = progress.stages.get(progress.stage, {}).get("scores", {}) if progress.val_loss is not None else {}
    stage = next((it for it in trained.settings.stages if it.name == progress.stage), None)
    if not (scores and stage and isinstance(build_objective(stage), ExampleObjective)):
        return {}
    return {name: term for name, term in scores.items() if name != "loss"} or scores


def _check_task(task: str, data: recipes.Paths, seq_len: int | None, rare_in: recipes.Paths) -> None:
    if task not in (known := [*TASKS, "needle"]):
        raise unknown("task", task, known)
    if rare_in:
        raise UserError("--rare-in is for the recall slice of a text's loss. Leave it or --task out.")
    if task == "needle" and not data:
        raise UserError("Needles are hidden in a text. Give one with --data.")
    if not data:
        raise UserError(f"ssmjax does not download benchmarks. Give the file of {task} with --data.")
    if seq_len is not None:
        raise UserError("A benchmark's questions are read whole. Leave --seq-len out.")


def _objectives(trained: TrainedModel) -> dict[str, tuple[Objective, bool]]:
    """Each objective that these weights can be scored on, as the run used it, and whether it reset at documents."""
    stages = trained.settings.stages
    resets = any(stage.reset_at_documents for stage in stages)
    candidates = {name: (kind(), resets and kind.follows_state) for name, kind in OBJECTIVES.items()}
    candidates |= {stage.objective["name"]: (build_objective(stage), stage.reset_at_documents) for stage in stages}
    of_text = {name: pair for name, pair in candidates.items() if pair[0].reads_text}
    return {name: pair for name, pair in of_text.items() if pair[0].can_score(trained.model, trained.params)}

"""`evaluate`: everything that a run's weights can be scored on."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax import recipes
from ssmjax.config import Precision, StageSettings
from ssmjax.data.corpus import load_corpus
from ssmjax.errors import UserError
from ssmjax.inference.trained import TrainedModel, load
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import HeldOut, RunFolder
from ssmjax.training.objectives.contract import Objective
from ssmjax.training.objectives.language import NextToken
from ssmjax.training.objectives.registry import OBJECTIVES, build_objective
from ssmjax.training.scoring import Scores, score
from ssmjax.validation import build


def evaluate(
    run: str | Path,
    *,
    data: recipes.Paths = (),
    seq_len: int | None = None,
    checkpoint: str = "latest",
    precision: Precision | None = None,
    settings: dict[str, Any] | None = None,
    reporter: Reporter | None = None,
) -> dict[str, Any]:
    """Score the run's validation split, or all of `data`, which `settings` may say how to read.

    Returns `loss` (next token, nats), `bits_per_byte`, `tokens`, `seq_len`, and every term with its baselines.
    """
    reporter = reporter or Reporter()
    trained = load(run, checkpoint=checkpoint, precision=precision, reporter=reporter)
    held_out = RunFolder(run).held_out()
    whole = {"data.validation_fraction": 0, "data.validation_paths": ()}
    reading = recipes.change_data(trained._settings, recipes.changes(settings, data) | whole)
    if data:
        corpus = load_corpus(reading, reporter, trained.tokenizer)
        tokens = np.concatenate([corpus.train, corpus.validation]) if len(corpus.validation) else corpus.train
        held_out = HeldOut(tokens, held_out.counts)
    if len(held_out.tokens) < 2:
        cause = "That data has fewer than 2 tokens" if data else f"{run} has no validation split"
        raise UserError(f"{cause}. Give the text to score with --data.")

    stages = trained._settings.stages
    last = stages[trained._progress.position - 1] if stages else StageSettings("none", seq_len=128)
    window = last.seq_len if seq_len is None else build(StageSettings, {"name": "a", "seq_len": seq_len}).seq_len
    boundary = trained.tokenizer.end_of_text if last.reset_at_documents else None
    terms: Scores = {}
    for objective in _objectives(trained):
        if not (isinstance(objective, NextToken) and "next_token" in terms):
            terms |= score(trained.model, objective, trained.params, held_out, window, boundary, reporter)
    terms.pop("loss", None)  # each objective's own sum; its terms say more

    targets, lengths = held_out.tokens[1:], trained.tokenizer.byte_lengths()
    loss = terms["next_token"]["value"] if "next_token" in terms else None
    size = 0 if lengths is None else int(lengths[targets].sum())
    bits = loss * len(targets) / size / math.log(2) if loss is not None and size else None
    return {"loss": loss, "bits_per_byte": bits, "tokens": len(targets), "seq_len": window, "terms": terms}


def _objectives(trained: TrainedModel) -> list[Objective]:
    """The built-in objectives and the run's own, with the run's settings, that these weights can be scored on."""
    own = {stage.objective["name"]: build_objective(stage) for stage in trained._settings.stages}
    candidates = {name: kind() for name, kind in OBJECTIVES.items()} | own
    return [objective for objective in candidates.values() if objective.can_score(trained.model, trained.params)]

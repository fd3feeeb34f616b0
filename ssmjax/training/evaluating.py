"""Held-out scores and samples of the weights that a stage is training."""

import functools
from collections.abc import Callable
from typing import Any

from ssmjax.arrays import Params
from ssmjax.data.counts import HeldOut
from ssmjax.inference.sampling import Sampling, generate
from ssmjax.objectives.scoring import Scores, score, score_each_source
from ssmjax.reporting import Reporter
from ssmjax.training.experiment import Experiment
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch


class Evaluator:
    def __init__(self, experiment: Experiment, stage: Stage, watch: Watch, is_last_stage: bool) -> None:
        self._experiment = experiment
        self._stage = stage
        self._watch = watch
        self._will_sample = is_last_stage or bool(experiment.settings.samples.every_steps)

    def scores(self, params: Params) -> Scores:
        """The objective's terms on the held-out data."""
        return self._watch.call(self._scores, params)

    def samples(self, params: Params) -> list[tuple[str, str]]:
        """Each prompt with its continuation. There are none before the parts that produce text exist."""
        return self._watch.call(self._samples, params, self._experiment.settings.samples.tokens)

    def warm_ups(self, params: Params) -> list[Callable[[], Any]]:
        """Short jobs that compile what `scores` and `samples` will run."""
        jobs: list[Callable[[], Any]] = [functools.partial(self._scores, params, is_warm_up=True)]
        if self._will_sample:
            tokens = min(1, self._experiment.settings.samples.tokens)
            jobs.append(functools.partial(self._samples, params, tokens))
        return jobs

    def _scores(self, params: Params, is_warm_up: bool = False) -> Scores:
        held_out = self._experiment.held_out
        scores_of = functools.partial(self._scores_of, params, is_warm_up)
        with self._stage.placement.splitting_rows():
            return score_each_source(held_out, scores_of) if self._stage.objective.reads_text else scores_of(held_out)

    def _scores_of(self, params: Params, is_warm_up: bool, held_out: HeldOut) -> Scores:
        stage = self._stage
        reporter = self._experiment.reporter
        batches = stage.held_out_batches(held_out)
        if is_warm_up:  # one batch, quietly and without baselines
            batches = batches._replace(total=min(1, batches.total))
            held_out = HeldOut(held_out.tokens)
            reporter = Reporter()
        batches = batches._replace(each=self._watch.advancing(batches.each))
        return score(stage.model, stage.objective, params, batches, held_out, reporter)

    def _samples(self, params: Params, tokens: int) -> list[tuple[str, str]]:
        model = self._experiment.model
        settings = self._experiment.settings
        prompts = settings.samples.prompts
        if not (tokens and prompts and all(part in params for part in model.language_parts())):
            return []
        sampling = Sampling(max_tokens=tokens, temperature=settings.samples.temperature, seed=settings.seed)
        params = self._stage.for_decoding(params, copy=True)
        pieces = generate(model, params, self._experiment.data.tokenizer, prompts, sampling)
        texts = [""] * len(prompts)
        for index, piece in self._watch.advancing(pieces):
            texts[index] += piece
        return list(zip(prompts, texts, strict=True))

"""The one loop: it steps, logs, evaluates, samples and saves, for every stage of every model."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from ssmjax.arrays import Params
from ssmjax.config import Settings
from ssmjax.data.prefetch import prefetch
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import RunError
from ssmjax.hardware import hosts
from ssmjax.hardware.memory import peak_memory_bytes
from ssmjax.hardware.peaks import model_operations
from ssmjax.inference.sampling import Sampling, complete
from ssmjax.reporting import Advance, Reporter
from ssmjax.runs.folder import HeldOut
from ssmjax.runs.saver import Recorder
from ssmjax.runs.snapshots import Progress
from ssmjax.training.fitting import fit
from ssmjax.training.scoring import Scores, score
from ssmjax.training.stage import Stage
from ssmjax.training.step import Step, TrainState
from ssmjax.training.stopping import Stop

Line = dict[str, Any]


@dataclass
class Run:
    """What the stages of one run share. `weights` and `progress` advance as it trains."""

    settings: Settings
    tokenizer: Tokenizer
    held_out: HeldOut
    saver: Recorder
    stop: Stop
    reporter: Reporter
    weights: Params
    progress: Progress
    budget: int | None  # bytes that a step may use on each device
    peak: float | None  # operations a second on each device
    saved_at: float = field(default_factory=time.monotonic)


class StageLoop:
    def __init__(self, run: Run, stage: Stage, position: int, saved: dict[str, np.ndarray] | None) -> None:
        self.run, self.stage, self.name = run, stage, stage.settings.name
        progress = run.progress
        if progress.position != position:
            progress.position, progress.stage, progress.step = position, self.name, 0
            progress.stages[self.name] = {"steps": 0, "tokens": 0, "seconds": 0.0, "skipped": 0, "scores": {}}
        self.totals = progress.stages[self.name]
        run.weights = stage.complete(run.weights)
        if run.budget is not None:
            needed = fit(stage, run.weights, run.budget)
            run.reporter.note(
                f"{self.name}: {stage.pieces} x {stage.micro_batch} rows a step, in {needed / 1e6:,.0f} MB."
            )
        self.state: TrainState
        self.state, self.frozen = stage.start(run.weights, saved)
        self._spent: dict[str, float] = defaultdict(float)  # seconds on other things since the last line
        self._clock = 0.0
        self._skipped_in_a_row = 0
        self._gave_up = False
        self._is_last = position == len(run.settings.stages)
        self._status = ""
        self._ideal_seconds: float | None = None  # of a step, at the devices' peak

    def train(self) -> bool:
        """Go on to the stage's last step, or until asked to stop, and start a save. Returns whether it was asked."""
        run, stage = self.run, self.stage
        steps = range(run.progress.step + 1, stage.settings.steps + 1)
        with (
            run.reporter.task(self.name, stage.settings.steps, run.progress.step) as advance,
            closing(prefetch(stage.inputs, steps)) as batches,
        ):
            with self._timed("compile_seconds"):
                compiled = self._compile()
            self._clock = time.perf_counter()
            running = None  # metrics are read one step late, so the device works while the host logs
            for step in steps:
                with self._timed("data_seconds"):
                    inputs = next(batches)
                self.state, metrics = compiled(self.state, self.frozen, inputs)
                if running is not None:
                    self._record(self._finish(running, advance), set())
                running = metrics
                run.saver.check()
                overdue = time.monotonic() - run.saved_at >= 60 * (run.settings.save.every_minutes or math.inf)
                stopping, overdue = hosts.agree(step, run.stop.reason is not None or self._gave_up, overdue)
                duties = self._duties(step, stopping or overdue)
                if duties or metrics["loss"].is_ready():  # a CPU runs a very small step on the spot
                    self._record(self._finish(metrics, advance), duties)
                    running = None
                if stopping:
                    break
        if self._gave_up:
            run.saver.wait()
            raise RunError(
                f"Stage {self.name} withheld {stage.settings.optimizer.skip_limit} updates in a row: their gradients "
                "were not finite, or above optimizer.skip_above. Start a new --out with a lower learning rate or a "
                "higher threshold, and --init-from RUN/snapshots/NAME for a checkpoint from before the trouble."
            )
        return stopping

    def _compile(self) -> Step:
        """Compile the step, and meanwhile rehearse the duties: they get compiled too, and fail now if they will."""
        run, stage = self.run, self.stage
        traced = stage.trace(run.weights)
        if run.peak:
            self._ideal_seconds = model_operations(traced) / (run.peak * stage.placement.device_count)

        def rehearse() -> None:
            self._score(
                HeldOut(run.held_out.tokens[: stage.micro_batch * stage.settings.seq_len + 1], None), Reporter()
            )
            if self._is_last or run.settings.samples.every_steps:
                self._generate(min(1, run.settings.samples.tokens))

        lowered = traced.lower()
        with ThreadPoolExecutor(2, "rehearse") as workers:
            jobs = [workers.submit(rehearse), workers.submit(run.saver.warm_up)]
            compiled = lowered.compile()
        for job in jobs:
            job.result()
        return compiled

    def _duties(self, step: int, save: bool) -> set[str]:
        settings, last = self.run.settings, step == self.stage.settings.steps

        def every(steps: int | None) -> bool:
            return steps is not None and step % steps == 0

        due = {
            "evaluate": last or every(settings.evaluation.every_steps),
            "sample": (last and self._is_last) or every(settings.samples.every_steps),
            "save": last or save or every(settings.save.every_steps),
        }
        return {duty for duty, is_due in due.items() if is_due}

    def _finish(self, metrics: dict[str, jax.Array], advance: Advance) -> Line:
        """Wait for the oldest step that has no line yet, and count it."""
        values = {name: value.item() for name, value in jax.device_get(metrics).items()}
        now = time.perf_counter()
        seconds, self._clock = now - self._clock, now
        stage, progress, totals = self.stage, self.run.progress, self.totals
        progress.step += 1
        for part in stage.trainable:
            progress.part_steps[part] = progress.part_steps.get(part, 0) + 1
        increments = {"steps": 1, "tokens": stage.tokens_a_step, "seconds": seconds, "skipped": values["skipped"]}
        for name, increment in increments.items():
            totals[name] += increment
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if values["skipped"] else 0
        self._gave_up |= self._skipped_in_a_row >= stage.settings.optimizer.skip_limit
        totals["mfu"] = self._ideal_seconds and self._ideal_seconds * totals["steps"] / totals["seconds"]
        speed = totals["tokens"] / totals["seconds"]
        advance(1, f"loss {values['loss']:.3f}{self._status}  {speed:,.0f} tokens/s")
        factor = stage.lr_factor(progress.step)
        return {
            "stage": self.name,
            "step": progress.step,
            "loss": values.pop("loss"),
            **values,
            "learning_rate": factor * stage.settings.optimizer.learning_rate,
            "lr_factor": factor,
            "seconds": round(seconds, 6),
            "tokens": stage.tokens_a_step,
            "tokens_seen": totals["tokens"],
            "tokens_per_second": round(stage.tokens_a_step / seconds, 1),
            "mfu": self._ideal_seconds and round(self._ideal_seconds / seconds, 4),
            "peak_memory_bytes": peak_memory_bytes(),
        }

    def _record(self, line: Line, duties: set[str]) -> None:
        """Write a step's line, after the `duties` that need the weights of exactly that step."""
        run, progress = self.run, self.run.progress
        if "evaluate" in duties:
            with self._timed("evaluation_seconds"):
                line |= self._evaluate()
        progress.val_loss = line.get("val_loss")
        if progress.val_loss is not None and progress.val_loss < self.totals.get("best_val_loss", math.inf):
            self.totals["best_val_loss"] = progress.val_loss
            duties |= {"save"} if run.settings.save.keep_best else set()
        if "sample" in duties:
            with self._timed("sample_seconds"):
                self._sample()
        if "save" in duties:
            with self._timed("save_seconds"):
                run.saver.wait()
                trained, rest = self.stage.to_host(self.state)
        run.saver.write_step(line | self._take_times())
        if "save" in duties:
            run.weights = run.weights | trained
            # Weights whose updates are being withheld may have diverged, so they displace no older checkpoint.
            run.saver.start(progress, run.weights, rest, prune=not (self._skipped_in_a_row or self._gave_up))
            run.saved_at = time.monotonic()
        if duties:
            self._clock = time.perf_counter()

    def _evaluate(self) -> Line:
        scores = self._score(self.run.held_out, self.run.reporter)
        if not scores:
            return {}
        self.totals["scores"] = scores
        self._status = f"  held out {scores['loss']['value']:.3f}"
        baselines = {name: term["baselines"] for name, term in scores.items() if term["baselines"]}
        return {f"val_{name}": term["value"] for name, term in scores.items()} | {"baselines": baselines}

    def _score(self, held_out: HeldOut, reporter: Reporter) -> Scores:
        stage, params = self.stage, self.frozen | self.state.params
        shape = (stage.micro_batch, stage.settings.seq_len)
        return score(stage.model, stage.objective, params, held_out, shape, stage.boundary, reporter)

    def _sample(self) -> None:
        samples = self._generate(self.run.settings.samples.tokens)
        self.totals["samples"] = [prompt + text for prompt, text in samples]
        for prompt, text in samples:
            place = {"stage": self.name, "step": self.run.progress.step}
            self.run.saver.write_sample(place | {"prompt": prompt, "text": text})

    def _generate(self, tokens: int) -> list[tuple[str, str]]:
        run, model, wanted = self.run, self.stage.model, self.run.settings.samples
        params = run.weights | self.frozen | self.state.params
        if not (tokens and wanted.prompts and all(name in params for name in model.language_parts())):
            return []
        needed = jax.device_put(hosts.to_host({name: params[name] for name in model.language_parts()}))
        sampling = Sampling(max_tokens=tokens, temperature=wanted.temperature, seed=run.settings.seed)
        return list(zip(wanted.prompts, complete(model, needed, run.tokenizer, wanted.prompts, sampling), strict=True))

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._spent[name] += time.perf_counter() - started

    def _take_times(self) -> Line:
        spent, self._spent = self._spent, defaultdict(float)
        return {"data_seconds": 0.0} | {name: round(seconds, 6) for name, seconds in spent.items()}

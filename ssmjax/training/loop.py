"""The one loop, for every stage of every model."""

import copy
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import Any

import jax

from ssmjax.arrays import Params
from ssmjax.callbacks import Callback, Training
from ssmjax.data.counts import HeldOut
from ssmjax.data.prefetch import prefetch
from ssmjax.hardware import hosts
from ssmjax.hardware.peaks import model_operations
from ssmjax.inference.sampling import Sampling, generate
from ssmjax.models.adapters import ADAPTERS, applied, merged
from ssmjax.objectives.scoring import Scores, score, score_each_source
from ssmjax.reporting import Reporter
from ssmjax.runs.snapshots import Checkpoint, Frozen
from ssmjax.runs.writer import Writer
from ssmjax.training.budget import Pacer
from ssmjax.training.experiment import Experiment
from ssmjax.training.fitting import fit_to_memory
from ssmjax.training.metrics import Line, Metrics
from ssmjax.training.stage import Stage
from ssmjax.training.stalls import Watch
from ssmjax.training.stopping import Stop


def train_stage(
    experiment: Experiment,
    stage: Stage,
    checkpoint: Checkpoint,
    writer: Writer,
    callback: Callback,
    stop: Stop,
    pacer: Pacer | None = None,
) -> bool:
    """Advance `checkpoint` to the stage's last step, or until asked to stop. Returns whether it was asked."""
    settings, name = experiment.settings, stage.settings.name
    checkpoint.weights = stage.complete(checkpoint.weights)
    checkpoint.frozen = Frozen(stage.stored_once(checkpoint.weights))
    fit_to_memory(stage, checkpoint.weights, settings.memory, experiment.reporter)
    state, frozen = stage.start(checkpoint.weights, checkpoint.training_state)
    metrics, is_last_stage = Metrics(stage, checkpoint.progress, settings), stage is experiment.stages[-1]
    watch = Watch(f"Stage {name}", settings.stall_minutes, stop)
    first_step = checkpoint.progress.step
    training: Training = Training(
        checkpoint.weights | frozen | state.params,
        model=stage.model,
        tokenizer=experiment.data.tokenizer,
        stage=name,
        steps=stage.settings.steps,
        step=checkpoint.progress.step,
        totals=metrics.totals,
        kept=copy.deepcopy(checkpoint.kept),  # a save may still be reading the original
        stop=stop.request,
        wait_for_saves=writer.wait,
        merged_params=lambda: merged(
            checkpoint.weights | hosts.to_host({it: training.params[it] for it in stage.trainable})
        ),
    )

    def due(step: int, every: int | None, at_the_end: bool = True) -> bool:
        return (at_the_end and step == training.steps) or (every is not None and step % every == 0)

    def needs_weights(step: int) -> bool:
        duties = (settings.evaluation, settings.samples, settings.save)
        return any(due(step, duty.every_steps) for duty in duties) or step == horizon() or callback.needs_weights(step)

    def horizon() -> int:
        """The last step whose rates are settled."""
        return min(pacer.next_look, training.steps) if pacer else training.steps

    def ahead() -> Generator[tuple[range, Any], None, None]:
        while True:
            calls = _calls(range(training.step + 1, horizon() + 1), settings.steps_per_call, needs_weights)
            yield from prefetch(lambda steps: (steps, stage.inputs(steps[0], len(steps))), calls)

    def on_device(function: Callable[..., Any], *arguments: Any) -> Any:
        return watch.call(function, *arguments, is_familiar=training.step > first_step)

    def launch(*arguments: Any) -> Any:
        """XLA orders exchanges between processes only within a thread, and this one makes some while a step runs."""
        return training.program(*arguments) if jax.process_count() > 1 else on_device(training.program, *arguments)

    def show(line: Line) -> Line:
        training.step, training.metrics = line["step"], line
        callback.on_step(training)
        return line

    def log(lines: list[Line]) -> None:
        for line in lines:
            writer.write_step(show(line))

    # Compiled beside the step, which saves time and shows their faults at the start.
    warm_ups: list[Callable[[], Any]] = [
        writer.warm_up,
        lambda: evaluate(experiment, stage, training.params, watch, trial=True),
    ]
    if is_last_stage or settings.samples.every_steps:
        warm_ups.append(lambda: sample(experiment, training.params, watch, min(1, settings.samples.tokens)))

    programs: dict[tuple, tuple[Any, int]] = {}  # one for each shape of batch; text has only one
    current = None
    with callback.on_stage(training), closing(ahead()) as batches, closing(stage), closing(watch):
        for number in itertools.count(1):
            with metrics.timing("data_seconds"):
                steps, inputs = next(batches)
            shapes = tuple(x.shape for x in jax.tree.leaves(inputs))
            if shapes != current:
                log(on_device(metrics.take))  # first, so that compile time is not counted in a step
                callback.on_pause(training)
                if shapes not in programs:
                    with metrics.timing("compile_seconds"):
                        traced = stage.trace(training.params, inputs)
                        programs[shapes] = _compile(traced, () if programs else warm_ups, watch)
                current, (training.program, operations) = shapes, programs[shapes]
                metrics.restart_clock()

            with training.lock:
                state, outputs = launch(state, frozen, inputs)
                training.params = training.params | state.params
            metrics.add(outputs, len(steps), operations)
            log(on_device(metrics.take, 1))  # one call late, so that the device never waits for the host

            step = steps[-1]
            writer.keep_up(number)
            stopping, overdue = hosts.agree(number, bool(stop.reason or metrics.gave_up), writer.is_overdue())
            if not (stopping or overdue or needs_weights(step)):
                continue
            *earlier, line = on_device(metrics.take)
            callback.on_pause(training)
            log(earlier)
            if pacer and step == pacer.next_look:
                training.steps = pacer.look(stage, metrics.totals)

            is_best = False
            if due(step, settings.evaluation.every_steps):
                with metrics.timing("evaluation_seconds", line):
                    is_best = metrics.add_scores(watch.call(evaluate, experiment, stage, training.params, watch), line)
            if due(step, settings.samples.every_steps, at_the_end=is_last_stage):
                with metrics.timing("sample_seconds", line):
                    samples = watch.call(sample, experiment, training.params, watch, settings.samples.tokens)
                metrics.totals["samples"] = [prompt + text for prompt, text in samples]
                writer.write_samples(name, step, samples)
            show(line)
            stopping = stopping or hosts.agree(number, bool(stop.reason or metrics.gave_up))[0]
            saving = stopping or overdue or due(step, settings.save.every_steps)
            saving |= is_best and settings.save.keep_best
            if saving:
                with metrics.timing("save_seconds", line):
                    writer.finish()
                    trained, checkpoint.training_state = stage.to_host(state)
                    checkpoint.weights, checkpoint.kept = checkpoint.weights | trained, hosts.to_host(training.kept)
            writer.write_step(line)
            if saving:
                # Weights whose updates are being withheld may have diverged, so they displace no older checkpoint.
                writer.save(checkpoint, prune=not (metrics.skipped_in_a_row or metrics.gave_up))
            if stopping or step == training.steps:
                writer.await_shards()
                break
            metrics.restart_clock()
    if metrics.gave_up:
        writer.wait()
        raise metrics.failure()
    if not (stopping or is_last_stage):  # the next stage splits the weights in its own way
        checkpoint.weights = checkpoint.weights | hosts.to_host(state.params)
    return stopping


def evaluate(experiment: Experiment, stage: Stage, params: Params, watch: Watch, trial: bool = False) -> Scores:
    """The stage's terms on its held-out data. A `trial` scores one batch, quietly and without baselines."""

    def scores_of(held_out: HeldOut) -> Scores:
        batches, reporter = stage.feed.held_out(held_out, stage.layout), experiment.reporter
        if trial:
            batches = batches._replace(total=min(1, batches.total))
            held_out, reporter = HeldOut(held_out.tokens), Reporter()
        batches = batches._replace(each=watch.advancing(batches.each))
        return score(stage.model, stage.objective, params, batches, held_out, reporter)

    with stage.placement.splitting_rows():
        held_out = experiment.held_out
        return score_each_source(held_out, scores_of) if stage.objective.reads_text else scores_of(held_out)


def sample(experiment: Experiment, params: Params, watch: Watch, tokens: int) -> list[tuple[str, str]]:
    """Each prompt with its continuation. There are none before the parts that produce text exist."""
    model, wanted, parts = experiment.model, experiment.settings.samples, experiment.model.language_parts()
    if not (tokens and wanted.prompts and all(part in params for part in parts)):
        return []
    on_one_device = jax.device_put(hosts.to_host({it: params[it] for it in params if it in (*parts, ADAPTERS)}))
    sampling = Sampling(max_tokens=tokens, temperature=wanted.temperature, seed=experiment.settings.seed)
    pieces = generate(model, applied(model, on_one_device), experiment.data.tokenizer, wanted.prompts, sampling)
    texts = [""] * len(wanted.prompts)
    for index, piece in watch.advancing(pieces):
        texts[index] += piece
    return list(zip(wanted.prompts, texts, strict=True))


def _calls(steps: range, most: int, ends_a_call: Callable[[int], bool]) -> Iterator[range]:
    """The steps of each call of the compiled program."""
    first = steps.start
    for step in steps:
        if step - first + 1 == most or ends_a_call(step):
            yield range(first, step + 1)
            first = step + 1


def _compile(traced: Any, meanwhile: Sequence[Callable[[], Any]], watch: Watch) -> tuple[Any, int]:
    """The compiled step, and the operations of its model."""
    lowered, operations = traced.lower(), model_operations(traced)
    # The jobs of several processes exchange arrays, which each process must do in the same order.
    lanes = 2 if jax.process_count() == 1 else 1
    jobs = [watch.start(job, number % lanes) for number, job in enumerate(meanwhile)]
    compiled = lowered.compile()
    for job in jobs:
        watch.result(job)
    return compiled, operations

"""`probe`: train mixers on a synthetic task, and test them at the trained length and beyond it."""

import dataclasses
import json
import re
import signal
import statistics
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any, cast

from ssmjax.api.load import load
from ssmjax.api.train import train
from ssmjax.callbacks import Callback, Training
from ssmjax.data.counts import HeldOut
from ssmjax.errors import UserError, unknown
from ssmjax.experiments import probe_results
from ssmjax.files import local_path, write_atomically
from ssmjax.hardware.devices import start_devices
from ssmjax.models.contract import LanguageModel
from ssmjax.models.mixers.registry import MIXERS, option_types
from ssmjax.objectives.probes import PROBES, Probe
from ssmjax.objectives.registry import build_objective
from ssmjax.objectives.scoring import score
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.settings import overrides, plugins, recipes
from ssmjax.settings.probes import probe_defaults
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import Count, Positive, build
from ssmjax.training.experiment import Experiment

Row = dict[str, Any]

_VALIDATION, _TEST = 1, 2  # with the seed, they draw different rows


@dataclasses.dataclass(frozen=True)
class _Grid:
    seeds: Count
    rates: tuple[Positive, ...]
    lengths: tuple[Count, ...]


class _Interrupted(Exception):
    """Training has saved and stopped on the signal of this name."""


def probe(
    task: str,
    *,
    mixers: Sequence[Any] = (),
    seeds: int = 1,
    rates: Sequence[float] = (),
    lengths: Sequence[int] = (),
    published: bool = False,
    settings: Mapping[str, Any] | None = None,
    out: str | Path | None = None,
    reporter: Reporter | None = None,
) -> list[Row]:
    """Train each entry of `mixers` on `task`, and return a row with the `accuracy` for each seed and length.

        ssmjax.probe("parity", mixers=["exclusive", "mine.py:Mine,attention"], seeds=3)

    An entry is a value of `model.mixers`, and the default is every built-in mixer. Each seed is reported at the best of
    `rates`, chosen on other rows than the test's. `settings` takes the keys of `--set`. `out` keeps a run for each
    trial, and the same call then goes on where it stopped. A signal takes its usual effect once the trial is saved.
    """
    if task not in PROBES:
        raise unknown("probe", task, PROBES)
    reporter, changes = reporter or Reporter(), recipes.changes(settings)
    defaults = probe_defaults(task, published)
    base = recipes.load_recipe(defaults.recipe, changes)
    stage = base.stages[0]
    grid = build(_Grid, {"seeds": seeds, "rates": rates, "lengths": lengths})
    rates = list(dict.fromkeys(grid.rates)) or [stage.optimizer.learning_rate]
    lengths = sorted({stage.seq_len, *(grid.lengths or defaults.lengths or (n * stage.seq_len for n in (2, 4, 8)))})
    if base.data.paths or base.data.validation_paths or stage.paths:
        raise UserError("A probe draws its own data. Leave the paths out.")
    if base.model.get("mixers") or "model.recurrence" in changes:
        raise UserError("A probe takes its mixers from --mixers, and not from the settings. Name them there.")
    if stage.objective["name"] != task:
        raise UserError(f"The objective of this probe is {task}. Leave that setting out.")
    start_devices()
    models = _models(base, mixers, defaults.mixer_options, lengths, reporter)
    if out is not None and (local_path(out).is_file() or RunFolder(out).exists()):
        raise UserError(f"{out} is a file or a run, so it is left alone. Give --out a folder for the trials.")

    rows = []
    try:
        with tempfile.TemporaryDirectory() if out is None else nullcontext(out) as folder:
            for name, model in models.items():
                for seed in range(base.seed, base.seed + grid.seeds):
                    rows += _best_trial(name, model, seed, rates, lengths, local_path(folder), reporter)
    except _Interrupted as interruption:
        reporter.note(f"Stopped by {interruption}." + (" The same command goes on from here." if out else ""))
        signal.raise_signal(signal.Signals[str(interruption)])
        raise KeyboardInterrupt from None  # the caller's handler has returned, and there is no whole result to give
    return rows


def _models(
    base: Settings, mixers: Any, usual_options: Mapping[str, Any], lengths: Sequence[int], reporter: Reporter
) -> dict[str, Settings]:
    """The settings for each list of mixers. All are checked here, before any trains."""
    objective = cast(Probe, build_objective(base.stages[0]))
    for length in lengths:
        objective.check_length(length)
    entries = mixers if isinstance(mixers, list | tuple) else [mixers]
    stacks = [overrides.plain(entry, "model.mixers") for entry in entries or MIXERS]
    if not all(stacks):
        raise UserError("A list of mixers is empty. Name at least one, such as --mixers attention.")
    plugins.trust({"model.mixers": stacks})
    given = base.model.get("mixer_options", {})
    everyone = [name for stack in stacks for name in stack]
    if strangers := sorted(given.keys() - _options_for(everyone, given).keys()):
        raise UserError(f"None of these mixers has model.mixer_options.{strangers[0]}. Correct it, or leave it out.")

    models = {}
    for stack in stacks:
        # Only learned positions tie a run to the lengths that it is tested at.
        reach = max(lengths) if base.model["name"] == "gpt" else base.stages[0].seq_len
        model = {"context": max(1024, reach), "depth": max(2, len(stack))} | base.model
        built_in = [name for name in stack if name in MIXERS]
        model["mixer_options"] = _options_for(built_in, usual_options) | _options_for(stack, given)
        needed = {"model.mixers": stack, "data.tokenizer": f"ids:{objective.vocabulary_size}"}
        models[",".join(stack)] = settings = recipes.change(dataclasses.replace(base, model=model), needed)
        built = Experiment(settings, None, reporter).model
        (built if "context" in base.model else _reaching(built, max(lengths))).check_window(max(lengths))
    return models


def _reaching(model: Any, length: int) -> LanguageModel:
    return dataclasses.replace(model, context=max(model.context, length)) if "context" in model.adjustable else model


def _options_for(mixers: Sequence[str], options: Mapping[str, Any]) -> dict[str, Any]:
    """One command compares unlike mixers, so an option goes only to the models that have it."""
    return {key: value for key, value in options.items() if any(key in option_types(name) for name in mixers)}


def _best_trial(
    mixers: str, model: Settings, seed: int, rates: Sequence[float], lengths: list[int], out: Path, reporter: Reporter
) -> list[Row]:
    def merit(rows: list[Row]) -> float:
        return statistics.fmean(row["validation_accuracy"] for row in rows)

    trials, task = [], model.stages[0].objective["name"]
    name = re.sub(r"[^\w,]+", "_", mixers).replace(",", "+")[-150:]  # a plug-in's path may be long
    for rate in rates:
        settings = recipes.change(model, {"seed": seed, "optimizer.learning_rate": rate})
        folder = out / f"{task}-{name}-seed{seed}-rate{rate}"
        facts = {"task": task, "mixers": mixers, "seed": seed, "learning_rate": rate}
        trials.append(_trial(facts, settings, lengths, folder, reporter))
        scores = ", ".join(f"{row['accuracy']:.3f} at length {row['length']:,}" for row in trials[-1])
        reporter.note(f"{mixers}, seed {seed}, rate {rate}: {scores} (chance {trials[-1][0]['chance']:.3f})")
        if merit(trials[-1]) == 1:  # no later rate could do better
            break
    return max(trials, key=merit)


def _trial(facts: Row, settings: Settings, lengths: list[int], folder: Path, reporter: Reporter) -> list[Row]:
    """Train and test one run, or do whatever of that is left."""
    stage, results = settings.stages[0], folder / probe_results.NAME
    summary = train(dataclasses.asdict(settings), out=folder, reporter=reporter, callbacks=[_Outdate(results)])
    if summary.signal:
        raise _Interrupted(summary.signal)
    if skipped := summary.stages[stage.name]["skipped"]:
        reporter.warn(f"{folder.name} withheld {skipped:,} updates that were not finite. Try a lower rate.")
    with suppress(OSError, ValueError, LookupError, TypeError):  # they can be worked out again
        rows = json.loads(results.read_bytes())
        if [row["length"] for row in rows] == lengths:
            return [row | facts for row in rows]

    trained, objective = load(folder), cast(Probe, build_objective(stage))

    def accuracy(purpose: int, length: int) -> float:
        batches = objective.test_batches([settings.seed, purpose], length)
        model = _reaching(trained.model, length)
        return score(model, objective, trained.params, batches, HeldOut(), reporter)["accuracy"]["value"]

    facts = facts | {"trained_length": stage.seq_len, "chance": objective.chance}
    rows = [
        facts | {"length": it, "accuracy": accuracy(_TEST, it), "validation_accuracy": accuracy(_VALIDATION, it)}
        for it in lengths
    ]
    write_atomically(results, json.dumps(rows).encode() + b"\n")
    return rows


class _Outdate(Callback):
    """A trial that is given more steps loses its old results before it takes any."""

    def __init__(self, results: Path) -> None:
        self._results = results

    def needs_weights(self, step: int) -> bool:
        return False

    def on_stage(self, training: Training) -> AbstractContextManager[Any]:
        self._results.unlink(missing_ok=True)
        return nullcontext()

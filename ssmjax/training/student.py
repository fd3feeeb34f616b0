"""`--swap`: a run starts as its teacher, with another mixer in place of some of its attention."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.data.mixture import load_mixture
from ssmjax.errors import UserError, blaming_data
from ssmjax.inference.blockwise import Blockwise, with_windows
from ssmjax.inference.recall_need import recall_needs
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import growing
from ssmjax.models.from_attention import started_from_attention, with_first_tokens
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.registry import MIXERS, option_types, short_name
from ssmjax.models.parameters import draw
from ssmjax.models.registry import build_model
from ssmjax.models.stack import Stack
from ssmjax.objectives.distillation import MatchBlocks
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Quiet, Reporter
from ssmjax.runs.manifest import Manifest
from ssmjax.settings import plugins, recipes
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.training.warm_start import with_model_of

NEW = "new"  # in a stage's `train`: the weights that the teacher lacks

_KEPT_SHARE = 2 / 15  # of the blocks, which keep their attention unless a count is given
_PROBING_WINDOW = 64
_SAMPLE_ROWS = 6
_SAMPLE_LENGTH = 512
_OPTIONS = "model.mixer_options."


class Swap(NamedTuple):
    mixer: str
    count_or_all: str  # empty: the default

    @classmethod
    def parse(cls, text: str) -> "Swap":
        mixer, _, last = text.rpartition(":")
        return cls(mixer, last) if mixer and (last == "all" or not last.isidentifier()) else cls(text, "")

    def blocks_among(self, candidates: int, depth: int) -> int:
        if not self.count_or_all:
            return max(1, candidates - max(1, round(_KEPT_SHARE * depth)))
        if self.count_or_all == "all":
            return candidates
        if not (self.count_or_all.isdecimal() and 1 <= int(self.count_or_all) <= candidates):
            raise UserError(
                f"--swap asks for {self.count_or_all!r} blocks, and the teacher has attention in {candidates}. "
                f"Give a count from 1 to {candidates}, or all, as in {self.mixer}:all."
            )
        return int(self.count_or_all)


def teacher_path(settings: Settings) -> str:
    return str(settings.stages[-1].objective.get("teacher", ""))


def swapped_blocks(teacher: Stack, student: Stack) -> list[int]:
    pairs = zip(teacher.block_mixers(), student.block_mixers(), strict=False)
    return [number for number, (theirs, ours) in enumerate(pairs) if short_name(theirs) != short_name(ours)]


def new_student(
    settings: Settings, teacher: TrainedModel, changes: Mapping[str, Any], stored: Manifest | None, reporter: Reporter
) -> tuple[Settings, Params]:
    """Its settings and first weights. A `stored` run keeps its blocks and has its weights, so nothing is measured."""
    swap = Swap.parse(settings.swap or "")
    model = cast(Stack, teacher.model)
    candidates = [number for number, name in enumerate(model.block_mixers()) if name == "attention"]
    _check(swap, candidates, teacher, changes)
    count = swap.blocks_among(len(candidates), model.depth)
    swapping = functools.partial(_with_swapped, teacher=teacher, mixer=swap.mixer, changes=changes)
    # Building it finds mistakes in the mixer and its options before any slow work.
    everywhere = cast(Stack, build_model(swapping(settings, set(candidates)), 1))
    has_window = isinstance(everywhere.built_mixers()[candidates[0]], Attention)
    settings = with_row_lengths(settings, model, everywhere, changes)

    keeping = len(candidates) - count
    kept = [candidates[(n + 1) * len(candidates) // keeping - 1] for n in range(keeping)]
    if stored:
        if len(names := stored.settings["model"].get("mixers", ())) == model.depth:
            kept = [number for number in candidates if names[number] == "attention"]
        return swapping(settings, set(candidates) - set(kept)), {}

    rows = _sample(settings, teacher, reporter)
    running = Blockwise(model, teacher.params)
    # Not by the seed, so that all seeds of a sweep swap the same blocks.
    drawn = draw(everywhere.plan(), 0, arrays.unflatten(_kept_weights(teacher, everywhere)))
    measures = bool(kept) and settings.swap_choice == "recall"
    tried = [number for number in candidates if measures or number not in kept]
    started = drawn if has_window else _started(everywhere, drawn, running, tried, rows, reporter)
    why = "evenly spaced"
    if measures:
        # A short window shows a need that the real one would show only in a longer text.
        short = min(_PROBING_WINDOW, max(1, rows.shape[1] // 8))
        changed = (
            with_windows(running, candidates, short) if has_window else Blockwise(everywhere, started, sharing=running)
        )
        needs = recall_needs(running, changed, candidates, rows, reporter)
        kept = sorted(sorted(candidates, key=needs.__getitem__)[count:])
        why = "by their need of it"
    remaining = f"Blocks that keep attention, {why}: {', '.join(map(str, kept))}." if kept else "No attention stays."
    reporter.note(f"{count} of {model.depth} blocks get {short_name(swap.mixer)}. {remaining}")

    if settings.swap_start == "random":
        started = draw(everywhere.plan(), settings.seed, arrays.split(drawn, _mixer_weights(everywhere, candidates))[1])
    weights = started | {f"block_{number}": teacher.params[f"block_{number}"] for number in kept}
    return swapping(settings, set(candidates) - set(kept)), weights


def _check(swap: Swap, candidates: Sequence[int], teacher: TrainedModel, changes: Mapping[str, Any]) -> None:
    if not candidates:
        raise UserError(f"{teacher} has no attention to swap. Give --teacher a transformer.")
    if swap.mixer == "attention":
        raise UserError("--swap attention would change nothing. Name another mixer, such as window_state or deltanet.")
    if key := next((key for key in ("data.tokenizer", "data.add_tokens") if key in changes), None):
        raise UserError(f"A student has its teacher's tokenizer. Leave {key} out.")
    if key := next((key for key in arrays.flatten(changes) if key.startswith("model.") and not _may_differ(key)), None):
        raise UserError(f"A student is its teacher with other mixers, which --swap names. Leave {key} out.")


def _may_differ(key: str) -> bool:
    return key.split(".")[1] in ("mixer_options", "dropout") and not key.startswith(f"{_OPTIONS}attention.")


def with_row_lengths(settings: Settings, teacher: Any, student: Any, changes: Mapping[str, Any]) -> Settings:
    """Only the tokens beyond a window teach anything. Without one, more steps of shorter rows teach more."""
    mixers = [student.built_mixers()[number] for number in swapped_blocks(teacher, student)]
    seen = max((it.window + it.sinks for it in mixers if isinstance(it, Attention)), default=0)
    stages = []
    for stage in settings.stages:
        if not {"seq_len", f"stages.{stage.name}.seq_len"} & changes.keys():
            length = stage.seq_len if seen else max(1, stage.seq_len // 2)
            stage = dataclasses.replace(stage, seq_len=min(length, teacher.context_limit() or length))
        teacher.check_window(stage.seq_len)
        if seen >= stage.seq_len:
            raise UserError(
                f"The window and its sinks hold {seen:,} tokens, so a row of {stage.seq_len:,} would teach nothing. "
                "Lower model.mixer_options.window, or raise --seq-len."
            )
        stages.append(stage)
    return dataclasses.replace(settings, stages=tuple(stages))


def _with_swapped(
    settings: Settings, blocks: set[int], teacher: TrainedModel, mixer: str, changes: Mapping[str, Any]
) -> Settings:
    names = [mixer if number in blocks else name for number, name in enumerate(teacher.model.block_mixers())]
    own: dict[str, Any] = {"model.mixers": names[:1] if len(set(names)) == 1 else names}
    data = dataclasses.replace(settings.data, tokenizer=teacher.settings.data.tokenizer)
    settings = recipes.change(dataclasses.replace(settings, model={}, data=data), own)
    located = settings.model["mixers"][min(blocks) % len(own["model.mixers"])]
    prefix = f"{_OPTIONS}{short_name(mixer)}."

    kind = plugins.resolve("mixer", located, MIXERS)
    if getattr(kind, "window", 0) and issubclass(kind, Attention):  # its own, and not the teacher's lack of one
        row = min(settings.stages[0].seq_len, teacher.model.context_limit() or math.inf)
        own |= {f"{prefix}window": max(1, min(kind.window, row // 4)), f"{prefix}sinks": kind.sinks}
    # A bare option is for the new mixer alone. One that only other mixers have is left out, as in any sweep.
    of_others = {name for other in MIXERS for name in option_types(other)} - option_types(located).keys()
    for key, value in arrays.flatten(changes).items():
        name = key.removeprefix(_OPTIONS)
        if key == name or "." in name:
            own[key] = value
        elif name not in of_others:
            own[prefix + name] = value
    return with_model_of(settings, teacher, own)


def _sample(settings: Settings, teacher: TrainedModel, reporter: Reporter) -> np.ndarray:
    """Rows from all over the training text. They do not depend on the seed."""
    with blaming_data():
        sources = [it.corpus.train for it in load_mixture(settings.data, Quiet(reporter), teacher.tokenizer)]
    length = min(_SAMPLE_LENGTH, settings.stages[0].seq_len, *map(len, sources))
    rows = []
    for number in range(_SAMPLE_ROWS):
        text = sources[number % len(sources)]
        start = (len(text) - length) * (2 * number + 1) // (2 * _SAMPLE_ROWS)
        rows.append([*teacher.tokenizer.prompt_start, *text[start : start + length]][:length])
    return np.array(rows, np.int32)


def _kept_weights(teacher: TrainedModel, student: Stack) -> dict[str, np.ndarray]:
    """Those of the teacher that the student has too. A kind of attention keeps those of its mixers."""
    return growing.transfer(teacher.params, teacher.model, student).kept


def _started(
    student: Stack, drawn: Params, running: Blockwise, blocks: Sequence[int], rows: np.ndarray, reporter: Reporter
) -> Params:
    """With the new mixers of `blocks` started from the attention that they replace."""
    weights = dict(drawn)
    streams = running.inputs(rows, with_first_tokens(rows.shape))
    with reporter.task("starting the mixers", len(blocks)) as advance:
        for number, stream in zip(range(max(blocks) + 1), streams, strict=False):
            if number in blocks:
                part = f"block_{number}"
                theirs = running.stored[part]
                weights[part] = started_from_attention(student, drawn[part], running.model, theirs, number, stream)
                advance(1)
    return weights


def _mixer_weights(model: Stack, blocks: Sequence[int]) -> list[str]:
    plan = arrays.flatten(arrays.split(model.plan(), [f"block_{number}" for number in blocks])[0])
    return [name for name, parameter in plan.items() if parameter.role == "mixer"]


def with_taught_stages(settings: Settings, teacher: TrainedModel) -> Settings:
    """The stages, with what depends on the teacher and on the swapped blocks written out."""
    student = cast(Stack, build_model(settings, 1))
    blocks = swapped_blocks(cast(Stack, teacher.model), student)
    if not blocks:
        raise UserError("This model has the teacher's mixers. Leave --init-from out, or give it a student.")
    kept = _kept_weights(teacher, student) if settings.swap_start == "teacher" else {}
    new = [name for name in _mixer_weights(student, blocks) if name not in kept]
    size = _matrix_size(teacher)
    stages = []
    for stage in settings.stages:
        matches_blocks = isinstance(build_objective(stage), MatchBlocks)
        if matches_blocks and not stage.objective.get("blocks"):
            stage = dataclasses.replace(stage, objective=stage.objective | {"blocks": blocks})
        rate = float(f"{stage.optimizer.learning_rate * size:.3g}")
        stage = dataclasses.replace(stage, optimizer=dataclasses.replace(stage.optimizer, learning_rate=rate))
        if training := _with_new(stage, new):
            stages.append(training)
    if not stages:
        raise UserError("The new mixer has no weights of its own to train. Leave --stage out.")
    return dataclasses.replace(settings, stages=tuple(stages))


def _with_new(stage: StageSettings, new: Sequence[str]) -> StageSettings | None:
    """The stage with those names in place of NEW, or None if that leaves it nothing to train."""
    if NEW not in stage.train:
        return stage
    if train := tuple(name for pattern in stage.train for name in (new if pattern == NEW else [pattern])):
        return dataclasses.replace(stage, train=train)
    return dataclasses.replace(stage, train=stage.adapt, adapt=()) if stage.adapt else None


def _matrix_size(teacher: TrainedModel) -> float:
    """The root mean square of a typical hidden matrix. It differs tenfold between published models."""
    weights, plan = arrays.flatten(teacher.params), arrays.flatten(teacher.model.plan())
    norms = [np.linalg.norm(it) / it.size**0.5 for name, it in weights.items() if plan[name].hidden_matrix]
    return float(np.median(norms))

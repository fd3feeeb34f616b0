"""`--swap`: a run starts as its teacher, with another mixer in place of some of its attention."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.data.mixture import load_mixture
from ssmjax.errors import UserError, blaming_data
from ssmjax.inference.blockwise import Blockwise
from ssmjax.inference.recall_need import recall_needs
from ssmjax.inference.trained import TrainedModel
from ssmjax.models import growing
from ssmjax.models.from_attention import started_from_attention, with_first_tokens
from ssmjax.models.mixers.attention import Attention
from ssmjax.models.mixers.registry import option_types, short_name
from ssmjax.models.parameters import draw
from ssmjax.models.registry import build_model
from ssmjax.models.stack import Stack
from ssmjax.objectives.distillation import MatchBlocks
from ssmjax.objectives.registry import build_objective
from ssmjax.reporting import Quiet, Reporter
from ssmjax.runs.manifest import Manifest
from ssmjax.settings import recipes
from ssmjax.settings.schema import Settings, StageSettings
from ssmjax.training.warm_start import with_model_of

NEW = "new"  # in a stage's `train`: the weights that the teacher lacks

_KEPT_SHARE = 2 / 15  # of the blocks, which keep their attention unless a count is given
_SINK_MAKERS = 2
_SAMPLE_ROWS = 8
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
    settings = _within_context(settings, model, changes)

    keeping = len(candidates) - count
    kept = [candidates[(n + 1) * len(candidates) // keeping - 1] for n in range(keeping)]
    if stored and len(names := stored.settings["model"].get("mixers", ())) == model.depth:
        kept = [number for number in candidates if names[number] == "attention"]
    with_student = _with_swapped(settings, teacher, swap.mixer, set(candidates) - set(kept), changes)
    student = cast(Stack, build_model(with_student, 1))  # which finds mistakes in the mixer before any slow work
    if stored:
        return with_student, {}

    rows = _sample(with_student, teacher, reporter)
    running = Blockwise.of(model, teacher.params)
    why = "evenly spaced"
    if kept and settings.swap_choice == "recall":
        mixer = student.built_mixers()[swapped_blocks(model, student)[0]]
        # The first blocks make the sink that later attention rests on. Another kind of mixer would spoil it.
        first = [] if isinstance(mixer, Attention) else candidates[: min(_SINK_MAKERS, keeping // 4)]
        needs = recall_needs(running, candidates[len(first) :], rows, reporter)
        kept = first + sorted(sorted(needs, key=needs.__getitem__)[count:])
        why = "which need it most for recall" + ", or make the sink" * bool(first)
        with_student = _with_swapped(settings, teacher, swap.mixer, set(candidates) - set(kept), changes)
    remaining = f"Attention stays in blocks {', '.join(map(str, kept))}, {why}." if kept else "No attention stays."
    reporter.note(f"{count} of {model.depth} blocks get {short_name(swap.mixer)}. {remaining}")
    return with_student, _first_weights(with_student, teacher, running, rows, reporter)


def _check(swap: Swap, candidates: Sequence[int], teacher: TrainedModel, changes: Mapping[str, Any]) -> None:
    if not candidates:
        raise UserError(f"{teacher} has no attention to swap. Give --teacher a transformer.")
    if swap.mixer == "attention":
        raise UserError("--swap attention would change nothing. Name another mixer, such as window_state or deltanet.")
    if key := next((key for key in ("data.tokenizer", "data.add_tokens") if key in changes), None):
        raise UserError(f"A student has its teacher's tokenizer. Leave {key} out.")
    if key := next((key for key in changes if key.startswith("model.") and not _may_differ(key)), None):
        raise UserError(f"A student is its teacher with other mixers, which --swap names. Leave {key} out.")


def _may_differ(key: str) -> bool:
    return key.split(".")[1] in ("mixer_options", "dropout")


def _within_context(settings: Settings, teacher: Stack, changes: Mapping[str, Any]) -> Settings:
    limit = teacher.context_limit()
    if not any(key.endswith("seq_len") for key in changes):
        stages = (dataclasses.replace(it, seq_len=min(it.seq_len, limit or it.seq_len)) for it in settings.stages)
        settings = dataclasses.replace(settings, stages=tuple(stages))
    teacher.check_window(max(stage.seq_len for stage in settings.stages))
    return settings


def _with_swapped(
    settings: Settings, teacher: TrainedModel, mixer: str, blocks: set[int], changes: Mapping[str, Any]
) -> Settings:
    names = [mixer if number in blocks else name for number, name in enumerate(teacher.model.block_mixers())]
    own: dict[str, Any] = {"model.mixers": names[:1] if len(set(names)) == 1 else names}
    data = dataclasses.replace(settings.data, tokenizer=teacher.settings.data.tokenizer)
    settings = recipes.change(dataclasses.replace(settings, model={}, data=data), own)
    # An option such as `window` is meant for the new mixer, and not for the attention that stays.
    options = option_types(settings.model["mixers"][min(blocks)])
    for key, value in changes.items():
        name = key.removeprefix(_OPTIONS)
        own[f"{_OPTIONS}{short_name(mixer)}.{name}" if key != name and name in options else key] = value
    settings = with_model_of(settings, teacher, own)
    # A teacher's "no window" must not replace the new mixer's default.
    merged = arrays.flatten(settings.model["mixer_options"]).items()
    unset = [name for name, it in merged if name.rpartition(".")[2] in ("window", "sinks") and not it]
    kept = {name: it for name, it in merged if name not in unset or _OPTIONS + name in own}
    return dataclasses.replace(settings, model=settings.model | {"mixer_options": arrays.unflatten(kept)})


def _sample(settings: Settings, teacher: TrainedModel, reporter: Reporter) -> np.ndarray:
    """Rows from all over the training text. They do not depend on the seed, so a sweep's seeds swap the same blocks."""
    with blaming_data():
        sources = [it.corpus.train for it in load_mixture(settings.data, Quiet(reporter), teacher.tokenizer)]
    length = min(_SAMPLE_LENGTH, settings.stages[0].seq_len, *map(len, sources))
    rows = []
    for number in range(_SAMPLE_ROWS):
        text = sources[number % len(sources)]
        start = (len(text) - length) * (2 * number + 1) // (2 * _SAMPLE_ROWS)
        rows.append([*teacher.tokenizer.prompt_start, *text[start : start + length]][:length])
    return np.array(rows, np.int32)


def _first_weights(
    settings: Settings, teacher: TrainedModel, running: Blockwise, rows: np.ndarray, reporter: Reporter
) -> Params:
    student = cast(Stack, build_model(settings, 1))
    blocks = swapped_blocks(running.model, student)
    found = growing.transfer(teacher.params, teacher.model, student)
    plan = student.plan()
    in_mixers = _mixer_weights(student, blocks)
    if settings.swap_start == "random":
        return draw(plan, settings.seed, arrays.split(arrays.unflatten(found.kept), in_mixers)[1])
    weights = draw(plan, settings.seed, arrays.unflatten(found.kept))
    if found.kept.keys() & in_mixers:  # a kind of attention, which has the teacher's weights as they are
        return weights
    with reporter.task("starting the mixers", len(blocks)) as advance:
        for number, stream in zip(
            range(max(blocks) + 1), running.inputs(rows, with_first_tokens(rows.shape)), strict=False
        ):
            if number in blocks:
                part = f"block_{number}"
                weights[part] = started_from_attention(
                    student, weights[part], running.model, teacher.params[part], number, stream
                )
                advance(1)
    return weights


def _mixer_weights(model: Stack, blocks: Sequence[int]) -> list[str]:
    plan = arrays.flatten(arrays.split(model.plan(), [f"block_{number}" for number in blocks])[0])
    return [name for name, parameter in plan.items() if parameter.role == "mixer"]


def with_taught_stages(settings: Settings, teacher: TrainedModel, changes: Mapping[str, Any]) -> Settings:
    """The stages, with what depends on the teacher and on the swapped blocks written out."""
    student = cast(Stack, build_model(settings, 1))
    blocks = swapped_blocks(cast(Stack, teacher.model), student)
    if not blocks:
        raise UserError("This model has the teacher's mixers. Leave --init-from out, or give it a student.")
    kept = growing.transfer(teacher.params, teacher.model, student).kept if settings.swap_start == "teacher" else {}
    new = [name for name in _mixer_weights(student, blocks) if name not in kept]
    size = _matrix_size(teacher)
    stages = []
    for stage in settings.stages:
        matches_blocks = isinstance(build_objective(stage), MatchBlocks)
        if matches_blocks and not stage.objective.get("blocks"):
            stage = dataclasses.replace(stage, objective=stage.objective | {"blocks": blocks})
        if not {"optimizer.learning_rate", f"stages.{stage.name}.optimizer.learning_rate"} & changes.keys():
            rate = float(f"{stage.optimizer.learning_rate * size:.2g}")
            stage = dataclasses.replace(stage, optimizer=dataclasses.replace(stage.optimizer, learning_rate=rate))
        if stage := _training(stage, new):
            stages.append(stage)
    if not stages:
        raise UserError("The new mixer has no weights of its own to train. Leave --stage out.")
    return dataclasses.replace(settings, stages=tuple(stages))


def _training(stage: StageSettings, new: Sequence[str]) -> Any:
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

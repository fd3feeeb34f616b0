"""Learning from a teacher: to give what each of its mixers gives, or what its logits do."""

import functools
import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, cast

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

import ssmjax
from ssmjax.arrays import Batch, Params, State
from ssmjax.data.feeds import Feed
from ssmjax.data.run_data import RunData
from ssmjax.errors import UserError
from ssmjax.hardware.devices import resolve_precision
from ssmjax.models.contract import LanguageModel
from ssmjax.models.from_attention import with_first_tokens
from ssmjax.models.mixers.base import Stream
from ssmjax.models.stack import Stack
from ssmjax.objectives.contract import Context, FrozenModel, Objective, Terms
from ssmjax.ops.losses import Mean, cross_entropy, divergence, in_chunks, mean
from ssmjax.settings.schema import Precision, StageSettings
from ssmjax.settings.validation import Natural

_LOGITS_AT_ONCE = 2**25  # of each model

# While one caller holds a teacher, the others get that one.
_teachers: weakref.WeakValueDictionary[tuple[str, str], Any] = weakref.WeakValueDictionary()


def load_teacher(path: str, precision: Precision) -> "ssmjax.TrainedModel":
    if not path:
        raise UserError("This recipe learns from a teacher. Give --teacher RUN, such as one from `ssmjax import hf`.")
    key = os.path.abspath(path), resolve_precision(precision)
    try:
        return _teachers.get(key) or _teachers.setdefault(key, ssmjax.load(path, precision=key[1]))
    except UserError as error:
        raise UserError(
            f"The teacher cannot be opened. {error} Give that with --teacher; a model from the hub needs "
            "`ssmjax import hf` first."
        ) from error


@dataclass(frozen=True, kw_only=True)
class _Taught(Objective):
    teacher: str = ""  # a run, or an export

    follows_state = False

    def frozen_weights(self, model: LanguageModel) -> Mapping[str, Any]:
        teacher = load_teacher(self.teacher, model.precision)
        self.check_teacher(model, teacher.model)
        return {"teacher": teacher}

    def check_teacher(self, model: LanguageModel, teacher: LanguageModel) -> None:
        if teacher.vocabulary_size != model.vocabulary_size:
            raise UserError(
                f"The teacher has {teacher.vocabulary_size:,} tokens, and this model {model.vocabulary_size:,}. "
                "Give --init-from a model with the teacher's tokenizer."
            )

    def feed(self, stage: StageSettings, model: LanguageModel, data: RunData, seed: list[int]) -> Feed:
        if load_teacher(self.teacher, model.precision).tokenizer.fingerprint != data.tokenizer.fingerprint:
            raise UserError("The teacher has another tokenizer. Give --init-from a model with the teacher's.")
        return super().feed(stage, model, data, seed)

    def can_score(self, model: LanguageModel, params: Params) -> bool:
        return False  # a student is evaluated without its teacher


@dataclass(frozen=True, kw_only=True)
class MatchBlocks(_Taught):
    """Each mixer reads what the teacher's reads, and learns to give what that gives. So they all learn at once."""

    blocks: tuple[Natural, ...] = ()  # none: all

    main_score: ClassVar[str] = "block_error"

    def suits(self, model: LanguageModel) -> bool:
        return isinstance(model, Stack)

    def check_teacher(self, model: LanguageModel, teacher: LanguageModel) -> None:
        super().check_teacher(model, teacher)
        if any(getattr(teacher, size, None) != getattr(model, size) for size in ("depth", "width")):
            raise UserError("match_blocks needs a teacher with this model's depth and width. Use match_logits alone.")

    def parts(self, model: LanguageModel) -> tuple[str, ...]:
        depth = len(model.block_mixers())
        if max(self.blocks, default=0) >= depth:
            raise UserError(f"objective.blocks has {max(self.blocks)}. Give numbers from 0 to {depth - 1}.")
        return tuple(f"block_{number}" for number in self.blocks or range(depth))

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        teacher, teachers_params = cast(Stack, context.frozen["teacher"].model), context.frozen["teacher"].params
        tokens, mask = batch["tokens"][:, :-1], batch["mask"][:, 1:]
        numbers = self.blocks or range(teacher.depth)
        segments = with_first_tokens(tokens.shape)
        x = teacher.embed(teachers_params, tokens, segments)
        errors = []
        for number in range(max(numbers) + 1):
            if number in numbers:
                read = teacher.mixer_input(teachers_params, number, x)
                wanted, _ = teacher.mix(teachers_params, number, read, segments=segments)
                error: Any = functools.partial(_relative_error, model, number)
                error = jax.checkpoint(error) if model.rematerialize else error
                errors.append(error(params, read, wanted, x, mask))
            x, _ = teacher.block(teachers_params, number, x, segments=segments)
        average = Mean(jnp.mean(jnp.stack(errors)), jnp.sum(mask, dtype=jnp.float32))
        return dict.fromkeys(("loss", "block_error"), average), None


def _relative_error(
    model: Any,
    number: int,
    params: Params,
    read: Stream,
    wanted: Stream,
    stream: Stream,
    mask: Bool[Array, "batch time"],
) -> Float[Array, ""]:
    """Of one mixer: 1 if it gives zeros. Each token's error counts against its stream, as the next norm will see it."""
    given, _ = model.mix(params, number, read, segments=with_first_tokens(mask.shape))
    weights = mask / (jnp.square(stream + wanted).sum(axis=-1) + 1e-12)
    missed, whole = (jnp.sum(weights * jnp.square(it).sum(axis=-1)) for it in (given - wanted, wanted))
    return missed / (whole + 1e-12)


@dataclass(frozen=True, kw_only=True)
class MatchLogits(_Taught):
    """The KL divergence from the teacher's next-token distribution to the model's."""

    def __call__(self, model: LanguageModel, params: Params, batch: Batch, context: Context) -> tuple[Terms, State]:
        teacher: FrozenModel = context.frozen["teacher"]
        tokens, targets, mask = batch["tokens"][:, :-1], batch["tokens"][:, 1:], batch["mask"][:, 1:]
        key = context.key if context.training else None
        features, _ = model.features(params, tokens, model.initial_state(len(tokens)), key=key)
        theirs, _ = teacher.model.features(teacher.params, tokens, teacher.model.initial_state(len(tokens)))
        kl, loss, teachers_loss = compare_logits(FrozenModel(model, params), teacher, features, theirs, targets)
        terms = {"loss": kl, "kl": kl, "next_token": loss, "teacher_next_token": teachers_loss}
        return {name: mean(values, mask) for name, values in terms.items()}, None


def compare_logits(
    student: FrozenModel, teacher: FrozenModel, features: Stream, theirs: Stream, targets: Array
) -> tuple[Array, Array, Array]:
    """At each position: the KL, the student's loss and the teacher's. Only a few positions' logits exist at once."""

    def compare(features: Stream, theirs: Stream, targets: Array) -> tuple[Array, Array, Array]:
        logits = student.model.logits(student.params, features)
        wanted = teacher.model.logits(teacher.params, theirs)
        watched = jax.lax.stop_gradient(logits)
        return divergence(wanted, logits), cross_entropy(watched, targets), cross_entropy(wanted, targets)

    chunks = math.ceil(targets.size * student.model.vocabulary_size / _LOGITS_AT_ONCE)
    return in_chunks(compare, chunks, features, theirs, targets)

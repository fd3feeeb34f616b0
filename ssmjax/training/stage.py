"""A stage made ready to run: its objective, trainable parts, inputs and state."""

import functools
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np

from ssmjax import arrays
from ssmjax.arrays import Batch, Params
from ssmjax.data.counts import HeldOut
from ssmjax.data.feeds import Batches, Feed, Layout
from ssmjax.data.run_data import RunData
from ssmjax.errors import UserError, blaming_data
from ssmjax.hardware.hosts import own_copies, to_host
from ssmjax.hardware.mesh import Placement, place
from ssmjax.models.adapters import ADAPTERS, adapter_plan, merged
from ssmjax.models.contract import LanguageModel
from ssmjax.models.parameters import Parameter, Plan, draw
from ssmjax.models.storage import for_model, in_bf16, large_matrices
from ssmjax.objectives.contract import Objective
from ssmjax.objectives.frozen import OF_OBJECTIVE, Loaded, load_frozen, located_options, pack
from ssmjax.objectives.registry import build_objective
from ssmjax.settings.schema import OptimizerSettings, Settings, StageSettings
from ssmjax.training.optimizers import Rates, build_optimizer, initial_state, peak_rate, without_rates
from ssmjax.training.schedules import decay_factor, in_steps, learning_rate_factor
from ssmjax.training.selection import parts_of, select
from ssmjax.training.sparse import on_used_rows, sparse_table
from ssmjax.training.step import RepeatedInput, Step, StepInput, TrainState, build_step, repeat


# JAX compiles again for each new function, so runs that differ only in their rates, seed or steps share this one.
@functools.lru_cache(16)
def _step_function(
    model: LanguageModel, objective: Objective, optimizer: OptimizerSettings, expand: Any, table: str | None
) -> Step:
    """`table` is updated only in the rows that a batch uses."""
    optimizer_at = functools.partial(build_optimizer, optimizer, model, undecayed=table)
    step = build_step(model, objective, optimizer_at, optimizer)
    step = on_used_rows(step, model, objective, optimizer, table) if table else step
    return step if expand is None else repeat(step, expand)


@dataclass(frozen=True, eq=False, kw_only=True)
class Stage:
    """`build_stage` makes one. Each name in `trainable` and `frozen` is a whole part's, or a weight's dotted one."""

    settings: StageSettings
    run: Settings
    model: LanguageModel
    objective: Objective
    feed: Feed
    placement: Placement
    micro_batch: int  # the batch size, unless that does not fit the device
    plan: Plan  # the model's, and that of any adapters
    trainable: tuple[str, ...]
    frozen: tuple[str, ...]  # the other weights that the objective reads
    adapted: dict[str, Parameter]  # the matrices that have adapters
    of_objective: dict[str, Loaded]
    expand: Callable[[Any, Batch], Batch] | None  # makes a batch on the device, where one call takes many steps
    resident: list[Any] = field(default_factory=list)  # the training tokens while on the devices. Copies share it

    def with_settings(self, settings: StageSettings) -> "Stage":
        """With other steps or another schedule. It shares this stage's feed, and can take over its compiled step."""
        return replace(self, settings=settings)

    def with_micro_batch(self, size: int, rematerialize: bool) -> "Stage":
        return replace(self, micro_batch=size, model=replace(self.model, rematerialize=rematerialize))

    @functools.cached_property
    def parts(self) -> tuple[str, ...]:
        return (*self.objective.parts(self.model), ADAPTERS) if self.adapted else self.objective.parts(self.model)

    @functools.cached_property
    def trained_parts(self) -> tuple[str, ...]:
        return parts_of(self.trainable)

    @functools.cached_property
    def learning_rate(self) -> float | None:
        return peak_rate(self.settings.optimizer)

    @property
    def holds_bf16(self) -> bool:
        """Whether the frozen matrices are in bf16."""
        if self.run.frozen_precision == "auto":
            return bool(self.adapted or self.of_objective) and self.model.precision == "bf16"
        return self.run.frozen_precision == "bf16"

    @property
    def layout(self) -> Layout:
        pieces = self.settings.accumulation * self.settings.batch_size // self.micro_batch
        return Layout(pieces, self.micro_batch, self.placement.device_count, jax.process_count(), jax.process_index())

    def stored_once(self, weights: Params) -> tuple[str, ...]:
        """The names of the `weights` that its checkpoints share. In ordinary training, each holds them all."""
        if not (self.adapted or self.of_objective or self.holds_bf16):
            return ()
        unread = [part for part in weights if part not in self.parts]
        return (*(name for name in self.frozen if name.partition(".")[0] in weights), *unread)

    def objective_bytes(self) -> tuple[int, int]:
        """What its objective's weights take on the host, and the least that they add on the devices."""
        on_host = sum(it.nbytes for entry in self.of_objective.values() for it in entry.weights.values())
        shared_at_most = 4 * arrays.count(arrays.split(self.plan, self.frozen)[0])
        return on_host, max(0, on_host - shared_at_most) // (2 if self.holds_bf16 else 1)

    def notes(self) -> list[str]:
        """What to tell the user about its weights before training."""
        name, lines = self.settings.name, []
        if self.adapted:
            count, held = arrays.count(self.plan[ADAPTERS]), "bf16" if self.holds_bf16 else "fp32"
            others = arrays.count(arrays.split(self.plan, self.trainable)[0]) - count
            in_full = f" and {others:,} of the model" if others else ""
            lines.append(f"Stage {name} trains {count:,} weights of adapters{in_full}. The rest are frozen in {held}.")
        if self._sparse_table() and not self.objective.declares_tokens():
            lines.append(
                f"Stage {name} updates whole tables in spite of optimizer.sparse_tables, "
                "because its objective has no tokens_read."
            )
        return lines

    def lr_factor(self, step: int) -> float:
        return learning_rate_factor(self.settings.schedule, step, self.settings.steps)

    def decay_factor(self, step: int) -> float:
        return decay_factor(self.settings, step, self.feed.steps_an_epoch)

    def inputs(self, step: int, count: int = 1) -> StepInput | RepeatedInput:
        """For `count` steps from `step`, which counts from 1. A pure function of the seed, the stage and those."""
        return self._inputs([self.feed.batch(step + turn, self.layout) for turn in range(count)], step)

    def _inputs(self, batches: list[Batch], first: int) -> StepInput | RepeatedInput:
        each = [self._input(batch, step) for step, batch in enumerate(batches, first)]
        if self.run.steps_per_call == 1:
            return each[0]._replace(batch=self.placement.join_rows(batches[0], self.placement.by_rows))
        steps = jax.tree.map(lambda *x: np.stack(x), *each, *each[-1:] * (self.run.steps_per_call - len(each)))
        if not self.resident:
            tokens = self.feed.resident
            self.resident.append(None if tokens is None else place(tokens, self.placement.everywhere))
        batch = self.placement.join_rows(steps.batch, self.placement.by_rows_of_steps)
        return RepeatedInput(steps._replace(batch=batch), np.int32(len(each)), self.resident[0])

    def _input(self, batch: Batch, step: int) -> StepInput:
        keys = np.random.SeedSequence([*_entropy(self.settings, self.run), 1, step]).generate_state(
            2 * self.layout.pieces
        )
        rates = Rates.of(self.settings.optimizer, self.lr_factor(step), self.decay_factor(step), step)
        return StepInput(batch, keys.reshape(-1, 2), rates)

    def held_out_batches(self, text: HeldOut) -> Batches:
        return self.feed.held_out(text, self.layout).at_most(self.settings.evaluated_batches)

    def close(self) -> None:
        """Take its data off the devices."""
        self.resident.clear()

    def enter(self, weights: Params) -> Params:
        """What it starts from, given what the stage before it left: that one's adapters are merged in."""
        return self.complete(merged(weights))

    @staticmethod
    def params(state: TrainState, frozen: Params) -> Params:
        """The model's weights and any adapters, as it holds them on the devices."""
        return arrays.merge(arrays.split(frozen, (OF_OBJECTIVE,))[1], state.params)

    def merged(self, weights: Params, params: Params) -> Params:
        """Plain host weights, as any model takes them: the checkpoint's `weights`, with what `params` has learned."""
        return merged(arrays.merge(weights, to_host(arrays.split(params, self.trainable)[0])))

    def for_decoding(self, params: Params, copy: bool = False) -> Params:
        """The language parts as the model takes them. On one device, so that decoding starts no collective.

        A `copy` goes by way of the host. It then has no sharding, for which decoding would compile a second time.
        """
        params = arrays.split(params, (*self.model.language_parts(), ADAPTERS))[0]
        if copy or jax.process_count() > 1:
            params = jax.device_put(to_host(params))
        elif jax.device_count() > 1:
            params = jax.device_put(params, jax.local_devices()[0])
        return for_model(self.model, params)

    def complete(self, weights: Params) -> Params:
        """`weights`, plus fresh ones for whatever this stage needs and they lack."""
        needed = {name: self.plan[name] for name in self.parts if name in self.trained_parts or name not in weights}
        if self.adapted:
            needed[ADAPTERS] = adapter_plan(self.adapted, self.settings.adapter_rank, weights)
        return draw(needed, self.run.seed, weights)

    def trace(self, weights: Params, inputs: StepInput | RepeatedInput | None = None) -> Any:
        """The step, traced for the shapes of these weights and inputs, or of the largest. It moves no weights."""
        inputs = inputs or self._inputs([self.feed.largest(self.layout)], 1)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), (*self._arguments(weights), inputs))
        if self.holds_bf16:
            shapes = shapes[0], jax.eval_shape(self._in_bf16, shapes[1]), shapes[2]
        everywhere: Any = self.placement.everywhere
        state, frozen = self._shardings(*shapes[:2])
        rows: Any = self.placement.by_rows if self.run.steps_per_call == 1 else self.placement.by_rows_of_steps
        given: Any = StepInput(rows, everywhere, everywhere)
        given = given if self.run.steps_per_call == 1 else RepeatedInput(given, everywhere, everywhere)
        table = self._sparse_table() if self.objective.declares_tokens() else None
        step = jax.jit(
            _step_function(self.model, self.objective, without_rates(self.settings.optimizer), self.expand, table),
            in_shardings=(state, frozen, given),
            out_shardings=(state, everywhere),
            donate_argnums=0,
            keep_unused=bool(self.of_objective),  # what it leaves unread of a teacher takes memory too
        )
        with self.placement.splitting_rows():
            return step.trace(*shapes)

    def start(self, weights: Params, saved: dict[str, np.ndarray]) -> tuple[TrainState, Params]:
        """The state and the frozen parts, on the devices. `saved` is what `to_host` gave when a run stopped, if any."""
        state, frozen = self._arguments(weights)
        if saved:  # reshaped, because another device may have carried its rows in other pieces
            rest = {"optimizer": state.optimizer, "carried": state.carried}
            rest = jax.tree.map_with_path(lambda path, x: saved[_name(path)].reshape(x.shape) if x.size else x, rest)
            state = state._replace(**rest)
        else:
            state = state._replace(optimizer=initial_state(self.settings.optimizer, self.model, state.params, True))
        frozen = self._in_bf16(frozen) if self.holds_bf16 else frozen
        return place((state, frozen), self._shardings(state, frozen))

    def _arguments(self, weights: Params) -> tuple[TrainState, Params]:
        params, carried = arrays.split(weights, self.trainable)[0], None
        if self.settings.carry_state:
            fresh = self.model.initial_state(self.micro_batch)
            carried = jax.tree.map(lambda x: np.broadcast_to(x, (self.layout.pieces, *x.shape)), fresh)
        frozen = arrays.split(weights, (*self.frozen, OF_OBJECTIVE))[0]
        if self.of_objective and OF_OBJECTIVE not in frozen:
            frozen[OF_OBJECTIVE] = pack(self.of_objective, self.model, frozen, self.holds_bf16)
        return TrainState(params, initial_state(self.settings.optimizer, self.model, params, False), carried), frozen

    def _in_bf16(self, frozen: dict[str, Any]) -> Params:
        of_objective = {OF_OBJECTIVE: frozen[OF_OBJECTIVE].in_bf16()} if self.of_objective else {}
        return in_bf16(self.model, frozen) | of_objective

    def _sparse_table(self) -> str | None:
        trained = arrays.flatten(arrays.split(self.plan, self.trainable)[0])
        return sparse_table(self.model, self.settings.optimizer, trained)

    def _shardings(self, state: TrainState, frozen: Params) -> tuple[TrainState, Params]:
        params, optimizer, frozen = self.placement.of_weights((state.params, state.optimizer, frozen))
        return TrainState(params, optimizer, jax.tree.map(lambda _: self.placement.by_rows, state.carried)), frozen

    @staticmethod
    def to_host(state: TrainState) -> tuple[Params, dict[str, np.ndarray]]:
        """This process's share of the trainable weights and of the rest of the state. Orbax stores no empty array."""
        own = own_copies(state)
        rest = jax.tree.leaves_with_path({"optimizer": own.optimizer, "carried": own.carried})
        return own.params, {_name(path): leaf for path, leaf in rest if leaf.size}


def build_stage(settings: StageSettings, model: LanguageModel, data: RunData, run: Settings) -> Stage:
    """This checks everything that can be checked before compiling."""
    objective = build_objective(settings)
    trainable, frozen = select(settings, model, objective)
    plan = model.plan()
    adapted = {}
    if settings.adapter_rank and settings.adapt:
        chosen, _ = select(replace(settings, train=settings.adapt), model, objective)
        adapted = arrays.flatten(arrays.split(_matrices_to_adapt(model, chosen), trainable)[1])
    elif settings.adapter_rank:
        adapted = _matrices_to_adapt(model, trainable)
        trainable, frozen = (), objective.parts(model)
    if adapted:
        plan = plan | {ADAPTERS: adapter_plan(adapted, settings.adapter_rank)}
        trainable = (*trainable, ADAPTERS)
    if (settings.carry_state or settings.reset_at_documents) and not objective.follows_state:
        raise UserError(f"Stage {settings.name} can neither carry nor reset state. Set that for other stages only.")
    if settings.carry_state and model.context_limit():
        raise UserError("A model with a limited context cannot carry its state on. Leave carry_state out.")

    of_objective = load_frozen(objective, model)
    for name, entry in of_objective.items():
        data.hashes[f"frozen {name} of stage {settings.name}"] = entry.digest
    with blaming_data():
        feed = objective.feed(settings, model, data, [*_entropy(settings, run), 0])
    return Stage(
        settings=_written_out(settings, located_options(objective, of_objective), feed, run),
        run=run,
        model=model,
        objective=objective,
        feed=feed,
        placement=Placement(settings.batch_size, run.sharding),
        micro_batch=settings.batch_size,
        plan=plan,
        trainable=trainable,
        frozen=frozen,
        adapted=adapted,
        of_objective=of_objective,
        expand=feed.expand_on_device() if run.steps_per_call > 1 else None,
    )


def _matrices_to_adapt(model: LanguageModel, chosen: tuple[str, ...]) -> dict[str, Parameter]:
    matrices = arrays.flatten(arrays.split(large_matrices(model), chosen)[0])
    if not matrices:
        named = ", ".join(chosen[:3]) + (", ..." if len(chosen) > 3 else "")
        raise UserError(f"Adapters need matrices, and there is none in {named}. Leave adapter_rank out.")
    return matrices


def _written_out(settings: StageSettings, options: dict[str, Any], feed: Feed, run: Settings) -> StageSettings:
    """With every default, and with epochs as steps."""
    of_objective = {"name": str(settings.objective["name"]), **options}
    settings = replace(settings, objective=of_objective, optimizer=settings.optimizer.written_out())
    if run.budget:  # which sets the steps itself
        return replace(settings, epochs=None)
    return in_steps(settings, feed.steps_an_epoch) if settings.epochs else settings


def _entropy(settings: StageSettings, run: Settings) -> list[int]:
    """From the stage's name, so that it sees the same batches when it runs alone."""
    return [run.seed, zlib.crc32(settings.name.encode())]


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")

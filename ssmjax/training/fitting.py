"""Chooses the largest micro-batch whose compiled step fits the device."""

from typing import Any

from ssmjax import arrays
from ssmjax.arrays import Params
from ssmjax.errors import UserError
from ssmjax.hardware.memory import is_out_of_memory, memory_budget, memory_needed, most_memory_needed
from ssmjax.reporting import Reporter
from ssmjax.training.stage import Stage

_HOST_BYTES_A_TOKEN = 32


def stage_budget(stage: Stage, memory: str | None) -> int | None:
    """The bytes that its step may use on each device. What plainly cannot fit is refused before any of it is made."""
    settings = stage.settings
    used = 4 * arrays.count(arrays.split(stage.plan, stage.parts)[0])
    trained = 4 * arrays.count(arrays.split(stage.plan, stage.trainable)[0])
    tokens = settings.batch_size * settings.accumulation * settings.seq_len
    objective_on_host, objective_on_device = stage.objective_bytes()
    # The host keeps the weights, a copy of the state while it is saved, and a few batches.
    budget = memory_budget(memory, host_bytes=used + 3 * trained + objective_on_host + _HOST_BYTES_A_TOKEN * tokens)
    held = trained + (used - trained) // (2 if stage.holds_bf16 else 1) + objective_on_device
    if budget is None or (held + 2 * trained) / stage.placement.device_count <= budget:
        return budget
    if _HOST_BYTES_A_TOKEN * tokens > used + 3 * trained and not budget:
        raise UserError(f"Stage {settings.name} has no memory for {tokens:,} tokens a step. Lower --batch-size.")
    raise UserError(
        f"Stage {settings.name} has no memory for its {used // 4:,} parameters, with their gradients and optimizer "
        "state. Choose a smaller model, fine-tune with --set adapter_rank=16, or raise --memory if the run was given "
        "one; rematerialize would not help."
    )


def fit_to_memory(stage: Stage, weights: Params, memory: str | None, reporter: Reporter) -> Stage:
    budget = stage_budget(stage, memory)
    # A step that is sure to fit is left to be compiled beside everything else.
    if budget is None or (not memory and most_memory_needed(stage.trace(weights)) <= budget):
        return stage
    stage, compiled = fit(stage, weights, budget)
    how = f"{stage.layout.pieces} x {stage.micro_batch} rows a step" + ", rematerialized" * stage.model.rematerialize
    reporter.note(f"{stage.settings.name}: {how}, in {sum(memory_needed(compiled)) / 1e6:,.0f} MB.")
    return stage


def fit(stage: Stage, weights: Params, budget: int) -> tuple[Stage, Any]:
    """The stage with a `micro_batch` that fits, and its compiled step. A step keeps all of its rows.

    Splitting the batch adds little work, and rematerializing adds a third, so that comes last.
    """
    batch_size = stage.settings.batch_size
    sizes = [size for size in range(batch_size, 0, -stage.placement.device_count) if batch_size % size == 0]
    lasting = 0
    scratch_a_row = 0.0
    for size in sizes:
        # Scratch shrinks no faster than the rows do, so some sizes can be ruled out without compiling.
        if size != sizes[-1] and lasting + size * scratch_a_row > budget:
            continue
        stage = stage.with_micro_batch(size, stage.model.rematerialize)
        try:
            lasting, scratch = memory_needed(compiled := stage.trace(weights).lower().compile())
        except (RuntimeError, ValueError) as error:
            # A TPU's compiler refuses what will not fit.
            if not is_out_of_memory(error) or (size == sizes[-1] and stage.model.rematerialize):
                raise
            continue
        if lasting + scratch <= budget:
            return stage, compiled
        # Packed examples share a row, in which a GPT's scratch does shrink faster.
        scratch_a_row = scratch / size if stage.objective.reads_text else 0.0
    if not stage.model.rematerialize:
        return fit(stage.with_micro_batch(batch_size, rematerialize=True), weights, budget)
    raise UserError(
        f"Stage {stage.settings.name} needs {(lasting + scratch) / 1e6:,.0f} MB for one row on each device, even "
        f"with rematerialize, and may use {budget / 1e6:,.0f} MB. Raise --memory if the run was given one, "
        "lower --seq-len (for decisions or chat, objective.context_tokens), or choose a smaller model."
    )

"""A run's adapters as a LoRA adapter of PEFT, for the same model in transformers."""

import statistics
from pathlib import Path
from typing import cast

import numpy as np

from ssmjax import arrays
from ssmjax.convert import hf, vocabulary
from ssmjax.convert.hf import idle_block, layout
from ssmjax.convert.hf.config import CONFIG
from ssmjax.convert.hf.families import family_of, read_model
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.peft import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors, write_json, write_tensors
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.adapters import ADAPTERS, without_adapters
from ssmjax.models.stack import Stack
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder

_Factors = tuple[np.ndarray, np.ndarray]  # PEFT's A, [rank, in], and its B, [out, rank]
_WRAPPER = "base_model.model."
_CHANGES_NO_LOGITS = ("max_position_embeddings", "resid_pdrop", "embd_pdrop")


def write(trained: TrainedModel, folder: Path, reporter: Reporter, base: str | Path | None = None) -> None:
    """Without a `base` to name, the folder also gets the frozen weights, as transformers saves a model."""
    weights = _stored_weights(trained, reporter)
    frozen = trained.with_params(without_adapters(weights))
    family, model = family_of(trained.model, "peft")
    if base is None:
        hf.write(frozen, folder, reporter)
        reporter.note("The frozen weights are written beside the adapter. To leave them out, name them with --base.")
    else:
        family = _family_of_base(base, frozen)
        vocabulary.save_for_transformers(trained.tokenizer, model.context_limit(), folder)

    adapted = _factors_by_module(family, model, arrays.flatten(weights[ADAPTERS]))
    whole = _whole_modules(family, model, trained.params, adapted)
    adapted = {module: factors for module, factors in adapted.items() if module not in whole}
    if not adapted:
        raise UserError(f"PEFT cannot adapt any matrix that {trained} has adapters on. Use --format hf.")
    tensors = {f"{module}.weight": weight for module, weight in whole.items()}
    for module, factors in adapted.items():
        is_table = module == _table_module(family)
        names = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        tensors |= {f"{module}.{name}": factor for name, factor in zip(names, factors, strict=True)}
    write_tensors(folder / ADAPTER_WEIGHTS, {_WRAPPER + name: tensor for name, tensor in tensors.items()})

    ranks = {module: len(down) for module, (down, _) in adapted.items()}
    usual = statistics.mode(ranks.values())
    others = {module: rank for module, rank in ranks.items() if rank != usual}
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": None if base is None else str(base),
        "target_modules": list(adapted),
        "modules_to_save": list(whole) or None,
        "fan_in_fan_out": family.inputs_first,
        # PEFT scales by alpha over the rank, and we do not scale.
        "r": usual,
        "lora_alpha": usual,
        "rank_pattern": others,
        "alpha_pattern": others,
    }
    write_json(folder / ADAPTER_CONFIG, config)


def _stored_weights(trained: TrainedModel, reporter: Reporter) -> arrays.Params:
    """Its checkpoint is read again, since a loaded model has its adapters merged."""
    if trained.path and (run := RunFolder(trained.path)).exists():
        weights = run.snapshots.open(trained.progress.name, reporter).weights
        if ADAPTERS in weights:
            return weights
    raise UserError(
        f"{trained} has no adapters apart from its weights. Use --format hf, or export a run whose last stage was "
        "trained with --set adapter_rank=16."
    )


def _family_of_base(base: str | Path, frozen: TrainedModel) -> Family:
    """On any other weights or settings, the adapter would load and be wrong."""
    source, *_ = hf.locate(base, with_tokenizer=False)
    if source.adapter or not source.weights:
        raise UserError(f"{base} holds an adapter. Give --base a model without one, or leave --base out.")
    family, model = read_model(source.folder / CONFIG)
    if difference := _difference(family, model, source.weights, frozen):
        raise UserError(
            f"The adapters were not trained on {base}: its {difference} differs. "
            "Leave --base out, and the export will hold the weights that they were trained on."
        )
    return family


def _difference(family: Family, model: Stack, file: Path, frozen: TrainedModel) -> str | None:
    """The first setting or tensor that differs, once both models are written as this family."""
    own = cast(Stack, frozen.model)
    if type(own) is not type(model) or not family.has_mixers_of(own) or family.obstacles(own):
        return "kind of model"
    own, own_params = idle_block.added(family, own, frozen.params)
    model, params = layout.read_weights(family, model, layout.plain_tensors(family, file), file)
    theirs = family.write_config(model) | layout.write_weights(family, model, params)
    ours = family.write_config(own) | layout.write_weights(family, own, own_params)
    compared = (name for name in ours | theirs if name not in _CHANGES_NO_LOGITS)
    return next((name for name in compared if not np.array_equal(ours.get(name, ()), theirs.get(name, ()))), None)


def _table_module(family: Family) -> str:
    return _module(family, family.places["embedding.tokens"])


def _module(family: Family, tensor: str) -> str:
    return (tensor if tensor == layout.HEAD else family.prefix + tensor).removesuffix(".weight")


def _factors_by_module(family: Family, model: Stack, adapters: Tensors) -> dict[str, _Factors]:
    scales = dict.fromkeys(layout.doubled_weights(family, model), 2)
    ours = {
        weight: (adapters[f"{weight}.left"].T, scales.get(weight, 1) * adapters[f"{weight}.right"].T)
        for weight in arrays.flatten(model.plan())
        if f"{weight}.left" in adapters
    }
    found = {}
    for name, tensor in layout.tensor_table(family, model).items():
        weights = [piece.weight for piece in tensor.pieces if piece.weight in ours]
        if weights:
            is_as_ours = family.inputs_first or weights[0] in family.places  # those are neither split nor joined
            found[_module(family, name)] = ours[weights[0]] if is_as_ours else _joined(tensor, ours)
    return found


def _joined(tensor: layout.Tensor, ours: dict[str, _Factors]) -> _Factors:
    """Parts of one of our matrices share its A. Where a tensor joins several of ours, their ranks add up."""
    downs = [ours[weight][0] for weight, _ in tensor.pieces if weight in ours]
    down, start = np.concatenate(downs), 0
    ups = []
    for weight, rows in tensor.pieces:
        up = np.zeros((rows.stop - rows.start, len(down)), np.float32)
        if weight in ours:
            own = ours[weight][1][rows]
            up[:, start : start + own.shape[1]] = own
            start += own.shape[1]
        ups.append(up)
    return down, tensor.join(ups)


def _whole_modules(family: Family, model: Stack, merged: arrays.Params, adapted: dict[str, _Factors]) -> Tensors:
    """Those that PEFT cannot adapt rightly, each with its adapter merged in."""
    whole = {}
    # With an adapter on both the table and its tied head, PEFT's merge would add the change twice.
    if layout.is_tied(model) and _table_module(family) in adapted:
        whole[_module(family, layout.HEAD)] = merged["embedding"]["tokens"]
    if family.model_type == "mamba2":  # PEFT refuses these, because the fused kernel would pass an adapter by
        tensors = layout.write_weights(family, model, merged)
        whole |= {module: tensors[f"{module}.weight"] for module in adapted if module.endswith(".out_proj")}
    return whole

"""Our safetensors export: the weights of any model, a JSON sidecar, the tokenizer and the user's own code."""

import dataclasses
import json
import math
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from ssmjax import arrays
from ssmjax.convert import vocabulary
from ssmjax.convert.checks import checked_tensors, claimed_model, require
from ssmjax.convert.naming import PYTORCH, unwrap
from ssmjax.convert.privacy import last_name, without_folders
from ssmjax.data.tokenizers import load_tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.tensors import WEIGHTS, Tensors, read_config, read_tensors, write_json, write_tensors
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.contract import LanguageModel
from ssmjax.models.gpt import is_plain_gpt
from ssmjax.models.registry import model_settings
from ssmjax.reporting import Reporter
from ssmjax.runs import code
from ssmjax.runs.snapshots import Progress
from ssmjax.settings.schema import ServeSettings, Settings
from ssmjax.settings.validation import build

FORMAT_VERSION = 1
VERSION_KEY = "ssmjax_format"  # it also tells our sidecars from other trainers'
SIDECAR = "model.json"

# In `model_config`, a GPT's sizes go by the names that PyTorch trainers use.
SIZES = {
    "dim": "width",
    "max_seq_len": "context",
    "n_heads": "heads",
    "n_layers": "depth",
    "vocab_size": "vocabulary_size",
}
_TOTALS = ("steps", "tokens", "seconds")


def write(trained: TrainedModel, folder: Path, reporter: Reporter) -> None:
    model, tokenizer, progress = trained.model, trained.tokenizer, trained.progress
    settings = dataclasses.asdict(trained.settings) | {"model": model_settings(trained.settings, model)}
    del settings["samples"]  # their prompts may quote private text
    settings["serve"] = dataclasses.asdict(ServeSettings())  # its address is this machine's
    code.copy_into(folder, settings)
    settings = code.as_stored(settings)
    config, tensors = settings.pop("model"), arrays.flatten(trained.params)
    _check_portable(config)
    if is_plain_gpt(model):
        theirs = {ours: name for name, ours in SIZES.items()}
        config = {theirs.get(name, name): value for name, value in config.items()}
        # A stock PyTorch layer has one switch for all its biases, and a tied head is still in the state_dict.
        biased = model.norm_bias or model.linear_bias
        stock = dataclasses.replace(model, norm_bias=biased, linear_bias=biased, tied=False)
        tensors = PYTORCH.write(stock, trained.params)
    totals = {name: {key: stage[key] for key in _TOTALS} for name, stage in progress.stages.items()}
    progress = dataclasses.replace(progress, stages=totals, metrics_lines=0, sample_lines=0, window=trained.window)
    steps = sum(stage["steps"] for stage in totals.values()) or max(progress.part_steps.values(), default=0)
    reference = {key: getattr(tokenizer, key) for key in ("name", "vocabulary_size", "end_of_text", "fingerprint")}
    reference["name"] = last_name(tokenizer.name, tokenizer.name)
    provenance = {**trained.origin, "progress": dataclasses.asdict(progress)}
    sidecar = {
        "format": "safetensors",
        VERSION_KEY: FORMAT_VERSION,
        "exported_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "global_step": steps,
        "model_config": config,
        "checkpoint_config": without_folders(settings, tokenizer.name),
        "num_parameters": arrays.count(trained.params),
        "num_tensors": len(tensors),
        "tensor_names": list(tensors),
        "provenance": without_folders(provenance, tokenizer.name),
        "tokenizer_reference": reference,
    }
    write_tensors(folder / WEIGHTS, tensors)
    vocabulary.save(tokenizer, folder)
    write_json(folder / SIDECAR, sidecar)


def _check_portable(config: dict[str, Any]) -> None:
    """With the path, an export would show this machine's folders. Without it, it would be another model."""
    for name, value in config.items():
        if json.dumps(without_folders(value, None)) != json.dumps(value):
            raise UserError(
                f"model.{name} holds a path on this machine ({value}), and an export cannot carry that file. "
                "Keep its content in the model's weights or code, or give only the file's name."
            )


def read(file: Path, sidecar: Path) -> TrainedModel:
    stored, folder = read_config(sidecar), sidecar.parent
    if VERSION_KEY not in stored:
        raise UserError(f"{folder} is another trainer's. Make a run of it with `ssmjax import safetensors`.")
    try:
        if stored[VERSION_KEY] > FORMAT_VERSION:
            raise UserError(f"{folder} has export format {stored[VERSION_KEY]}. Upgrade ssmjax to open it.")
        config, names = stored["model_config"], [str(name) for name in stored["tensor_names"]]
        if config.keys() >= SIZES.keys():
            config = {SIZES.get(name, name): value for name, value in config.items()}
        settings = build(Settings, code.as_runnable(folder, stored["checkpoint_config"] | {"model": config}))
        progress = build(Progress, stored["provenance"]["progress"], "provenance.progress.")
        fingerprint = stored["tokenizer_reference"]["fingerprint"]
    except (KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{sidecar} is damaged ({error!r}). Copy it again, or export the run again.") from error
    _check_counts(progress, sidecar)
    model, tensors = claimed_model(settings.model, sidecar), read_tensors(file)
    require(names, tensors, file)
    params = (
        PYTORCH.read(model, unwrap(tensors, file), file) if is_plain_gpt(model) else _as_named(model, tensors, file)
    )
    tokenizer = load_tokenizer(folder)
    if tokenizer.fingerprint != fingerprint:
        raise UserError(f"The tokenizer in {folder} is not the one that was exported. Copy the whole folder again.")
    return TrainedModel(model, params, tokenizer, settings, progress)


def _check_counts(progress: Progress, sidecar: Path) -> None:
    counts: dict[str, Any] = {f"part_steps.{part}": steps for part, steps in progress.part_steps.items()}
    for name, stage in progress.stages.items():
        counts |= {f"stages.{name}.{key}": stage.get(key) if isinstance(stage, dict) else None for key in _TOTALS}
    if wrong := [name for name, it in counts.items() if type(it) not in (int, float) or not 0 <= it < math.inf]:
        raise UserError(
            f"{sidecar} is damaged (provenance.progress.{wrong[0]} is not a count). "
            "Copy it again, or export the run again."
        )


def _as_named(model: LanguageModel, tensors: Tensors, file: Path) -> arrays.Params:
    """A run may lack whole groups of weights, such as a DLM's later parts, but never some of a group."""
    groups = {name.rpartition(".")[0] for name in tensors}
    plan = arrays.flatten(model.plan())
    shapes = {name: parameter.shape for name, parameter in plan.items() if name.rpartition(".")[0] in groups}
    return arrays.unflatten(checked_tensors(tensors, shapes, file))

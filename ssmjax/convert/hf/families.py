"""Chooses the family of a config.json, or of one of our models."""

from pathlib import Path
from typing import Any, NamedTuple, cast

from ssmjax.convert.checks import claimed_model
from ssmjax.convert.hf import generation
from ssmjax.convert.hf.config import CONFIG, Config
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.gpt2 import GPT2
from ssmjax.convert.hf.granite import GRANITE
from ssmjax.convert.hf.llama import LLAMA, MISTRAL
from ssmjax.convert.hf.mamba2 import MAMBA2
from ssmjax.convert.hf.qwen import QWEN2, QWEN3, QWEN3_5
from ssmjax.errors import UserError
from ssmjax.formats.tensors import read_config
from ssmjax.models.contract import LanguageModel
from ssmjax.models.registry import built_in_name
from ssmjax.models.stack import Stack

# An export takes the first that fits.
FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, MISTRAL, QWEN2, QWEN3, MAMBA2, GRANITE, QWEN3_5)}
_TEXT_MODELS = {"qwen3_5": QWEN3_5.model_type}  # by the model_type of the whole, with its vision tower
_EXPERTS = ("num_local_experts", "num_experts", "n_routed_experts")

# In any family, these change no logits.
_HARMLESS = {
    # Notes of the program that wrote the file.
    *("_name_or_path", "name_or_path", "transformers_version", "_commit_hash", "_from_model_config"),
    *("transformers.js_config", "unsloth_version", "unsloth_fixed", "finetuning_task", "task_specific_params"),
    # How PyTorch runs it, and what it returns.
    *("dtype", "torch_dtype", "use_bfloat16", "torchscript", "tf_legacy_loss", "use_cache", "gradient_checkpointing"),
    *("attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_flash_attn_2_enabled"),
    *("chunk_size_feed_forward", "return_dict", "output_attentions", "output_hidden_states", "output_past"),
    # Training from scratch, and classifiers.
    *("initializer_range", "id2label", "label2id", "num_labels", "_num_labels", "problem_type", "is_decoder"),
    # These are read with the tokenizer.
    *("eos_token_id", "sep_token_id", "unk_token_id", "tokenizer_class", *generation.KEYS),
}
_REQUIRED = {
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "tie_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "pruned_heads": ({},),
}


def read_model(path: Path) -> tuple[Family, Stack]:
    """Every key of the file is honoured, known to be harmless, or refused."""
    if not path.is_file():
        raise UserError(f"{path.parent} has no {CONFIG}. Restore that, or try `ssmjax import safetensors`.")
    values = language_config(path).values
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        _refuse_experts(Config(values, path))
        raise UserError(
            f"{path} has the model_type {kind!r}, which ssmjax lacks. Choose a model of: {', '.join(FAMILIES)}."
        )
    if values.get("quantization_config"):
        raise UserError(f"{path} has a quantization_config. Choose a copy of the model in F32, F16 or BF16.")
    family = FAMILIES[kind]
    config = Config({**family.defaults, **values}, path)
    _refuse_experts(config)
    config.require(_REQUIRED)
    model = cast(Stack, claimed_model(family.read_settings(config), path))
    harmless, implied = {*_HARMLESS, *family.harmless}, family.write_config(model)
    config.require({name: (implied[name],) for name in config.unread(harmless) if name in implied})
    config.refuse_unread(harmless)
    return family, model


def language_config(path: Path) -> Config:
    """The config of a model for text, or the part for text of one that has a vision tower too."""
    values = read_config(path)
    text = Config(values, path).typed("text_config", dict)
    if text is None:
        return Config(values, path)
    outer = {name: value for name, value in values.items() if name != "text_config"}
    merged = outer | {name: value for name, value in text.items() if value is not None or name not in outer}
    merged["model_type"] = _TEXT_MODELS.get(str(values.get("model_type")), values.get("model_type"))
    # Either level may say so. A head that was saved with values of its own is untied again by them.
    merged["tie_word_embeddings"] = outer.get("tie_word_embeddings") or text.get("tie_word_embeddings")
    return Config(merged, path)


def _refuse_experts(config: Config) -> None:
    for name in _EXPERTS:
        if count := config.get(name):
            raise UserError(
                f"{config.path} describes a mixture of experts ({name} is {count!r:.20}), which ssmjax lacks. "
                "Choose a dense model, such as ibm-granite/granite-4.0-h-1b or Qwen/Qwen3.5-0.8B."
            )


class Fit(NamedTuple):
    family: Family | None
    reason: str = ""  # why there is none, to follow "This model"
    remedy: str = ""  # a sentence, if other values of its settings would give it one


def fit(model: LanguageModel) -> Fit:
    """The family that computes exactly what the model does. A subclass has none, since it may compute anything."""
    name, stack = built_in_name(model), cast(Stack, model)
    if not (of_its_kind := [family for family in FAMILIES.values() if family.model == name]):
        return Fit(None, f"is of the kind {model.__class__.__name__}")
    if not (candidates := [family for family in of_its_kind if family.has_mixers_of(stack)]):
        mixers = " and ".join(dict.fromkeys(model.block_mixers()))
        mixtures = [" with ".join(it.mixer for it in family.blocks.values()) for family in of_its_kind]
        return Fit(
            None, f"is a {name} of {mixers}", f"These model.mixers travel: {', '.join(dict.fromkeys(mixtures))}."
        )
    nearest = min(candidates, key=lambda family: len(family.obstacles(stack)))
    if not (obstacles := nearest.obstacles(stack)):
        return Fit(nearest)
    now = " and ".join(_assignment(it.setting, it.value) for it in obstacles)
    needed = " and ".join(_assignment(it.setting, it.fitting_value) for it in obstacles)
    return Fit(None, f"has {now}", f"Trained with {needed}, it would travel as {nearest.model_type}.")


def _assignment(setting: str, value: Any) -> str:
    """As `--set` takes it."""
    if isinstance(value, tuple):
        return f"{setting}={','.join(value)}"
    return f"{setting}={str(value).lower()}"


def family_of(model: LanguageModel, format: str) -> tuple[Family, Stack]:
    family, reason, remedy = fit(model)
    if family:
        return family, cast(Stack, model)
    if not remedy:
        needed = " with model.activation=gelu_tanh" if format == "gguf" else ""
        remedy = f"These recipes travel: hybrid-small, mamba2-small, transformer-small or gpt-nano{needed}."
    raise UserError(
        f"This model {reason}, which the {format} format cannot express. {remedy} "
        "To export it as it is, use --format safetensors."
    )

"""Chooses the family of a config.json, or of one of our models."""

from pathlib import Path
from typing import cast

from ssmjax.convert.checks import claimed_model
from ssmjax.convert.hf import generation
from ssmjax.convert.hf.config import CONFIG, Config
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.gpt2 import GPT2
from ssmjax.convert.hf.llama import LLAMA, MISTRAL
from ssmjax.convert.hf.mamba2 import MAMBA2
from ssmjax.errors import UserError
from ssmjax.formats.tensors import read_config
from ssmjax.models.contract import LanguageModel
from ssmjax.models.registry import built_in_name
from ssmjax.models.stack import Stack

FAMILIES = {family.model_type: family for family in (GPT2, LLAMA, MISTRAL, MAMBA2)}  # an export takes the first fit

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
    values = read_config(path)
    kind = values.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise UserError(
            f"{path} has the model_type {kind!r}, which ssmjax lacks. Choose a model of: {', '.join(FAMILIES)}."
        )
    if values.get("quantization_config"):
        raise UserError(f"{path} has a quantization_config. Choose a copy of the model in F32, F16 or BF16.")
    family = FAMILIES[kind]
    config = Config({**family.defaults, **values}, path)
    config.require(_REQUIRED)
    model = cast(Stack, claimed_model(family.read_settings(config), path))
    harmless, implied = {*_HARMLESS, *family.harmless}, family.write_config(model)
    config.require({name: (implied[name],) for name in config.unread(harmless) if name in implied})
    config.refuse_unread(harmless)
    return family, model


def family_of(model: LanguageModel, format: str) -> tuple[Family, Stack]:
    """A subclass has no family, since it may compute anything."""
    name, stack = built_in_name(model), cast(Stack, model)
    if not (of_its_kind := [family for family in FAMILIES.values() if family.model == name]):
        raise misfit(f"is of the kind {model.__class__.__name__}", format)
    reason: str | None = f"is a {name} of {' and '.join(dict.fromkeys(model.block_mixers()))}"
    for family in of_its_kind:
        if family.has_mixers_of(stack) and not (reason := family.lacks(stack)):
            return family, stack
    raise misfit(str(reason), format)


def misfit(reason: str, format: str) -> UserError:
    needed = " with model.activation=gelu_tanh" if format == "gguf" else ""
    return UserError(
        f"This model {reason}, which the {format} format cannot express. Use --format safetensors, "
        f"or train a recipe that fits: mamba2-small, transformer-small or gpt-nano{needed}."
    )

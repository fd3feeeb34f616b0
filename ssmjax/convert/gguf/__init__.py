"""A model as one GGUF file, for llama.cpp."""

from pathlib import Path
from typing import Any

from ssmjax.convert.gguf.architectures import architecture
from ssmjax.convert.gguf.chat import for_chat
from ssmjax.convert.gguf.library import library
from ssmjax.convert.gguf.storage import checked_dtype, write_file
from ssmjax.convert.gguf.tokens import describe_tokens
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.data.tokenizers.subword import SubwordTokenizer
from ssmjax.inference.sampling import model_defaults, sampling_for
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter

__all__ = ["checked_dtype", "write"]


def write(trained: TrainedModel, file: Path, reporter: Reporter, dtype: str = "f32") -> None:
    found = architecture(trained.model, trained.params)
    size = trained.tokenizer.vocabulary_size
    entries = {f"{found.name}.{key}": value for key, value in (found.sizes | {"vocab_size": size}).items()}
    entries |= _tokenizer_entries(trained.tokenizer, reporter)
    entries |= _sampling_entries(trained.tokenizer, found.sizes["context_length"])
    gguf = library()
    writer = gguf.GGUFWriter(file, found.name)
    for key, value in entries.items():
        is_unsigned = type(value) is int and not key.startswith("general.sampling.")
        writer.add_key_value(
            key, value, gguf.GGUFValueType.UINT32 if is_unsigned else gguf.GGUFValueType.get_type(value)
        )
    architectures = {name: member for member, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(architectures[found.name], found.sizes["block_count"])
    tensors = {names.get_name(name, (".weight", ".bias")) or name: it for name, it in found.tensors.items()}
    # Rows that only pad the vocabulary are left out: we never draw them, and llama.cpp would.
    tensors |= {name: tensors[name][:size] for name in ("token_embd.weight", "output.weight") if name in tensors}
    write_file(writer, tensors, dtype, reporter)


def _tokenizer_entries(tokenizer: Tokenizer, reporter: Reporter) -> dict[str, Any]:
    entries: dict[str, Any] = {}
    tokens = describe_tokens(tokenizer, reporter)
    if isinstance(tokenizer, SubwordTokenizer) and tokenizer.chat_template:
        tokens, entries["tokenizer.chat_template"] = for_chat(tokens, tokenizer, tokenizer.chat_template, reporter)
    return entries | {f"tokenizer.ggml.{key}": value for key, value in tokens.items()}


def _sampling_entries(tokenizer: Tokenizer, context: int) -> dict[str, Any]:
    """A model that has defaults gets every entry, or llama.cpp would add filters of its own."""
    if not model_defaults(tokenizer.generation).keys() - {"max_tokens", "stop"}:  # GGUF has no key for these two
        return {}
    sampling = sampling_for(tokenizer, {})
    entries = {
        "temp": float(sampling.temperature),
        "top_k": min(max(sampling.top_k or 0, 0), tokenizer.vocabulary_size),
        "top_p": float(sampling.top_p or 1),
        "min_p": float(sampling.min_p or 0),
    }
    if sampling.repetition_penalty:
        entries |= {"penalty_repeat": float(sampling.repetition_penalty), "penalty_last_n": context}
    return {f"general.sampling.{key}": value for key, value in entries.items()}

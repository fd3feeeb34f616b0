"""generation_config.json: how a model's makers want it sampled."""

from pathlib import Path
from typing import Any

from ssmjax.convert.hf.config import CONFIG, Config
from ssmjax.errors import blaming
from ssmjax.inference.sampling import GENERATION_KEYS, model_defaults

GENERATION_CONFIG = "generation_config.json"

# max_length only goes on into exports. Here the context limits a text's length.
_KEPT = ("do_sample", *GENERATION_KEYS, "max_length")
# Ways of decoding that we lack, with the values that turn each off.
_OFF: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha", "diversity_penalty"), (0,)),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids"), ([],)),
    "encoder_repetition_penalty": (1,),
    "token_healing": (False,),
}
# These change no token of a text. The penalty and early stopping are only for beams.
_HARMLESS = (
    *("_from_model_config", "_commit_hash", "transformers_version", "attn_implementation"),
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("use_cache", "cache_implementation", "max_cache_len", "prefill_chunk_size", "low_memory", "disable_compile"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("length_penalty", "early_stopping", "num_return_sequences", "renormalize_logits", "remove_invalid_values"),
    *("num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("assistant_lookbehind", "target_lookbehind", "prompt_lookup_num_tokens", "max_matching_ngram_size"),
)
KEYS = (*_KEPT, *_OFF, *_HARMLESS)
# Older versions of transformers could write all their defaults into config.json, where they say nothing of the model.
_OLD_DEFAULTS = {
    "do_sample": False,
    "temperature": 1,
    "top_k": 50,
    "top_p": 1,
    "repetition_penalty": 1,
    "max_length": 20,
}


def read(folder: Path) -> dict[str, Any]:
    """The entries that a run keeps. Without the file, transformers looks for them in config.json."""
    if (folder / GENERATION_CONFIG).is_file():
        config = Config.read(folder / GENERATION_CONFIG)
    else:
        stated = Config.read(folder / CONFIG).values.items()
        config = Config(
            {key: it for key, it in stated if key in KEYS and it != _OLD_DEFAULTS.get(key)}, folder / CONFIG
        )
    kept = {name: config.get(name) for name in _KEPT if config.get(name) is not None}
    config.require(_OFF)
    config.refuse_unread(_HARMLESS)
    with blaming(config.path):
        model_defaults(kept)
    return kept

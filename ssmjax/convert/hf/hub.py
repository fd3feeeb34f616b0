"""A model's files from the hub."""

import re
from pathlib import Path

from ssmjax.convert import vocabulary
from ssmjax.convert.hf import generation, peft
from ssmjax.convert.hf.config import CONFIG
from ssmjax.convert.hf.families import read_model
from ssmjax.convert.hf.tokenizer_files import NAMED_TEMPLATES, SIDE_FILES, UNREADABLE
from ssmjax.data.tokenizers.subword import DEFINITION_FILE
from ssmjax.errors import UserError
from ssmjax.formats import tensors


def download(repository: str, with_tokenizer: bool) -> Path:
    """Fetch only the files that are read, and no weights of a model that would be refused. Returns their folder."""
    from huggingface_hub import constants

    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository):
        raise UserError(f"There is no folder {repository}. Check the path, or give a hub name as OWNER/NAME.")
    repository = "openai-community/gpt2" if repository == "gpt2" else repository
    if config := _fetch(repository, CONFIG):
        read_model(config)
    if adapter := _fetch(repository, peft.ADAPTER_CONFIG):
        peft.Adapter.read(adapter)
    if not (described := config or adapter):
        raise _not_fetched(repository, CONFIG, "not found")
    _fetch(repository, generation.GENERATION_CONFIG)
    generation.read(described.parent)
    if adapter and not _fetch(repository, peft.ADAPTER_WEIGHTS):
        raise peft.missing_weights(repository)
    if not (config and _fetch_weights(repository)) and not adapter:
        raise UserError(
            f"No {tensors.WEIGHTS} came from {repository}, and ssmjax never opens a pickle. "
            "Load the model with transformers, and import what save_pretrained writes."
        )
    if with_tokenizer and not _fetch(repository, DEFINITION_FILE):
        for name in (*vocabulary.OLDER_FILES, *UNREADABLE):
            _fetch(repository, name)
    for name in SIDE_FILES:
        _fetch(repository, name)
    # transformers finds these by listing the folder, so a cache that it filled does not recall their absence.
    for name in () if constants.HF_HUB_OFFLINE else NAMED_TEMPLATES.values():
        _fetch(repository, name)
    return described.parent


def _fetch_weights(repository: str) -> bool:
    """Returns whether there are any."""
    if _fetch(repository, tensors.WEIGHTS):
        return True
    if index := _fetch(repository, tensors.INDEX):
        for name in tensors.shard_names(index):
            _fetch(repository, name)
    return index is not None


def _fetch(repository: str, name: str) -> Path | None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    try:
        return Path(hf_hub_download(repository, name))
    except errors.LocalEntryNotFoundError as error:  # the hub gave no answer, so the file may well exist
        if getattr(getattr(error.__cause__, "response", None), "status_code", None) == 404:
            return None  # from a mirror, which leaves out the header by which the hub says so
        if try_to_load_from_cache(repository, name) is not None:  # the cache recalls that it does not
            return None
        raise UserError(
            f"{repository} is not a local folder, the hub did not answer for its {name}, and the cache lacks that. "
            "Check your connection and HF_HUB_OFFLINE and try again, or give a folder that holds the whole model."
        ) from error
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # which errors the network raises depends on the hub client's version
        raise _not_fetched(repository, name, type(error).__name__) from error


def _not_fetched(repository: str, name: str, cause: str) -> UserError:
    return UserError(
        f"{repository} is not a local folder, and its {name} did not come from the hub ({cause}). "
        "Check the name, your connection and, for a gated model, HF_TOKEN."
    )

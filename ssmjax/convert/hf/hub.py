"""A model's files from the hub."""

import re
from pathlib import Path

from ssmjax.convert import vocabulary
from ssmjax.convert.hf.families import CONFIG, read_model
from ssmjax.convert.hf.special_tokens import GENERATION_CONFIG
from ssmjax.data.tokenizers.subword import DEFINITION_FILE
from ssmjax.errors import UserError
from ssmjax.formats import tensors


def download(repository: str, with_tokenizer: bool) -> Path:
    """Fetch only the files that are read, and no weights of a model that would be refused. Returns their folder."""
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", repository):
        raise UserError(f"There is no folder {repository}. Check the path, or give a hub name as OWNER/NAME.")
    repository = "openai-community/gpt2" if repository == "gpt2" else repository
    config = _fetch(repository, CONFIG)
    if config is None:
        raise _not_fetched(repository, CONFIG, "not found")
    read_model(config)
    if not _fetch(repository, tensors.WEIGHTS):
        if (index := _fetch(repository, tensors.INDEX)) is None:
            raise UserError(
                f"No {tensors.WEIGHTS} came from {repository}, and ssmjax never opens a pickle. "
                "Load the model with transformers, and import what save_pretrained writes."
            )
        for name in tensors.shard_names(index):
            _fetch(repository, name)
    if with_tokenizer and not _fetch(repository, DEFINITION_FILE):
        for name in vocabulary.OLDER_FILES:
            _fetch(repository, name)
    for name in (GENERATION_CONFIG, vocabulary.TOKENIZER_CONFIG, vocabulary.CHAT_TEMPLATE):
        _fetch(repository, name)
    return config.parent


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

"""A GPT from another trainer's safetensors file, whose sidecar may give little more than sizes."""

import dataclasses
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from ssmjax.convert.checks import claimed_model, imported, require
from ssmjax.convert.exported import SIZES
from ssmjax.convert.naming import PYTORCH, unwrap
from ssmjax.convert.vocabulary import find_tokenizer, ids_only
from ssmjax.data.tokenizers import Tokenizer
from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors, read_config, read_tensors
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.gpt import GPT
from ssmjax.reporting import Reporter
from ssmjax.runs.snapshots import Progress

# No tensor shows these, so the sidecar or one of these options must.
_OPTIONS = {
    "norm": "--norm pre|post",
    "activation": "--activation gelu|gelu_tanh|relu",
    "norm_epsilon": "--norm-epsilon NUMBER",
}
_SWITCHES = {
    "norm_bias": r".*(norm[12]|ln_f)\.bias",
    "linear_bias": r".*(proj|linear[12])[._]bias",
    "head_bias": r"head\.bias",
}
_SETTINGS = (*SIZES.values(), *_OPTIONS, *_SWITCHES, "mlp_width", "tied", "dropout")
_ALIASES = SIZES | {"tie_weights": "tied", "tie_word_embeddings": "tied", "layer_norm_eps": "norm_epsilon"}
# These change no logits, or the tensors show them.
_HARMLESS = re.compile(r"name|batch_first|device|dtype|bias|dim_feedforward|\w*(dropout|pdrop)\w*")


def find_sidecar(file: Path) -> Path:
    """The JSON file of the same name, or else the one beside it that has a `model_config`."""
    stem = file.name.removesuffix(".index.json").removesuffix(".safetensors")
    if (namesake := file.with_name(f"{stem}.json")).is_file():
        return namesake
    found, problem = [], None
    for candidate in sorted(file.parent.glob("*.json")):
        try:
            found += [candidate] if "model_config" in read_config(candidate) else []
        except UserError as error:
            problem = error
    found = [it for it in found if re.match(rf"{re.escape(stem)}[._-]", it.name)] or found
    if len(found) > 1:
        raise UserError(f"{', '.join(it.name for it in found)} could each describe {file}. Name one {namesake.name}.")
    if not found and (file.parent / "config.json").is_file():
        raise UserError(f"{file.parent} has a config.json and no sidecar. For a GPT-2, use `ssmjax import hf`.")
    if not found:
        wanted = f"a model_config of {', '.join(SIZES)}"
        raise problem or UserError(f"{file} has no sidecar. Write {namesake.name} beside it, with {wanted}.")
    return found[0]


def is_another_steps(sidecar: Path, file: Path) -> bool:
    """Whether both names are numbered, and the sidecar's has a number that the file's lacks."""
    theirs, ours = (Counter(map(int, re.findall(r"[0-9]+", path.name))) for path in (sidecar, file))
    return bool(ours and theirs - ours)


def read(
    file: Path, sidecar: Path, chosen: Mapping[str, Any], tokenizer: Tokenizer | None, reporter: Reporter
) -> TrainedModel:
    """`chosen` holds the settings that the user gave. They beat the sidecar, which beats what the tensors suggest."""
    stored = read_config(sidecar)
    config = stored.get("model_config")
    config = {name: it for name, it in config.items() if it is not None} if isinstance(config, dict) else {}
    if isinstance(config.get("norm_first"), bool):
        config["norm"] = "pre" if config.pop("norm_first") else "post"
    stated = {_ALIASES.get(name, name): it for name, it in config.items() if _ALIASES.get(name, name) in _SETTINGS}
    if missing := [theirs for theirs, ours in SIZES.items() if ours not in stated]:
        raise UserError(f"{sidecar} lacks {', '.join(missing)} in its model_config. Add that.")
    if unread := [it for it in config if _ALIASES.get(it, it) not in _SETTINGS and not _HARMLESS.fullmatch(it)]:
        raise UserError(
            f"{sidecar} sets {', '.join(unread)} in its model_config, which ssmjax's GPT lacks. "
            "If the model computes the same without that, remove it."
        )
    stated |= chosen
    if missing := [name for name in _OPTIONS if name not in stated]:
        raise UserError(
            f"Neither the tensors nor {sidecar.name} tell the model's {', '.join(missing)}, on which its logits "
            f"depend. Give {' '.join(_OPTIONS[name] for name in missing)}, or add that to its model_config. "
            "Unless it was told otherwise, PyTorch's TransformerEncoderLayer has post, relu and 1e-5."
        )
    tensors = read_tensors(file)
    if isinstance(listed := stored.get("tensor_names"), list):
        require([str(name) for name in listed], tensors, file)
    tensors = unwrap(tensors, file)
    if "head.weight" not in tensors and "tied" not in stated:
        raise UserError(
            f"{file} lacks head.weight. Save it again with its head or, if that is the token table, "
            "add tied: true to the model_config."
        )
    model = cast(GPT, claimed_model({"name": "gpt", **_evident(tensors), **stated}, sidecar))
    params = PYTORCH.read(model, tensors, file)
    tokenizer = tokenizer or find_tokenizer(file.parent, str(file.parent.absolute()))
    found = imported("gpt", model, params, tokenizer or ids_only(model.vocabulary_size, file, reporter))
    step = stored.get("global_step")
    steps = dict.fromkeys(params, step) if type(step) is int and step >= 0 else {}
    return dataclasses.replace(found, progress=Progress(part_steps=steps))


def _evident(tensors: Tensors) -> dict[str, Any]:
    """One bias of a kind calls for them all, so that a missing one is reported and not taken for zero."""
    found: dict[str, Any] = {key: any(re.fullmatch(it, name) for name in tensors) for key, it in _SWITCHES.items()}
    with suppress(KeyError, IndexError):  # reading the weights names what is wrong with this one
        found["mlp_width"] = tensors[PYTORCH.names(1)["block_0.up.weight"]].shape[0]
    return found | {"tied": PYTORCH.is_tied(tensors)}

"""Chooses the converter for a config.json, or for one of our models."""

from pathlib import Path
from typing import Any, Protocol

from ssmjax.arrays import Params
from ssmjax.convert.checks import claimed_model
from ssmjax.convert.hf import gpt2, llama, mamba2
from ssmjax.convert.hf.config import Config
from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors, read_config
from ssmjax.models.contract import LanguageModel
from ssmjax.models.gpt import GPT
from ssmjax.models.modern import Modern

CONFIG = "config.json"


class Family(Protocol):
    """What the module of each family defines."""

    MODEL: str  # our model.name

    def read_config(self, config: Config) -> dict[str, Any]:
        """Our model's settings. A value that the model lacks is refused."""

    def write_config(self, model: Any) -> dict[str, Any]: ...

    def read_weights(self, model: Any, tensors: Tensors, file: Path) -> tuple[LanguageModel, Params]:
        """Returns the model too, since only the tensors show whether its head is tied."""

    def write_weights(self, model: Any, params: Params) -> Tensors: ...


_BY_MODEL_TYPE: dict[str, Family] = {"gpt2": gpt2, "llama": llama, "mistral": llama, "mamba2": mamba2}


def read_model(path: Path) -> tuple[Family, LanguageModel]:
    if not path.is_file():
        raise UserError(f"{path.parent} has no {CONFIG}. Restore that, or try `ssmjax import safetensors`.")
    config = Config(read_config(path), path)
    kind = config.values.get("model_type")
    if not isinstance(kind, str) or kind not in _BY_MODEL_TYPE:
        raise UserError(
            f"{path} has the model_type {kind!r}, which ssmjax lacks. Choose a model of: {', '.join(_BY_MODEL_TYPE)}."
        )
    if config.values.get("quantization_config"):
        raise UserError(f"{path} has a quantization_config. Choose a copy of the model in F32, F16 or BF16.")
    family = _BY_MODEL_TYPE[kind]
    return family, claimed_model({"name": family.MODEL} | family.read_config(config), path)


def family_of(model: LanguageModel, format: str) -> Family:
    if type(model) is not GPT and type(model) is not Modern:
        raise misfit(f"is of the kind {type(model).__name__}", format)
    mixers = list(dict.fromkeys(model.block_mixers()))
    if mixers != ["attention"] and (type(model) is GPT or mixers != ["mamba2"]):
        raise misfit(f"is a {'GPT' if type(model) is GPT else 'stack'} of {' and '.join(mixers)}", format)
    if (has_mlp := model.has_mlp(mixers[0])) != (mixers == ["attention"]):
        raise misfit(f"has {mixers[0]} {'with' if has_mlp else 'without'} an MLP", format)
    if type(model) is not GPT:
        return mamba2 if mixers == ["mamba2"] else llama
    if reason := gpt2.lacks(model):
        raise misfit(reason, format)
    return gpt2


def misfit(reason: str, format: str) -> UserError:
    needed = " with model.activation=gelu_tanh" if format == "gguf" else ""
    return UserError(
        f"This model {reason}, which the {format} format cannot express. Use --format safetensors, "
        f"or train a recipe that fits: mamba2-small, transformer-small or gpt-nano{needed}."
    )

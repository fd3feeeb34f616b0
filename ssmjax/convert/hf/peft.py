"""A LoRA adapter that PEFT saved, merged into the tensors of its base."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from ssmjax.convert.checks import checked_tensors
from ssmjax.convert.hf.config import Config
from ssmjax.convert.hf.family import Family
from ssmjax.convert.hf.layout import HEAD
from ssmjax.convert.naming import unwrapped_name
from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors, read_config, read_tensors

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"

_REQUIRED: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),  # PiSSA and its like change the base too
    "loftq_config": ({},),
    "target_parameters": ([],),
    **dict.fromkeys(("lora_bias", "use_qalora", "ensure_weight_tying"), (False,)),
}
_HARMLESS = (
    *("base_model_name_or_path", "revision", "peft_version", "auto_mapping", "inference_mode", "runtime_config"),
    *("lora_dropout", "eva_config", "megatron_core", "qalora_group_size"),
    # The tensors show these, and PEFT corrects fan_in_fan_out to suit each layer.
    *("bias", "modules_to_save", "layers_pattern", "fan_in_fan_out"),
)
_LORA_TENSOR = re.compile(r"(.+)\.(lora_.+)")
_WRAPPER = re.compile(r"\.(base_layer|original_module|modules_to_save)(?=\.)")


@dataclass(frozen=True)
class Adapter:
    config: Config
    rank: int
    alpha: float
    ranks: dict[str, Any]  # by a pattern for the names of modules
    alphas: dict[str, Any]
    is_rank_stabilized: bool
    is_dora: bool
    targets: str | list  # a pattern, or the endings of names
    excluded: str | list
    layers: int | list

    @classmethod
    def read(cls, path: Path) -> "Adapter":
        """Every key of the file is honoured, known to be harmless, or refused."""
        config = Config(read_config(path), path)
        config.require(_REQUIRED)
        adapter = cls(
            config,
            rank=config.typed("r", int, 8),
            alpha=config.typed("lora_alpha", int | float, 8),
            ranks=config.typed("rank_pattern", dict, {}),
            alphas=config.typed("alpha_pattern", dict, {}),
            is_rank_stabilized=config.typed("use_rslora", bool, False),
            is_dora=config.typed("use_dora", bool, False),
            targets=config.typed("target_modules", str | list, "all-linear"),
            excluded=config.typed("exclude_modules", str | list, []),
            layers=config.typed("layers_to_transform", int | list, []),
        )
        config.refuse_unread(_HARMLESS)
        return adapter

    def merge_into(self, tensors: Tensors, family: Family, is_tied: bool) -> None:
        """`tensors` are the base's, without prefixes. A tied head is among them afterwards, since it may now differ."""
        file = self.config.path.with_name(ADAPTER_WEIGHTS)
        if not file.is_file():
            raise missing_weights(file.parent)
        modules: dict[str, Tensors] = {}
        whole: Tensors = {}
        for saved, tensor in read_tensors(file).items():
            name = saved.removeprefix("base_model.model.")
            if found := _LORA_TENSOR.fullmatch(name):
                modules.setdefault(found[1], {})[found[2]] = tensor
            else:
                whole[name] = tensor
        table = family.places["embedding.tokens"]
        shared = [table, HEAD] if is_tied and HEAD not in tensors and table in tensors else []
        tensors |= dict.fromkeys(shared, tensors[table]) if shared else {}
        for name in sorted(whole, key=self._is_copy):  # the copies come last, since they take their originals' places
            place = unwrapped_name(_WRAPPER.sub("", name))
            if place not in tensors:
                raise _misplaced(file, name)
            tensors |= dict.fromkeys(shared if place in shared and not self._is_copy(name) else [place], whole[name])
        for module, parts in modules.items():
            place = f"{unwrapped_name(module)}.weight"
            if place not in tensors or tensors[place].ndim != 2:
                raise _misplaced(file, f"an adapter for {module}")
            inputs_first = place != HEAD and (family.inputs_first or place in family.places.values())
            weight = tensors[place].T if inputs_first else tensors[place]
            try:
                merged = self._merged(module, weight, parts, file)
            except (re.error, TypeError, ValueError, ZeroDivisionError) as error:
                raise UserError(
                    f"{self.config.path} has a bad rank, alpha or pattern ({error}). Correct it."
                ) from error
            tensors[place] = merged.T if inputs_first else merged

    def _is_copy(self, name: str) -> bool:
        """Whether this whole weight is a trained copy, which a tied weight does not follow, or the base's own."""
        module = name.rpartition(".")[0].removesuffix(".modules_to_save")
        return _is_among(module, self.config.typed("modules_to_save", list, []))

    def _merged(self, module: str, weight: np.ndarray, parts: Tensors, file: Path) -> np.ndarray:
        """W + scale B A, as [out, in]. DoRA then gives each output's row a length of its own."""
        if not self._is_target(module):
            raise UserError(
                f"{file} adapts {module}, which {ADAPTER_CONFIG} leaves out. Use the two files of one save."
            )
        rank = _by_pattern(self.ranks, module, self.rank)
        scale = _by_pattern(self.alphas, module, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilized else rank)
        is_table = "lora_embedding_A" in parts
        down, up = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        shapes: dict[str, tuple[int, ...]] = {down: (rank, weight.shape[1]), up: (weight.shape[0], rank)}
        shapes |= {"lora_magnitude_vector": weight.shape[:1]} if self.is_dora else {}
        named = {f"{module}.{name}": it for name, it in parts.items()}
        checked = checked_tensors(named, {f"{module}.{name}": shape for name, shape in shapes.items()}, file)
        merged = weight.astype(np.float32) + scale * (checked[f"{module}.{up}"] @ checked[f"{module}.{down}"])
        if self.is_dora:
            merged *= (checked[f"{module}.lora_magnitude_vector"] / np.linalg.norm(merged, axis=1))[:, None]
        return merged

    def _is_target(self, module: str) -> bool:
        layers = [self.layers] if isinstance(self.layers, int) else self.layers
        if layers and module not in self.targets and not any(f".{number}." in module for number in layers):
            return False
        return (self.targets == "all-linear" or _is_among(module, self.targets)) and not _is_among(
            module, self.excluded
        )


def missing_weights(source: object) -> UserError:
    return UserError(
        f"{source} has an {ADAPTER_CONFIG} but no {ADAPTER_WEIGHTS}, and ssmjax never opens a pickle such as "
        "adapter_model.bin. Load the adapter with PEFT, and import what save_pretrained writes."
    )


def _misplaced(file: Path, what: str) -> UserError:
    return UserError(f"{file} holds {what}, for which its base has no place. Check that it was made for this base.")


def _is_among(module: str, names: str | list) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(f".{module}".endswith(f".{name}") for name in names)


def _by_pattern(values: dict[str, Any], module: str, default: Any) -> Any:
    """The first value whose pattern matches the end of the module's name."""
    return next((it for pattern, it in values.items() if re.search(rf"(?:^|\.)(?:{pattern})$", module)), default)

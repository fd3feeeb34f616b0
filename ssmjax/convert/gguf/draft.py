"""A model on its way from the layout of transformers to that of llama.cpp."""

from dataclasses import dataclass, field
from typing import Any

from ssmjax.errors import UserError
from ssmjax.formats.tensors import Tensors
from ssmjax.models.stack import Stack


@dataclass
class Draft:
    name: str  # of llama.cpp's architecture
    model: Stack
    config: dict[str, Any]  # as in config.json
    tensors: Tensors  # under the names of transformers, which the gguf package translates
    sizes: dict[str, Any] = field(default_factory=dict)

    def mixer(self, name: str) -> Any:
        """The model's mixer of that name, or None."""
        return dict(zip(self.model.block_mixers(), self.model.built_mixers(), strict=True)).get(name)

    def named(self, *endings: str) -> list[str]:
        return [name for name in self.tensors if name.endswith(endings)]

    def prefixes(self, ending: str) -> list[str]:
        """What comes before `ending`, in the name of each tensor that has it."""
        return [name.removesuffix(ending) for name in self.named(ending)]


def obstacle(setting: str, value: Any, fitting_value: Any, rule: str) -> UserError:
    return UserError(
        f"This model has model.{setting}={value}, but llama.cpp {rule}. Trained with "
        f"model.{setting}={fitting_value}, it would travel. To export it as it is, use --format hf."
    )

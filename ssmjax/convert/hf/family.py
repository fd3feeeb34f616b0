"""What describes a family of transformers' models: tables of its settings, and of each kind of block that it has."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.errors import UserError
from ssmjax.models.mixers.base import Mixer
from ssmjax.models.stack import Stack

# One tensor's name, or the names of several that we keep side by side. Each of those comes with the entries of
# config.json whose product is its number of rows.
Place = str | Mapping[str, tuple[str, ...]]


@dataclass(frozen=True, kw_only=True)
class Block:
    mixer: str
    has_mlp: bool
    places: Mapping[str, Place]  # by our name for the weight
    options: Collection[str] = ()  # those of the mixer that may differ from their defaults in an export
    read_options: Callable[[Config], dict[str, Any]] = lambda config: {}
    write_options: Callable[[Stack, Any], dict[str, Any]] = lambda model, mixer: {}


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]  # the first is the language model
    model: str  # our model.name
    blocks: Mapping[str, Block]  # by their names in layer_types, which only a family with several needs

    settings: Names
    # Our settings whose values have other names there. The first of those is written, and is the default for the first.
    choices: Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]] = field(default_factory=dict)
    imported_with: Mapping[str, Any] = field(default_factory=dict)  # our settings that no key states
    exported_with: Mapping[str, Any] = field(default_factory=dict)  # our settings that it cannot vary
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent keys, where null means another thing
    required: Mapping[str, tuple[Any, ...]]  # the only values that we have for these keys
    harmless: Collection[str] = ()  # keys that change no logits

    default_ending: int  # the eos_token_id that transformers writes if nobody gives one
    tokenizer_class: str = ""  # where the tokenizer's files name none
    obeys_tokenizer_class: bool = True

    prefix: str  # of every tensor's name but the head's
    layer: str  # of each block's, with a place for its number
    places: Mapping[str, str]  # of the weights outside the blocks
    inputs_first: bool = False  # whether its blocks keep a matrix as we do, and not as [out, in]
    respelled: Mapping[str, str] = field(default_factory=dict)  # other names that transformers accepts

    def read_settings(self, config: Config) -> dict[str, Any]:
        """Our model's settings. A value that the model lacks is refused."""
        # A classifier, for one, has the model_type of its language model.
        if (found := config.get("architectures", [])) not in ([], *([name] for name in self.architectures)):
            raise UserError(
                f"{config.path} has the architectures {found!r}, but of the model_type {self.model_type!r} "
                f"ssmjax has only {self.architectures[0]}. Choose another model."
            )
        config.require(self.required)
        settings = {"name": self.model, **self.imported_with, **config.settings(self.settings)}
        for ours, (theirs, spellings) in self.choices.items():
            stated = config.get(theirs)
            settings[ours] = next((it for it, names in spellings.items() if stated is None or stated in names), None)
            if settings[ours] is None:
                raise config.lacking(theirs)
        blocks = self._read_blocks(config)
        kinds = {block.mixer: block for block in blocks}.values()
        settings["mixers"] = [block.mixer for block in blocks]
        settings["mixer_options"] = {name: it for block in kinds for name, it in block.read_options(config).items()}
        if len(self.blocks) > 1:
            settings["without_mlp"] = [block.mixer for block in kinds if not block.has_mlp]
        return settings

    def _read_blocks(self, config: Config) -> list[Block]:
        """The pattern that repeats down the stack."""
        if len(self.blocks) == 1:
            return list(self.blocks.values())
        kinds = config.typed("layer_types", list, [next(iter(self.blocks))])
        if not all(kind in list(self.blocks) for kind in kinds):
            raise config.lacking("layer_types")
        return [self.blocks[kind] for kind in kinds]

    def write_config(self, model: Stack) -> dict[str, Any]:
        config = {"model_type": self.model_type, "architectures": [self.architectures[0]]}
        config |= entries(self.settings, model)
        config |= {theirs: spellings[getattr(model, ours)][0] for ours, (theirs, spellings) in self.choices.items()}
        for kind, mixer in dict(zip(self.layer_types(model), model.built_mixers(), strict=True)).items():
            config |= self.blocks[kind].write_options(model, mixer)
        return config | ({"layer_types": self.layer_types(model)} if len(self.blocks) > 1 else {})

    def layer_types(self, model: Stack) -> list[str]:
        kinds = {block.mixer: kind for kind, block in self.blocks.items()}
        return [kinds[mixer] for mixer in model.block_mixers()]

    def has_mixers_of(self, model: Stack) -> bool:
        return set(model.block_mixers()) <= {block.mixer for block in self.blocks.values()}

    def lacks(self, model: Stack) -> str | None:
        """What sets a model with its mixers apart from this family, if anything."""
        for name, value in self.exported_with.items():
            if getattr(model, name) != value:
                return f"has {name}={getattr(model, name)}"
        for kind, mixer in zip(self.layer_types(model), model.built_mixers(), strict=True):
            block = self.blocks[kind]
            if model.has_mlp(block.mixer) != block.has_mlp:
                return f"has {block.mixer} {'without' if block.has_mlp else 'with'} an MLP"
            if options := [name for name in _changed_options(mixer) if name not in block.options]:
                return f"has {block.mixer} with {' and '.join(options)}"
        return None


def _changed_options(mixer: Mixer) -> list[str]:
    defaults = {option.name: option.default for option in fields(mixer)}
    return [name for name, value in mixer.options().items() if value != defaults[name]]

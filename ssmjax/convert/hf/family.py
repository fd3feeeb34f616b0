"""What describes a family of transformers' models: tables of its settings, and of each kind of block that it has."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ssmjax.convert.hf.config import Config, Names, entries
from ssmjax.errors import UserError
from ssmjax.models.mixers.base import Mixer, option_fields
from ssmjax.models.mixers.registry import MIXERS
from ssmjax.models.stack import Stack

# One tensor's name, or the names of several that we keep side by side. Each of those comes with the entries of
# config.json whose product is its number of rows, or with none if it has all the rows that are left.
# A tensor that is the place of several of our weights holds them one after another.
Place = str | Mapping[str, tuple[str, ...]]


class Obstacle(NamedTuple):
    setting: str
    value: Any
    fitting_value: Any


@dataclass(frozen=True, kw_only=True)
class Block:
    mixer: str
    has_mlp: bool
    places: Mapping[str, Place]  # by our name for the weight
    # For a tensor whose weights take turns, head by head: the entry of config.json that counts the heads.
    interleaved: Mapping[str, str] = field(default_factory=dict)
    # For a sigmoid gate: the weight that reads it. A gate of zeros halves, so that weight is doubled to undo it.
    gates: Mapping[str, str] = field(default_factory=dict)

    options: Collection[str] = ()  # those of the mixer that may have any value in an export
    always: Mapping[str, Any] = field(default_factory=dict)  # options that no key states, if not at their defaults
    allowed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)  # options with a few values that can go out
    unused_with: Mapping[str, Any] = field(default_factory=dict)  # options that suit any model without such a block
    read_options: Callable[[Config], dict[str, Any]] = lambda config: {}
    write_options: Callable[[Stack, Any], dict[str, Any]] = lambda model, mixer: {}

    def obstacles(self, mixer: Mixer) -> list[Obstacle]:
        found = []
        for option in option_fields(mixer):
            name, value = option.name, getattr(mixer, option.name)
            fitting = self.allowed.get(name, (self.always.get(name, option.default),))
            if name not in self.options and value not in fitting:
                found.append(Obstacle(f"model.mixer_options.{self.mixer}.{name}", value, fitting[0]))
        return found


@dataclass(frozen=True, kw_only=True)
class Family:
    model_type: str
    architectures: tuple[str, ...]  # the first is the language model
    model: str  # our model.name
    blocks: Mapping[str, Block]  # by their names in layer_types, which only a family with several needs
    respelled_layers: Mapping[str, str] = field(default_factory=dict)  # other names that transformers accepts there
    usual_layers: Callable[[Config], list[str]] = lambda config: []  # without layer_types. Empty: the first kind

    settings: Names
    # Our settings whose values have other names there. The first of those is written, and is the default for the first.
    choices: Mapping[str, tuple[str, Mapping[str, tuple[str, ...]]]] = field(default_factory=dict)
    imported_with: Mapping[str, Any] = field(default_factory=dict)  # our settings that no key states
    exported_with: Mapping[str, Any] = field(default_factory=dict)  # our settings that it cannot vary
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for absent keys, where null means another thing
    required: Mapping[str, tuple[Any, ...]]  # the only values that we have for these keys
    harmless: Collection[str] = ()  # keys that change no logits

    default_ending: int | None  # the eos_token_id that transformers writes if nobody gives one
    tokenizer_class: str = ""  # where the tokenizer's files name none
    obeys_tokenizer_class: bool = True
    forces_tokenizer_class: bool = False  # whether AutoTokenizer uses that class even where the files name another

    prefix: str  # of every tensor's name but the head's
    layer: str  # of each block's, with a place for its number
    places: Mapping[str, str]  # of the weights outside the blocks
    inputs_first: bool = False  # whether its blocks keep a matrix as we do, and not as [out, in]
    respelled: Mapping[str, str] = field(default_factory=dict)  # other names that transformers accepts
    less_one: tuple[str, ...] = ()  # the endings of our names for the gains that it stores less 1
    ignored: tuple[str, ...] = ()  # the beginnings of the names of tensors that play no part in predicting text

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
        settings["mixers"] = [block.mixer for block in self._read_blocks(config, settings["depth"])]
        settings["mixer_options"] = {}
        for block in self.blocks.values():
            options = block.read_options(config)  # a config has the keys of each kind of block, used or not
            if block.mixer in settings["mixers"]:
                settings["mixer_options"] |= {**options, **block.always}
        if len(self.blocks) > 1:
            settings["without_mlp"] = list(self._without_mlp())
        return settings

    def _read_blocks(self, config: Config, depth: Any) -> list[Block]:
        """The shortest pattern that repeats down the stack."""
        kinds = config.typed("layer_types", list)
        if kinds is None:
            kinds = self.usual_layers(config) or [next(iter(self.blocks))]
        elif not kinds or len(kinds) != depth:
            raise UserError(f"{config.path} has {len(kinds)} layer_types for {depth} layers. Correct it.")
        kinds = [self.respelled_layers.get(str(kind), str(kind)) for kind in kinds]
        if not self.blocks.keys() >= set(kinds):
            raise config.lacking("layer_types")
        period = next(n for n in range(1, len(kinds) + 1) if kinds == kinds[:n] * (len(kinds) // n))
        return [self.blocks[kind] for kind in kinds[:period]]

    def write_config(self, model: Stack) -> dict[str, Any]:
        config = {"model_type": self.model_type, "architectures": [self.architectures[0]]}
        config |= entries(self.settings, model)
        config |= {theirs: spellings[getattr(model, ours)][0] for ours, (theirs, spellings) in self.choices.items()}
        mixers = dict(zip(model.block_mixers(), model.built_mixers(), strict=True))
        for block in self.blocks.values():
            # transformers checks the sizes of each kind of block, even of one that the model lacks.
            mixer = mixers.get(block.mixer) or MIXERS[block.mixer](model.host, **block.unused_with, parent=None)
            config |= block.write_options(model, mixer)
        return config | ({"layer_types": self.layer_types(model)} if len(self.blocks) > 1 else {})

    def layer_types(self, model: Stack) -> list[str]:
        kinds = {block.mixer: kind for kind, block in self.blocks.items()}
        return [kinds[mixer] for mixer in model.block_mixers()]

    def has_mixers_of(self, model: Stack) -> bool:
        return set(model.block_mixers()) <= {block.mixer for block in self.blocks.values()}

    def completed(self, model: Stack) -> Stack:
        """With the biases, gates and MLPs that the family always has. Where the model lacks one, zeros stand in."""
        options = dict(model.mixer_options)
        for block in self.blocks.values():
            if block.always:
                options[block.mixer] = {**options.get(block.mixer, {}), **block.always}
        return replace(model, **self.imported_with, mixer_options=options, without_mlp=self._without_mlp())

    def _without_mlp(self) -> tuple[str, ...]:
        return tuple(block.mixer for block in self.blocks.values() if not block.has_mlp)

    def obstacles(self, model: Stack) -> list[Obstacle]:
        """The settings that set a model with its mixers apart from this family."""
        found = [
            Obstacle(f"model.{name}", getattr(model, name), value)
            for name, value in self.exported_with.items()
            if getattr(model, name) != value
        ]
        if any(model.has_mlp(mixer) for mixer in self._without_mlp()):
            found.append(Obstacle("model.without_mlp", model.without_mlp, self._without_mlp()))
        for kind, mixer in dict(zip(self.layer_types(model), model.built_mixers(), strict=True)).items():
            found += self.blocks[kind].obstacles(mixer)
        return found

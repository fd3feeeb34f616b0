"""`run.json`: what a run is made of."""

import dataclasses
import json
import platform
import re
import uuid
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

import msgspec

from ssmjax import arrays
from ssmjax.errors import UserError
from ssmjax.files import write_atomically
from ssmjax.runs import upgrading
from ssmjax.settings.schema import Settings
from ssmjax.settings.validation import build

FORMAT_VERSION = 1
NAME = "run.json"
IMPORTED = "imported"  # in place of a recipe's name

# These decide how a run is watched, fed or fitted into memory, and leave its weights as they would be.
WATCHING = ("save", "evaluation", "samples", "profile", "serve", "peak_tflops", "stall_minutes")
FITTING = ("rematerialize", "scan", "attention", "sharding", "memory", "steps_per_call")
_FREE = (*WATCHING, *FITTING, "data", "allow_untrained", "budget")
_FREE_IN_STAGE = (
    "paths",
    "batch_starts",
    "steps",
    "epochs",
    "schedule.earlier_plans",
    "optimizer.skip_limit",
    "evaluated_batches",
)


def _versions() -> dict[str, str]:
    names = ("ssmjax", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
    found = {name: next(iter(metadata.distributions(name=name)), None) for name in names}
    return {"python": platform.python_version(), **{name: it.version for name, it in found.items() if it}}


@dataclass(frozen=True)
class Manifest:
    recipe: str
    settings: dict[str, Any]
    hashes: dict[str, str]  # of the tokenizer and the data
    parents: dict[str, str]  # the hash of each part that the run started from
    device: dict[str, Any]
    versions: dict[str, str] = field(default_factory=_versions)
    resumed_on: list[dict[str, Any]] = field(default_factory=list)  # other devices and versions that took it up
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)
    release: int = upgrading.RELEASE  # the one that began the run, whose defaults it keeps
    built_in_recipe: dict[str, Any] | None = None  # as it was written when the run began
    main_score: str = "next_token"  # the held-out term by which its last stage's objective compares runs

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        path = folder / NAME
        if not path.is_file():
            cause = f"it has no {NAME}" if folder.exists() else "it does not exist"
            raise UserError(f"{folder} is not a run: {cause}. Give a folder that `ssmjax train` or `import` made.")
        return cls.parse(path.read_bytes(), path)

    @classmethod
    def parse(cls, content: bytes, path: Path) -> "Manifest":
        try:
            stored = json.loads(content)
            if stored["format_version"] > FORMAT_VERSION:
                raise UserError(f"{path.parent} has run format {stored['format_version']}. Upgrade ssmjax to open it.")
            manifest = msgspec.convert(upgrading.description(stored), cls)
        except (ValueError, KeyError, TypeError, RecursionError, msgspec.ValidationError) as error:
            raise UserError(f"{path} is damaged or not ssmjax's ({error!r}). Restore it from a copy.") from error
        try:
            settings = build(Settings, manifest.settings)
            named = [settings.model, *(stage.objective for stage in settings.stages)]
            if not all("name" in it for it in named) or not (settings.stages or manifest.recipe == IMPORTED):
                raise UserError("It lacks its model, its stages or an objective.")
            if manifest.built_in_recipe is not None:
                build(Settings, manifest.built_in_recipe, "built_in_recipe.")
        except UserError as error:
            raise UserError(f"{path} is damaged. {error} Restore it from a copy.") from error
        return dataclasses.replace(manifest, settings=json.loads(json.dumps(dataclasses.asdict(settings))))

    def write(self, folder: Path, name: str = NAME) -> None:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        write_atomically(folder / name, json.dumps(stored, indent=2).encode() + b"\n")

    def continued_as(self, new: "Manifest") -> "Manifest":
        """With the settings of `new`, and a record of where it runs if that is somewhere new."""
        first, now = ({"device": it.device, "versions": it.versions} for it in (self, new))
        known = now in [first, *self.resumed_on]
        return dataclasses.replace(self, settings=new.settings, resumed_on=self.resumed_on + ([] if known else [now]))

    def differences(self, new: "Manifest") -> list[str]:
        """What keeps `new` from being a continuation of this run."""
        found = [
            f"the {name} changed" for name in self.hashes | new.hashes if new.hashes.get(name) != self.hashes.get(name)
        ]
        if found:  # the settings of the data may change only while the tokens do not
            before, after = self.settings["data"], new.settings["data"]
            named = [name for name in before if "paths" not in name and before[name] != after[name]]
            if not named and self.release < new.release:
                found[-1] += f", or release {self.release} read it by other rules"
            found = [f"data.{name} was {before[name]} and is now {after[name]}" for name in named] + found
        if new.parents != self.parents:
            found.append("the weights given with --init-from changed")
        before, after = _binding(self.settings), _binding(new.settings)
        # Settings that only one side has belong to another model or stage, which is named by itself.
        changed = [name for name in before if name in after and before[name] != after[name]]
        changed = [name for name in changed if not self._locates_frozen_weights(name, before[name])]
        return list(dict.fromkeys(found + [_change(name, before[name], after[name]) for name in changed]))

    def _locates_frozen_weights(self, setting: str, value: str) -> bool:
        """A teacher may move, since the run knows it by its hash."""
        option = re.fullmatch(r"stages\.(\w+)\.objective\.\w+", setting)
        if not (option and any(re.fullmatch(rf"frozen \w+ of stage {option[1]}", name) for name in self.hashes)):
            return False
        return isinstance(path := json.loads(value), str) and Path(path).is_absolute()


def _change(name: str, before: str, after: str) -> str:
    """A file of the user's is stored under a hash of its content."""
    stored = re.compile(r'code/\w+/([^"]+\.py)')
    edited = [it[1] for it in stored.finditer(before) if it[0] not in after]
    if edited and stored.sub(r"\1", before) == stored.sub(r"\1", after):
        return f"{edited[0]}, which {name} names, has been edited"
    return f"{name} was {before} and is now {after}"


def _binding(settings: dict[str, Any]) -> dict[str, str]:
    values = arrays.flatten({name: value for name, value in settings.items() if name not in _FREE})
    # An option that is left out has its default, so the options count as one value.
    values = {name: value for name, value in values.items() if not name.startswith("model.mixer_options.")}
    values["model.mixer_options"] = settings["model"].get("mixer_options", {})
    values["stages"] = [stage["name"] for stage in settings["stages"]]
    for stage in settings["stages"]:
        own = arrays.flatten(stage).items()
        values |= {f"stages.{stage['name']}.{name}": value for name, value in own if name not in _FREE_IN_STAGE}
    return {name: json.dumps(value) for name, value in values.items()}

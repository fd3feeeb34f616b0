"""Finds a recipe, applies the user's changes to it, and validates the result."""

import dataclasses
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ssmjax.errors import UserError, unknown
from ssmjax.settings import overrides, plugins
from ssmjax.settings.schema import DataSettings, Settings
from ssmjax.settings.validation import build

Paths = str | Path | Sequence[str | Path]
Recipe = (
    str | Path | Mapping[str, Any]
)  # a built-in recipe's name, a Python file, or what its get_config() would return

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the recipes inside the package; a checkout has them beside it.
FOLDER = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def built_in() -> dict[str, Path]:
    return dict(sorted((path.stem.replace("_", "-"), path) for path in FOLDER.glob("[a-z]*.py")))


def list_recipes() -> dict[str, str]:
    """Each built-in recipe's name, with a line about it."""
    return {name: (plugins.run_recipe(path).__doc__ or "").splitlines()[0] for name, path in built_in().items()}


def name_of(recipe: Recipe) -> str:
    return Path(recipe).stem if isinstance(recipe, str | os.PathLike) else "custom"


def read_recipe(recipe: Recipe) -> dict[str, Any]:
    """The user's recipe as plain values. The code that it names becomes trusted, so never pass a stored one."""
    config: Any = recipe
    folder, source = Path.cwd(), "The recipe"
    if not overrides.is_group(recipe):
        path = Path(str(recipe)) if str(recipe).endswith(".py") else built_in().get(str(recipe))
        if path is None:
            raise unknown("recipe", str(recipe), [*built_in(), "FILE.py"])
        get_config = getattr(plugins.run_recipe(path), "get_config", None)
        config, folder, source = get_config() if get_config else None, path.absolute().parent, str(path)
        if not overrides.is_group(config):
            raise UserError(f"{path} is not a recipe. Give it a get_config() that returns a ConfigDict or a dict.")
    # A recipe's own references are relative to the recipe.
    written = plugins.relocate(overrides.plain(config), lambda file: folder / file)
    plugins.trust(written)
    if not build(Settings, written).stages:
        raise UserError(f"{source} has no stages. Give the recipe a list of them under 'stages'.")
    return written


def load_recipe(
    recipe: str | Path | dict[str, Any], changes: Mapping[str, Any], stages: Sequence[str] = ()
) -> Settings:
    """The settings of a recipe: only `stages`, if any are named, and with `changes`.

    A dictionary may come from someone else's run, so it is not trusted. Pass the user's through `read_recipe` first.
    """
    written = build(Settings, recipe if isinstance(recipe, dict) else read_recipe(recipe))
    known = [stage.name for stage in written.stages]
    if absent := [name for name in stages if name not in known]:
        raise unknown("stage", absent[0], known)
    chosen = tuple(stage for stage in written.stages if stage.name in (stages or known))
    if any(key == "steps" or re.fullmatch(r"stages\.\w+\.steps", key) for key in overrides.dotted(changes)):
        if changes.get("budget") not in (None, "none"):
            raise UserError("--budget sets the steps. Leave out either it or --steps.")
        written = dataclasses.replace(written, budget=None)
    return change(dataclasses.replace(written, stages=chosen), changes)


def changes(settings: Mapping[str, Any] | None, data: Paths = (), val_data: Paths = ()) -> dict[str, Any]:
    """A caller's arguments as dotted keys."""
    paths = {"data.paths": data, "data.validation_paths": val_data}
    return overrides.dotted(settings or {}) | {key: value for key, value in paths.items() if value}


def change(settings: Settings, changes: Mapping[str, Any]) -> Settings:
    """Apply the user's changes. A stage's setting goes to every stage, or to one with `stages.NAME.` before it."""
    # Absolute paths let `resume` work from any folder.
    changes = plugins.relocate(overrides.dotted(changes), Path.absolute)
    plugins.trust(changes)
    values = plugins.relocate(dataclasses.asdict(settings), Path.absolute)
    overrides.merge(values, changes)
    changed = build(Settings, values)
    data = dataclasses.replace(
        changed.data, paths=_absolute(changed.data.paths), validation_paths=_absolute(changed.data.validation_paths)
    )
    located = tuple(
        dataclasses.replace(it, paths=_absolute(it.paths), batch_starts=it.batch_starts and _locate(it.batch_starts))
        for it in changed.stages
    )
    return dataclasses.replace(changed, data=data, stages=located)


def change_data(settings: Settings, changes: Mapping[str, Any]) -> DataSettings:
    """For commands that read data but train nothing. Data that `changes` names is read by today's rules."""
    check_groups(changes, "data")
    rules = (
        ("strict", "weights", "split", "separator", "keep_splits", "conversations") if "data.paths" in changes else ()
    )
    fresh = {f"data.{name}": getattr(DataSettings, name) for name in rules}
    return change(settings, fresh | dict(changes)).data


def check_groups(changes: Mapping[str, Any], *groups: str) -> None:
    """For commands that use only some groups of settings."""
    if others := [key for key in changes if key.split(".")[0] not in groups or "." not in key]:
        starts = " or ".join(f"'{group}.'" for group in groups)
        raise UserError(f"The setting {others[0]} has no effect here. Only those that start with {starts} do.")


def _absolute(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(_locate, paths))


def _locate(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))

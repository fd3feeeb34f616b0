"""The `import_` functions: a run made of another program's files."""

import dataclasses
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, get_args, get_type_hints

import jax

from ssmjax.arrays import Widened
from ssmjax.convert import exported, flat, hf, nx, pytorch
from ssmjax.convert.checks import claimed_model, imported
from ssmjax.convert.privacy import restrict
from ssmjax.data.tokenizers import Tokenizer, named_tokenizer
from ssmjax.errors import UserError, unknown
from ssmjax.formats.tensors import find_weights, read_config
from ssmjax.hardware.devices import start_devices
from ssmjax.inference.trained import TrainedModel
from ssmjax.models.gpt import GPT
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder
from ssmjax.runs.snapshots import Progress
from ssmjax.settings import recipes
from ssmjax.settings.schema import DataSettings, Settings


def import_nx(
    *,
    manifold: str | Path,
    base: str | Path | None = None,
    latent: str | Path | None = None,
    adapter: str | Path | None = None,
    out: str | Path,
    tokenizer: str | None = None,
) -> Path:
    """Make a run of the notebook's checkpoint files. The sizes come from their tensors."""
    if latent is not None and base is None:
        raise UserError("The latent part reads the base's states. Give that file too, with --base.")
    if adapter is not None and latent is None:
        raise UserError("An adapter works on the latent part's prediction. Give that file too, with --latent.")
    files = {"manifold": manifold, "base": base, "latent": latent, "adapter": adapter}
    found = nx.read_parts({part: Path(file) for part, file in files.items() if file is not None})
    size = int(found.sizes["vocabulary_size"])
    name = tokenizer or {128: "ascii", 256: "byte"}.get(size, f"ids:{size}")
    chosen = named_tokenizer(name)
    if chosen.vocabulary_size > size:
        raise UserError(f"The tokenizer {name} has {chosen.vocabulary_size} tokens, but {manifold} only {size}.")
    settings = Settings({"name": "dlm", **found.sizes}, data=DataSettings(tokenizer=name), precision="fp32")
    model = claimed_model(settings.model, base or manifold)
    trained = TrainedModel(model, found.params, chosen, settings, Progress(part_steps=found.steps))
    return _save(trained, out, filter(None, files.values()))


def import_safetensors(
    source: str | Path,
    *,
    out: str | Path,
    norm: str | None = None,
    activation: str | None = None,
    norm_epsilon: float | None = None,
    tokenizer: str | None = None,
    reporter: Reporter | None = None,
) -> Path:
    """Make a run of an export, or of a PyTorch trainer's GPT: a file or its folder, with a JSON sidecar.

    `norm`, `activation` and `norm_epsilon` must say what another trainer's sidecar leaves out.
    """
    options: dict[str, Any] = {"norm": norm, "activation": activation, "norm_epsilon": norm_epsilon}
    chosen = {name: value for name, value in options.items() if value is not None}
    for name, value in chosen.items():
        if name != "norm_epsilon" and value not in (choices := get_args(get_type_hints(GPT)[name])):
            raise unknown(f"--{name}", value, choices)
    given, reporter = _prepare(out, tokenizer), reporter or Reporter()
    file = find_weights(Path(source).expanduser())
    sidecar = pytorch.find_sidecar(file)
    if exported.VERSION_KEY in read_config(sidecar):
        found = exported.read(file, sidecar)
        if wrong := [name for name, value in chosen.items() if found.settings.model.get(name) != value]:
            option = wrong[0].replace("_", "-")
            raise UserError(f"{sidecar} describes its model in full, and --{option} disagrees. Leave that out.")
        # Without its stages, which belong to a run that is not here.
        bare = imported(found.settings.model["name"], found.model, found.params, given or found.tokenizer)
        found = dataclasses.replace(bare, progress=found.progress)
    else:
        found = pytorch.read(file, sidecar, chosen, given, reporter)
    if found.progress.part_steps and pytorch.is_another_steps(sidecar, file):
        reporter.note(f"Ignored the global_step of {sidecar.name}, whose number is not that of {file.name}.")
        found = dataclasses.replace(found, progress=Progress(window=found.progress.window))
    return _save(found, out, [file, sidecar])


def import_hf(
    source: str | Path, *, out: str | Path, tokenizer: str | None = None, reporter: Reporter | None = None
) -> Path:
    """Make a run of a model of transformers: a folder that it saved, or a name on the hub.

    A LoRA adapter that PEFT saved is merged into its base.
    """
    given = _prepare(out, tokenizer)
    sources = hf.locate(source, with_tokenizer=given is None)
    found = hf.read(sources, given, reporter or Reporter())
    widened = TrainedModel(found.model, jax.tree.map(Widened, found.params), found.tokenizer, found.settings)
    return _save(widened, out, [it.name for it in sources if it.is_local])


def import_flat(
    source: str | Path,
    *,
    out: str | Path,
    recipe: recipes.Recipe = "gpt-tinystories",
    settings: Mapping[str, Any] | None = None,
    tokenizer: str | None = None,
    reporter: Reporter | None = None,
) -> Path:
    """Make a run of a headerless float32 file that holds the recipe's GPT. `settings` takes `model.` keys."""
    given = _prepare(out, tokenizer)
    found = flat.read(Path(source).expanduser(), recipe, settings or {}, given, reporter or Reporter())
    return _save(found, out, [source])


def _save(found: TrainedModel, out: str | Path, sources: Iterable[str | Path]) -> Path:
    folder = RunFolder(out).path
    paths = [path for it in sources if (path := Path(it).expanduser()).exists()]  # a name on the hub is public
    folder.mkdir(parents=True, exist_ok=True)
    restrict(folder, paths)  # first, so that nobody can open a file while it is written
    restrict(found.save(out), paths)
    return folder


def _prepare(out: str | Path, tokenizer: str | None) -> Tokenizer | None:
    """Find the quick mistakes before the slow reading. Returns the tokenizer of that name."""
    RunFolder(out).check_new()
    start_devices()
    return None if tokenizer is None else named_tokenizer(tokenizer)

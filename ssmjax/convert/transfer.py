"""`import_nx` and `export`: whole runs to and from other programs' files."""

import shutil
import tempfile
from pathlib import Path

from ssmjax import arrays
from ssmjax.config import DataSettings, Settings
from ssmjax.convert import nx
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.errors import UserError, unknown
from ssmjax.inference.trained import TrainedModel, load
from ssmjax.models.dlm.model import DLM
from ssmjax.reporting import Reporter
from ssmjax.runs.folder import RunFolder, describe_run


def import_nx(
    *,
    manifold: str | Path,
    base: str | Path,
    latent: str | Path | None = None,
    adapter: str | Path | None = None,
    out: str | Path,
    tokenizer: str | None = None,
) -> Path:
    """Make a run of the notebook's checkpoint files. The sizes come from their tensors."""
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
    parents = {part: arrays.digest(values) for part, values in found.params.items()}
    manifest = describe_run("imported", settings, {"tokenizer": chosen.fingerprint}, parents, {})
    folder = RunFolder(out)
    with folder.claim():
        if folder.exists():
            raise UserError(f"{out} is already a run, so it is left alone. Choose another --out.")
        folder.create(manifest, settings, chosen, found.params, steps=found.steps)
    return folder.path


def export(
    run: str | Path, *, format: str, out: str | Path, checkpoint: str = "latest", reporter: Reporter | None = None
) -> list[Path]:
    """Write a run's weights into the new or empty folder `out`. Returns the files."""
    if format not in _WRITERS:
        raise unknown("format", format, _WRITERS)
    folder, reporter = Path(out).expanduser(), reporter or Reporter()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{out} exists and is not empty, so it is left alone. Choose another --out.")
    trained = load(run, checkpoint=checkpoint, reporter=reporter)
    folder.absolute().parent.mkdir(parents=True, exist_ok=True)
    # Written beside the folder first, so that a refusal or a full disk leaves nothing that looks whole.
    with tempfile.TemporaryDirectory(dir=folder.absolute().parent) as partial:
        _WRITERS[format](trained, Path(partial), reporter)
        folder.mkdir(exist_ok=True)
        return [Path(shutil.move(file, folder)) for file in sorted(Path(partial).iterdir())]


def _write_nx(trained: TrainedModel, folder: Path, reporter: Reporter) -> None:
    model = trained.model
    if not isinstance(model, DLM):
        raise UserError("Only a DLM has the notebook's parts. Choose another --format.")
    if (model.width, model.vocabulary_size) != (512, 128):
        reporter.warn(
            f"The notebook has width 512 and 128 tokens written into it. Change those to {model.width} "
            f"and {model.vocabulary_size} there to use these files."
        )
    nx.write_parts(trained.params, trained._progress.part_steps, folder)


_WRITERS = {"nx": _write_nx}

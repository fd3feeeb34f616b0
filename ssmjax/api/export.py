"""`export`: a model's weights as files for another program."""

import functools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssmjax.api.load import Source, load
from ssmjax.convert import exported, gguf, hf, nx
from ssmjax.convert.folders import source_files
from ssmjax.convert.hf import peft_export
from ssmjax.convert.privacy import restrict
from ssmjax.errors import UserError, unknown
from ssmjax.files import is_empty, local_path
from ssmjax.inference.trained import TrainedModel
from ssmjax.reporting import Reporter

# Each takes a model, an empty folder (for gguf, a file's path) and a reporter.
_Writer = Callable[[TrainedModel, Path, Reporter], None]
_WRITERS: dict[str, _Writer] = {
    "safetensors": exported.write,
    "hf": hf.write,
    "peft": peft_export.write,
    "gguf": gguf.write,
    "nx": nx.write,
}


def export(
    run: Source,
    *,
    format: str,
    out: str | Path,
    checkpoint: str = "latest",
    dtype: str = "f32",
    base: str | Path | None = None,
    reporter: Reporter | None = None,
) -> list[Path]:
    """Write the weights of a run or a loaded model into the new or empty folder `out`. Returns the files.

    For the format "gguf", `out` is a new file, and `dtype` is the type of its matrices: "f32", "f16", "bf16"
    or "q8_0". The format "peft" holds a run's adapters and the weights that they adapt. To leave those weights out,
    give `base`: their folder of transformers, or their name on the hub.
    """
    write = _writer(format, dtype, base)
    path, reporter, one_file = local_path(out), reporter or Reporter(), format == "gguf"
    if one_file and os.path.lexists(path):
        raise UserError(f"{out} exists, so it is left alone. Give --out the name of a new file, such as model.gguf.")
    if path.exists() and (not path.is_dir() or not is_empty(path)):
        raise UserError(f"{out} exists and is not empty, so it is left alone. Choose another --out.")
    trained = load(run, checkpoint=checkpoint, reporter=reporter)
    trained.check_class()
    # Listed now, since the private folder below may be made inside the run.
    sources = source_files(trained.path) if trained.path else []
    path.absolute().parent.mkdir(parents=True, exist_ok=True)
    # Written beside its place first, so that a refusal or a full disk leaves nothing that looks whole.
    with tempfile.TemporaryDirectory(dir=path.absolute().parent) as partial:
        written = Path(partial, "export")
        if not one_file:
            written.mkdir()
        write(trained, written, reporter)
        if not sources:  # weights in memory may have come from any run
            written.chmod(written.stat().st_mode & stat.S_IRWXU)
        restrict(written, sources)
        if one_file:
            path.touch(exist_ok=False)  # it fails if a file has appeared meanwhile
            return [written.replace(path)]
        path.mkdir(written.stat().st_mode, exist_ok=True)
        return [Path(shutil.move(file, path)) for file in sorted(written.iterdir())]


def _writer(format: str, dtype: str, base: str | Path | None) -> _Writer:
    if format not in _WRITERS:
        raise unknown("format", format, _WRITERS)
    dtype = gguf.checked_dtype(dtype)
    if dtype != "f32" and format != "gguf":
        raise UserError(f"The {format} format is always written in f32. Leave --dtype out, or use --format gguf.")
    if base is not None and format != "peft":
        raise UserError(f"The {format} format holds a whole model. Leave --base out, or use --format peft.")
    options: dict[str, Any] = {"gguf": {"dtype": dtype}, "peft": {"base": base}}
    return functools.partial(_WRITERS[format], **options.get(format, {}))

"""`report`: the page of a run, a sweep or a probe as one HTML file. It never starts JAX."""

import functools
import html
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ssmjax.convert.privacy import restrict, without_folders
from ssmjax.data.tokenizers.base import DESCRIPTION_FILE
from ssmjax.errors import UserError
from ssmjax.files import local_path
from ssmjax.pages.folder_view import folder_contents, named_runs
from ssmjax.pages.reports import whole_page
from ssmjax.pages.run_view import RunView
from ssmjax.runs.manifest import NAME as MANIFEST
from ssmjax.runs.manifest import Manifest
from ssmjax.runs.reader import EXPORT
from ssmjax.runs.safe_files import own_file, read_object


@dataclass(frozen=True)
class Report:
    """The file at `path`. As a notebook cell's value, it shows inline."""

    path: Path

    def _repr_html_(self) -> str:
        page = html.escape(self.path.read_text("utf-8"))
        return f'<iframe sandbox="allow-scripts" style="width:100%;height:900px;border:0" srcdoc="{page}"></iframe>'


def report(run: str | Path, *, out: str | Path | None = None) -> Report:
    """Write the run's page to `out`, or else to RUN/report.html.

    For a folder of runs, such as a sweep's or a probe's, the page compares their groups and links to each run.
    """
    folder = local_path(run)
    is_one = any(own_file(folder, name) for name in (MANIFEST, EXPORT)) or not named_runs(folder)
    if is_one and not own_file(folder, EXPORT):
        Manifest.read(folder)  # for its explanation of what is not a run
    path = folder / "report.html" if out is None else local_path(out)
    if path.suffix.lower() not in (".html", ".htm") or os.path.isdir(path):
        raise UserError(f"{path} is not an HTML file's name. Give --out one that ends in .html.")
    try:
        page = whole_page(_contents(folder, is_one))
        path.parent.mkdir(parents=True, exist_ok=True)
        sources = [it for it in folder.iterdir() if it.name != path.name]  # before the private folder joins them
        # Where nobody else can look, until it has its permissions. A link at `path` is replaced, not written through.
        with tempfile.TemporaryDirectory(dir=path.parent) as partial:
            written = Path(partial, path.name)
            written.write_bytes(page.encode())
            restrict(written, sources)
            written.replace(path)
    except OSError as error:
        raise UserError(f"Cannot make {path} ({error}). Check the permissions, or choose another --out.") from error
    return Report(path)


def _contents(folder: Path, is_one: bool) -> dict[str, Any]:
    if not is_one:
        return folder_contents(folder, functools.partial(without_folders, tokenizer_name=None))
    tokenizer = read_object(folder, f"tokenizer/{DESCRIPTION_FILE}") or read_object(folder, DESCRIPTION_FILE)
    return without_folders(RunView(folder).contents(), tokenizer.get("name"))

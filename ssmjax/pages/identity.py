"""What tells an open page that its port now serves something else."""

import hashlib
from pathlib import Path

from ssmjax.runs import manifest
from ssmjax.runs.reader import EXPORT
from ssmjax.runs.safe_files import modified_at, read_object


def site_identity(first_place: Path, folder: Path, serving: bool) -> str:
    """It outlasts a restart, a resume, and a move while the server runs. Being a hash, it reveals no path."""
    # The place tells a run from its copy, and the rest tells it from whatever was in that place before.
    facts = [str(first_place), read_object(folder, manifest.NAME).get("identity"), modified_at(folder, EXPORT), serving]
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]

"""Writes named arrays with Orbax, which is slow to import. It writes NumPy arrays only in a run's first process."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from ssmjax.runs.stored_arrays import UNREADABLE, chunks, open_arrays


def orbax_saver() -> Callable[[Path, Mapping[str, Any]], None]:
    from ssmjax.runs.orbax_saving import save

    return save


def write_arrays(folder: Path, named: Mapping[str, Any]) -> None:
    """Returns only if they can be read back as they were given."""
    orbax_saver()(folder, named)
    try:
        same = {name for name, stored in open_arrays(folder) if _holds(stored, named[name])}
    except UNREADABLE as error:
        raise OSError(f"what was written cannot be read back ({error})") from error
    if same != named.keys():
        raise OSError(f"{min(named.keys() - same)} was not read back as it was written")


def _holds(stored: Any, array: Any) -> bool:
    return stored.shape == array.shape and all(
        stored[chunk].read().result().tobytes() == array[chunk].tobytes() for chunk in chunks(stored)
    )

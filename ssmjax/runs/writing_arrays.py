"""Writes named arrays with Orbax, which is slow to import. It writes NumPy arrays only in a run's first process."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ssmjax.runs.stored_arrays import UNREADABLE, read_arrays


def orbax_saver() -> Any:
    import jax
    import orbax.checkpoint as orbax

    # Each folder is written by one process, so Orbax must wait for no other.
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    return orbax.Checkpointer(
        orbax.PyTreeCheckpointHandler(multiprocessing_options=alone), multiprocessing_options=alone
    )


def write_arrays(folder: Path, named: Mapping[str, Any]) -> None:
    """Returns only if they can be read back as they were given."""
    orbax_saver().save(folder, named)
    try:
        same = {name for name, array in read_arrays(folder) if array.tobytes() == named[name].tobytes()}
    except UNREADABLE as error:
        raise OSError(f"what was written cannot be read back ({error})") from error
    if same != named.keys():
        raise OSError(f"{min(named.keys() - same)} was not read back as it was written")

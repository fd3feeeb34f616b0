"""Settings of the whole process. The command line applies them; importing the library never does."""

import os
from contextlib import suppress
from pathlib import Path

from ssmjax.files import cache_folder
from ssmjax.hardware import heap, presets

command_started: float | None = None  # by `time.monotonic`, where this process is one command. A budget counts from it
_wants_tuning = False


def tune_process() -> None:
    """Make this process train as fast as the command line does. Call it before importing JAX."""
    global _wants_tuning
    _wants_tuning = True
    tune_heap_for(presets.detect(os.environ)[0])
    os.environ.update(presets.merge([presets.WHOLE_SCANS], os.environ))
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(cache_folder("compiled")))
    os.environ.setdefault("JAX_COMPILATION_CACHE_MAX_SIZE", str(2**30))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if os.environ["JAX_COMPILATION_CACHE_MAX_SIZE"] != "-1":  # with no limit, JAX writes no time stamps at all
        _drop_half_written(cache_folder("compiled"))


def tune_heap_for(preset: str) -> None:
    """Only a CPU's training gains by one heap. For an accelerator, XLA's compiling threads would queue for its lock."""
    if _wants_tuning and preset == "cpu":
        heap.keep_freed_memory()


def _drop_half_written(cache: Path) -> None:
    """A kill can leave a compiled program without its time stamp, and JAX then fails to cache any other."""
    with suppress(OSError):
        names = set(os.listdir(cache))
        for name in names:
            if name.endswith("-cache") and f"{name.removesuffix('-cache')}-atime" not in names:
                (cache / name).unlink()

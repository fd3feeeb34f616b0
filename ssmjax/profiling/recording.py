"""Takes a profiler trace of a compiled step."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax

from ssmjax.errors import RunError, UserError
from ssmjax.hardware.devices import describe_devices
from ssmjax.profiling.breakdown import break_down
from ssmjax.profiling.events import read_events
from ssmjax.profiling.program import Program


class Recording:
    """Making one starts the trace. Wait for the device before that and before `finish`, so that it holds whole steps.

    The raw trace is copied into the folder `keep`, if there is one.
    """

    def __init__(self, keep: Path | None = None) -> None:
        self._keep = keep
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # tracing every Python call would slow the host, and so idle the device
        self._tracing, self._folder = False, None
        try:
            self._folder = tempfile.mkdtemp(prefix="ssmjax-trace-")
            jax.profiler.start_trace(self._folder, create_perfetto_trace=keep is not None, profiler_options=options)
        except (RuntimeError, OSError) as error:
            self.close()
            raise RunError(f"The profiler did not start ({_one_line(error)}). Stop any other trace first.") from error
        self._tracing = True

    def finish(self, compiled: Any, steps: int, seconds: float, data_seconds: float) -> dict[str, Any]:
        """Stop, and profile the `steps` that ran in `seconds`, of which `data_seconds` went on waiting for batches."""
        if not self._tracing or self._folder is None:
            raise RunError("This trace has already ended. Start another.")
        try:
            self._tracing = False
            jax.profiler.stop_trace()
            program = Program(compiled.as_text() or "")
            traces = [jax.profiler.ProfileData.from_file(str(path)) for path in Path(self._folder).rglob("*.xplane.pb")]
            events = read_events((plane for trace in traces for plane in trace.planes), program)
            if self._keep is not None:
                shutil.copytree(self._folder, self._keep, dirs_exist_ok=True)
        except (RuntimeError, OSError, ValueError) as error:
            raise RunError(f"The trace could not be saved ({_one_line(error)}). Check for a full disk.") from error
        finally:
            self.close()
        if not events:
            raise RunError(
                "The profiler saw no operation of the step. On a GPU, check that CUPTI or ROCm's tracer is installed "
                "and that no other profiler is attached."
            )
        device = describe_devices()
        name = device["kind"] if device["count"] == 1 else f"{device['count']} x {device['kind']}"
        return {"step": None, "device": name, **break_down(events, program, steps, seconds, data_seconds)}

    def close(self) -> None:
        """Abandon the trace, if it is still running."""
        if self._tracing:
            self._tracing = False
            with suppress(RuntimeError, OSError, ValueError):
                jax.profiler.stop_trace()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)


def writable(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --trace.") from error
    return folder


@contextmanager
def current_scope_names() -> Iterator[None]:
    """JAX's cache ignores scopes by default, and would return a program with the names it had when first compiled."""
    option = "jax_compilation_cache_include_metadata_in_key"
    before = getattr(jax.config, option)
    jax.config.update(option, True)
    try:
        yield
    finally:
        jax.config.update(option, before)


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split()).rstrip(".")

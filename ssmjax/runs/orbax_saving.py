"""Orbax's saver, set up to hold only a few chunks in memory. By default it holds two more copies of every array."""

import asyncio
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as orbax
import tensorstore

from ssmjax.arrays import Widened
from ssmjax.runs.stored_arrays import chunks

_CHUNK_BYTES = 2**23
_SMALL_BYTES = 2**20  # such arrays are all written at once, since each write waits for the disk
_LARGE_AT_ONCE = 4


class _ChunkWriter(orbax.type_handlers.NumpyHandler):
    async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
        turn = asyncio.Semaphore(_LARGE_AT_ONCE)
        writes = [_write(value, info, turn) for value, info in zip(values, infos, strict=True)]
        # After a failure the caller removes the folder, so no write may be left running.
        for error in filter(None, await asyncio.gather(*writes, return_exceptions=True)):
            raise error
        return []  # nothing is left to wait for


async def _write(value: Any, info: Any, turn: asyncio.Semaphore) -> None:
    specification = orbax.type_handlers.get_json_tspec_write(
        info,
        use_ocdbt=info.is_ocdbt_checkpoint,
        global_shape=value.shape,
        local_shape=value.shape,
        dtype=value.dtype,
        process_index=jax.process_index(),
        arg=orbax.SaveArgs(chunk_byte_size=_CHUNK_BYTES),
    )
    stored = await tensorstore.open(specification, dtype=value.dtype, create=True, open=True, context=info.ts_context)
    async with nullcontext() if value.size * value.dtype.itemsize <= _SMALL_BYTES else turn:
        for chunk in chunks(stored):
            await stored[chunk].write(value[chunk], can_reference_source_data_indefinitely=True)


def save(folder: Path, named: Mapping[str, Any]) -> None:
    # Each folder is written by one process, so Orbax must wait for no other.
    own = jax.process_index()
    alone = orbax.options.MultiprocessingOptions(primary_host=own, active_processes={own})
    writer = _ChunkWriter()
    usual = (jax.Array, orbax.type_handlers.get_type_handler(jax.Array))  # Orbax warns if this one is missing
    handlers = orbax.type_handlers.create_type_handler_registry((np.ndarray, writer), (Widened, writer), usual)
    handler = orbax.PyTreeCheckpointHandler(multiprocessing_options=alone, type_handler_registry=handlers)
    named = {name: it if isinstance(it, Widened) else np.asarray(it) for name, it in named.items()}
    orbax.Checkpointer(handler, multiprocessing_options=alone).save(folder, named)

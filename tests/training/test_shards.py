"""Several processes' shards, written here in turn. tests/hardware/test_many_devices.py has real processes."""

import ml_dtypes
import numpy as np
import orbax.checkpoint as orbax
import pytest

from ssmjax.arrays import Shards
from ssmjax.runs import shards
from ssmjax.runs.stored_arrays import read_arrays

CHANCE = np.random.default_rng(0)
SHARED = {
    "block.up": CHANCE.standard_normal((3, 64), np.float32),
    "moments.block.up": np.zeros((3, 64), np.float32),  # what a missing shard would read as
    "carried": CHANCE.standard_normal((2, 64, 5)).astype(ml_dtypes.bfloat16),
}
WHOLE = {"count": np.array(7, np.int32), "kept/flags": np.array([True, False])}


def share(process):
    """Each of two processes has two devices."""
    places = [np.s_[:, start : start + 16] for start in (32 * process, 32 * process + 16)]
    return WHOLE | {name: Shards(x.shape, [(it, x[it]) for it in places]) for name, x in SHARED.items()}


@pytest.fixture
def written(tmp_path):
    for process in (1, 0):
        shards.write(tmp_path / "partial", share(process), process)
    return tmp_path / "partial"


@pytest.mark.parametrize("read", [read_arrays, orbax.PyTreeCheckpointer().restore], ids=["ours", "Orbax"])
def test_joined_shards_are_read_as_whole_arrays_after_a_move(written, read):
    shards.join(written, share(0))
    found = dict(read(written.rename(written.with_name("weights"))))
    assert {name: (x.dtype, x.shape, x.tobytes()) for name, x in found.items()} == {
        name: (x.dtype, x.shape, x.tobytes()) for name, x in (SHARED | WHOLE).items()
    }


def test_a_host_that_wrote_somewhere_else_is_not_taken_for_zeros(written):
    written.with_name("partial.1.npz").unlink()
    with pytest.raises(OSError, match=r"shards of block\.up are missing"):
        shards.join(written, share(0))

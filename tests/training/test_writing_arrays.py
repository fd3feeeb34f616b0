"""Arrays are written and checked a chunk at a time."""

import hashlib

import ml_dtypes
import numpy as np
import orbax.checkpoint as orbax
import pytest

from ssmjax import arrays
from ssmjax.runs import orbax_saving
from ssmjax.runs.stored_arrays import read_arrays
from ssmjax.runs.writing_arrays import write_arrays

HALF = np.random.default_rng(0).normal(size=(24, 40)).astype(ml_dtypes.bfloat16)


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(orbax_saving, "_CHUNK_BYTES", 1024)
    monkeypatch.setattr(orbax_saving, "_SMALL_BYTES", 100)
    monkeypatch.setattr(orbax_saving, "_LARGE_AT_ONCE", 1)
    monkeypatch.setattr(arrays, "_VALUES_AT_ONCE", 100)


def test_we_and_orbax_read_back_every_kind_of_array(tmp_path):
    named = {"half": HALF, "count": np.array(3), "scalar": np.float32(2), "flags": np.array([True, False])}
    write_arrays(tmp_path / "saved", named | {"wide": arrays.Widened(HALF.T)})
    expected = arrays.digest(named | {"wide": HALF.T.astype(np.float32)})
    assert arrays.digest(dict(read_arrays(tmp_path / "saved"))) == expected
    assert arrays.digest(orbax.PyTreeCheckpointer().restore(tmp_path / "saved")) == expected


def test_a_wrong_value_in_the_last_chunk_is_found(tmp_path, monkeypatch):
    save, wrong = orbax_saving.save, HALF.copy()
    wrong[-1, -1] += 1
    monkeypatch.setattr(orbax_saving, "save", lambda folder, named: save(folder, {"half": wrong}))
    with pytest.raises(OSError, match="half was not read back"):
        write_arrays(tmp_path / "saved", {"half": HALF})


def test_a_digest_is_that_of_the_whole_array():
    whole = hashlib.sha256(b"wide(40, 24)float32" + HALF.T.astype(np.float32).tobytes()).hexdigest()
    assert arrays.digest({"wide": arrays.Widened(HALF.T)}) == whole

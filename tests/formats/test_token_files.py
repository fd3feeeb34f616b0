from pathlib import Path

import numpy as np
import pytest

from ssmjax.errors import UserError
from ssmjax.formats import nx
from ssmjax.formats.token_files import read_ids

DATASET = Path(__file__).parents[1] / "data/nx/scalar_valve/dataset.bin"


def ids_below(limit):
    return np.append(np.random.default_rng(0).integers(0, limit, 399), limit - 1)


@pytest.mark.parametrize(
    ("name", "limit", "dtype", "bits"),
    [
        ("a.u8", 256, "u1", None),
        ("a.u16", 50257, "<u2", None),
        ("a.u32", 70001, "<u4", None),
        ("a.bin", 50257, "<u2", 16),
        ("a.bin", 65, "<u2", None),
        ("a.bin", 4, "<u2", None),
        ("a.bin", 50257, "<i8", None),
        ("train.bin", 50257, "<u2", None),
        ("train.bin", 70001, "<u4", None),
        ("train.bin", 200_000, "<u4", None),
    ],
)
def test_a_width_that_is_given_or_evident(tmp_path, name, limit, dtype, bits):
    ids_below(limit).astype(dtype).tofile(tmp_path / name)
    np.testing.assert_array_equal(read_ids(tmp_path / name, bits), ids_below(limit))


@pytest.mark.parametrize(("limit", "dtype"), [(50257, "<u2"), (128, "u1")])
def test_an_unclear_width_is_asked_for(tmp_path, limit, dtype):
    ids_below(limit).astype(dtype).tofile(tmp_path / "a.bin")
    with pytest.raises(UserError, match=r"width .* unclear.*data\.token_bits"):
        read_ids(tmp_path / "a.bin", None)


def test_a_width_that_cannot_be_right_is_refused(tmp_path):
    (tmp_path / "a.u16").write_bytes(bytes(7))
    with pytest.raises(UserError, match="not a whole number of 16-bit ids"):
        read_ids(tmp_path / "a.u16", None)
    with pytest.raises(UserError, match="8, 16, 32 or 64"):
        read_ids(tmp_path / "a.u16", 12)


@pytest.mark.parametrize(
    ("array", "message"), [(np.zeros(4), "float64"), (np.array([{"a": 1}], object), "Cannot read")]
)
def test_numpy_files_of_floats_or_pickles_are_refused(tmp_path, array, message):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(UserError, match=message):
        read_ids(tmp_path / "a.npy", None)


def test_an_nx_dataset_is_known_by_its_content_whatever_its_name(tmp_path):
    (tmp_path / "train.bin").write_bytes(DATASET.read_bytes())
    np.testing.assert_array_equal(read_ids(tmp_path / "train.bin", None), nx.read_dataset(DATASET))


def test_a_truncated_nx_dataset_is_not_taken_for_raw_ids(tmp_path):
    (tmp_path / "train.bin").write_bytes(DATASET.read_bytes()[:400])
    with pytest.raises(UserError, match=r"train\.bin"):
        read_ids(tmp_path / "train.bin", None)


def test_raw_ids_that_begin_as_an_erlang_map_does(tmp_path):
    ids = np.append(int.from_bytes(b"\x83t", "little"), ids_below(50257)).astype("<u2")
    ids.tofile(tmp_path / "train.bin")
    np.testing.assert_array_equal(read_ids(tmp_path / "train.bin", None), ids)

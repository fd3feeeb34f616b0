import tracemalloc
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from ssmjax.errors import UserError
from ssmjax.formats import erlang, nx

REFERENCE = Path(__file__).parents[1] / "data/nx"
IDS = np.arange(6, dtype=np.int32).reshape(2, 3)
TENSOR = nx.from_array(IDS)


def serialized(index, buffers, order=0):
    encoded = erlang.encode(index)
    return b"nx\x01" + bytes([order]) + len(encoded).to_bytes(8) + encoded + buffers


@pytest.fixture
def save(tmp_path):
    def write(content):
        path = tmp_path / "saved.bin"
        path.write_bytes(content if isinstance(content, bytes) else erlang.encode(content))
        return path

    return write


def test_every_reference_file_is_recognised():
    files = [*REFERENCE.glob("*/*.bin"), *REFERENCE.glob("*/*.nx")]
    assert len(files) == 22
    assert [file for file in files if not nx.looks_like_nx(file.read_bytes()[:4096])] == []


def test_token_files_and_text_are_not_mistaken_for_nx():
    tokens = np.random.default_rng(0).integers(0, 50257, 2048).astype("<u2").tobytes()
    heads = [b"", b"\x83", b"nx is a tensor library", "ƒthe state of __struct__".encode("cp1252")]
    heads += [bytes([131, second]) + tokens[2:] for second in range(256)]
    heads += [b"nx\x01\x00" + tokens[4:], b"\x83t\0\0\0\x01" + tokens[6:]]
    assert not any(map(nx.looks_like_nx, heads))


@pytest.mark.parametrize("name", ["scalar_valve/dataset", "as_saved/dataset_u8", "as_saved/dataset_s64_named"])
def test_the_dataset_reads_the_same_however_it_was_saved(name):
    text = (
        "use 41,000 steps are expensive, and nobody wants to pay for them twice!\n"
        "A small model reads one letter at a time and kee"
    )
    assert nx.read_dataset(REFERENCE / f"{name}.bin").tolist() == list(text.encode())


def test_a_dataset_is_not_copied_into_memory(save):
    path = save(nx.from_array(np.ones((2**11, 2**10), np.int32)))
    tracemalloc.start()
    try:
        assert nx.read_dataset(path).shape == (2**21,)
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("element", "data", "values"),
    [
        (("u", 2), b"\x1b\x40", [0, 1, 2, 3, 1]),
        (("s", 2), b"\x1b", [0, 1, -2, -1]),
        (("u", 4), b"\x7f\x80", [7, 15, 8]),
        (("s", 4), b"\x7f\x80", [7, -1, -8]),
        (("s", 8), b"\xff", [-1]),
        (("u", 16), b"\x01\xff", [0xFF01]),
        (("f", 8), b"\x3e", [1.5]),
        (("f8_e4m3fn", 8), b"\x3c", [1.5]),
        (("f", 16), b"\x00\x3e", [1.5]),
        (("bf", 16), b"\xc0\x3f", [1.5]),
        (("c", 64), b"\0\0\xc0\x3f\0\0\0\xc0", [1.5 - 2j]),
    ],
)
def test_each_type_is_read_from_its_bits(element, data, values):
    tensor = TENSOR | {"type": element, "shape": (len(values),), "data": {"state": memoryview(data)}}
    assert nx.to_array(tensor).tolist() == values


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64, np.float64, ml_dtypes.bfloat16])
def test_an_array_survives_a_round_trip_in_any_memory_order(dtype):
    array = np.arange(24).astype(dtype).reshape(4, 6).T[::2]
    restored = nx.to_array(erlang.decode(erlang.encode(nx.from_array(array))))
    np.testing.assert_array_equal(restored, array, strict=True)


INDEX = ("t", (2, 3), ("s", 32), ["nil", "nil"], [], 2, 24)
OLD_TENSOR = ("tensor", (2, 3), ("s", 32), ["nil", "nil"], IDS.tobytes())


@pytest.mark.parametrize(
    "content",
    [
        serialized(INDEX, b".." + IDS.tobytes()),
        serialized(INDEX, b".." + IDS.astype(">i4").tobytes(), order=1),
        erlang.encode((1, "little", OLD_TENSOR)),
        erlang.encode((1, "big", (*OLD_TENSOR[:4], IDS.astype(">i4").tobytes()))),
    ],
    ids=["little-endian", "big-endian", "old little-endian", "old big-endian"],
)
def test_a_serialized_tensor_is_a_dataset(save, content):
    assert nx.looks_like_nx(content)
    assert nx.read_dataset(save(content)).tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "index",
    [
        ("container", {"params": ("container", (OLD_TENSOR,))}),
        ("Elixir.Nx.Container.Map", [("params", ("Elixir.Nx.Container.Tuple", [([], OLD_TENSOR)], "ok"))], "ok"),
    ],
)
def test_serialized_containers_become_maps_and_tuples(save, index):
    (tensor,) = nx.load(save((1, "little", index)))["params"]
    np.testing.assert_array_equal(nx.to_array(tensor), IDS)


REFUSED = {
    "bare checkpoint": ((TENSOR, TENSOR), "looks like a checkpoint"),
    "checkpoint in a map": ({"params": (TENSOR,)}, "looks like a checkpoint"),
    "list": ([1, 2, 3], "Expected an Nx tensor"),
    "number": (7, "integer token ids"),
    "floats": (nx.from_array(IDS.astype(np.float32)), "integer token ids, found float32"),
    "negative": (nx.from_array(IDS - 1), "found -1"),
    "on a device": (TENSOR | {"data": {"__struct__": "Elixir.EXLA.Backend"}}, "Nx.backend_copy"),
    "vectorized": (TENSOR | {"vectorized_axes": [("rows", 2)]}, "Nx.devectorize"),
    "unknown type": (TENSOR | {"type": ("s", 24)}, "type is unknown"),
    "wrong length": (TENSOR | {"shape": (7,)}, "has 24 bytes"),
    "negative axes": (TENSOR | {"shape": (-2, -3)}, "shape is invalid"),
    "too many axes": (TENSOR | {"shape": (6,) + (1,) * 70}, "shape is invalid"),
    "empty file": (b"", "truncated"),
    "short buffers": (serialized(INDEX, bytes(25)), "truncated"),
    "foreign index": (serialized(("t", 1), b""), "index of tensors"),
}


@pytest.mark.parametrize(("content", "message"), REFUSED.values(), ids=REFUSED)
def test_what_is_not_a_dataset_is_refused_by_name(save, content, message):
    with pytest.raises(UserError, match=f"saved.bin: .*{message}"):
        nx.read_dataset(save(content))

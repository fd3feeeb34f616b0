"""Files that already hold token ids: NumPy arrays, llm.c shards, headerless little-endian ids and Nx datasets."""

from pathlib import Path
from tokenize import TokenError

import numpy as np

from ssmjax.errors import UserError
from ssmjax.formats.streams import reading

NUMPY_MAGIC = b"\x93NUMPY"
SUFFIX_BITS = {".u8": 8, ".u16": 16, ".u32": 32}
NANOGPT_FILES = ("train.bin", "val.bin")
SHARD_BITS = {(20240520).to_bytes(4, "little"): 16, (20240801).to_bytes(4, "little"): 32}  # by llm.c's magic number
_SHARD_HEADER = 1024


def read_ids(path: Path, token_bits: int | None) -> np.ndarray:
    """The file's integers, memory-mapped where the format allows. Rows, if any, follow one another."""
    from ssmjax.formats import nx  # slow to import, and text never needs it

    if token_bits not in (None, 8, 16, 32, 64):
        raise UserError(f"data.token_bits is {token_bits}. Choose 8, 16, 32 or 64.")
    with reading(path):
        content = np.memmap(path, np.uint8, mode="r")
        head = content[:4096].tobytes()
        if head.startswith(NUMPY_MAGIC):
            return _read_numpy(path)
        if nx.looks_like_nx(head):
            return nx.read_dataset(path)
    if head[:4] in SHARD_BITS:
        return _read_shard(path, content, SHARD_BITS[head[:4]])
    bits = SUFFIX_BITS.get(path.suffix.lower()) or token_bits or _evident_bits(path, content)
    if bits is None:
        raise UserError(
            f"{path} has no header, and the width of its ids is unclear. "
            "Give it with --set data.token_bits=16 (or 8, 32 or 64)."
        )
    if len(content) % (bits // 8):
        raise UserError(
            f"{path} has {len(content):,} bytes, which is not a whole number of {bits}-bit ids. "
            "Check that it is whole, and its width (--set data.token_bits=16)."
        )
    return content.view(f"<u{bits // 8}")


def _read_shard(path: Path, content: np.ndarray, bits: int) -> np.ndarray:
    count, ids = int.from_bytes(content[8:12].tobytes(), "little"), content[_SHARD_HEADER:]
    if len(ids) != count * bits // 8:
        raise UserError(
            f"The header of {path} promises {count:,} ids, but it holds {len(ids) * 8 // bits:,}. Fetch it again."
        )
    return ids.view(f"<u{bits // 8}")


def _read_numpy(path: Path) -> np.ndarray:
    try:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
    except (ValueError, SyntaxError, TokenError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise UserError(f"Cannot read {path} ({cause}). Save an array of integers with numpy.save.") from error
    if array.dtype.kind not in "iu":
        raise UserError(f"{path} holds {array.dtype} values, but token ids are integers. Save it as uint32.")
    return array


def _evident_bits(path: Path, content: np.ndarray) -> int | None:
    """The greatest width at which the ids' upper halves are next to empty, or else nanoGPT's."""
    sample = content[: min(len(content) // 8 * 8, 1 << 22)]
    for bits in (64, 32, 16):
        halves = sample.view(f"<u{bits // 16}")
        if len(halves) >= 16 and 256 * int(halves[1::2].max()) < int(halves[0::2].max()):
            return bits
    return 16 if path.name in NANOGPT_FILES else None

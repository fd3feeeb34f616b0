"""The peak resident memory of `ssmjax import hf`, for random bf16 weights with the sizes of Llama 3.2 1B.

    python benchmarks/import_memory.py [--depth 16] [--vocabulary 128256]

It needs 5 GB in the folder for temporary files, and leaves nothing there.
"""

import argparse
import math
import multiprocessing
import os
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

from ssmjax.formats.tensors import WEIGHTS, write_json, write_tensors

WIDTH = 2048
MLP_WIDTH = 8192
KEY_WIDTH = 512
BLOCK = {
    "input_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEY_WIDTH, WIDTH),
    "self_attn.v_proj": (KEY_WIDTH, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "post_attention_layernorm": (WIDTH,),
    "mlp.gate_proj": (MLP_WIDTH, WIDTH),
    "mlp.up_proj": (MLP_WIDTH, WIDTH),
    "mlp.down_proj": (WIDTH, MLP_WIDTH),
}


def write_checkpoint(folder: Path, depth: int, vocabulary: int) -> None:
    shapes = {f"layers.{number}.{name}": shape for number in range(depth) for name, shape in BLOCK.items()}
    shapes |= {"embed_tokens": (vocabulary, WIDTH), "norm": (WIDTH,)}
    # Drawn once and repeated, in stretches that are longer than any compressor looks back.
    values = np.random.default_rng(0).normal(0, 0.02, 2**24).astype(ml_dtypes.bfloat16)
    tensors = {f"model.{name}.weight": np.resize(values[: math.prod(it)], it) for name, it in shapes.items()}
    write_tensors(folder / WEIGHTS, tensors)
    config = {"model_type": "llama", "hidden_size": WIDTH, "intermediate_size": MLP_WIDTH, "vocab_size": vocabulary}
    config |= {"num_hidden_layers": depth, "num_attention_heads": 32, "num_key_value_heads": 8}
    write_json(folder / "config.json", config | {"tie_word_embeddings": True, "max_position_embeddings": 131072})


def peak_bytes(*arguments: str | Path) -> int:
    """Of one `ssmjax` process, on Linux."""
    process = os.posix_spawn(sys.executable, [sys.executable, "-m", "ssmjax", *arguments], os.environ)
    _, status, usage = os.wait4(process, 0)
    if status:
        raise SystemExit("The import failed.")
    return 1024 * usage.ru_maxrss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--depth", type=int, default=16)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, because a child's peak starts at its parent's.
        with multiprocessing.Pool(1) as pool:
            pool.apply(write_checkpoint, (folder, options.depth, options.vocabulary))
        size = (folder / WEIGHTS).stat().st_size
        peak = peak_bytes("import", "hf", folder, "--out", folder / "run")
    print(f"The file has {size / 1e9:.2f} GB. The import's peak is {peak / 1e9:.2f} GB, {peak / size:.2f} times that.")


if __name__ == "__main__":
    main()

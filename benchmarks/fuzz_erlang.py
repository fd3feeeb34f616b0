"""Feed mutated Nx files to their readers, and fail on anything but a result or a one-line UserError.

Run from the repository root: python -m benchmarks.fuzz_erlang --seconds 600
"""

import argparse
import random
import resource
import signal
import tempfile
import time
import warnings
import zlib
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ssmjax.convert.nx import read_parts
from ssmjax.errors import UserError
from ssmjax.formats import erlang, nx

REFERENCE = Path(__file__).parents[1] / "tests/data/nx"
PARTS = {"manifold": "phase1", "base": "phase2", "latent": "phase3", "adapter": "phase4_init"}
MEMORY_BYTES = 2**30
SECONDS_AN_INPUT = 5
ODD_TERMS: list[Any] = [
    *(0, 1, 2, -1, 2**31, 2**63, 10**5000, 0.5, float("nan"), float("inf")),
    *("nil", "t", "tensor", "container", "big", "params", "step", "big_endian", "vectorized_axes"),
    *(b"", [], {}, (), (1,), (1,) * 70, (2**62, 2**62), [[]], [("x", 2)]),
    *(("s", 2), ("u", 4), ("f", 8), ("bf", 16), ("s", 32), ("u", 64), ("c", 64)),
]


def mutate_bytes(content: bytes, rng: random.Random) -> bytes:
    mutant = bytearray(content)
    for _ in range(rng.choice([1, 1, 2, 8])):
        # Most bytes are tensor values, so aim at the start or near an atom more often than not.
        anywhere = rng.randrange(len(mutant) + 1)
        near_atom = mutant.find(rng.choice([b"state", b"shape", b"type", b"nil", b"ref"]), anywhere)
        start = max(0, rng.choice([anywhere, rng.randrange(16), near_atom + rng.randint(-8, 24)]))
        source = rng.randrange(len(content))
        patch = rng.choice(
            [
                b"",
                rng.randbytes(rng.randint(1, 4)),
                bytes([rng.randint(70, 121)]) + rng.choice([b"", b"\x01", b"\0\0\0\x01", b"\xff" * 4]),
                content[source : source + rng.randrange(200)],
                b"h\x01" * rng.choice([3, 99, 5000]),
            ]
        )
        replaced = rng.choices([len(patch), 0, 1, len(mutant)], weights=[12, 3, 3, 1])[0]
        mutant[start : start + replaced] = patch
    return bytes(mutant)


def mutate_term(term: Any, rng: random.Random) -> Any:
    """Change one subterm. The result still decodes, so it reaches the checks behind the decoder."""
    if not isinstance(term, tuple | list | dict) or not term:
        return rng.choice(ODD_TERMS)
    items = list(term.items() if isinstance(term, dict) else term)
    index = rng.randrange(len(items))
    match rng.randrange(12):
        case 0:
            return rng.choice(ODD_TERMS)
        case 1:
            del items[index]
        case 2:
            items[index] = rng.choice(items)
        case _ if isinstance(term, dict):
            items[index] = (items[index][0], mutate_term(items[index][1], rng))
        case _:
            items[index] = mutate_term(items[index], rng)
    return type(term)(items)


def mutate(content: bytes, rng: random.Random) -> bytes:
    # References cannot be encoded again, so the file that holds them only has its bytes changed.
    if b"DeviceBuffer" in content or rng.random() < 0.5:
        mutant = mutate_bytes(content, rng)
    elif content.startswith(b"nx"):
        end = 12 + int.from_bytes(content[4:12])
        index = erlang.encode(mutate_term(erlang.decode(content[12:end]), rng))
        mutant = content[:4] + len(index).to_bytes(8) + index + content[end:]
    else:
        mutant = erlang.encode(mutate_term(erlang.decode(content), rng))
    if rng.random() < 0.05:
        return erlang.COMPRESSED + len(mutant[1:]).to_bytes(4) + zlib.compress(mutant[1:], 1)
    return mutant


def outcome(read: Callable[[Any], object], argument: object) -> str:
    try:
        read(argument)
    except UserError as error:
        assert "\n" not in str(error) and len(str(error)) < 1500, error
        return "refused"
    return "read"


def fuzz(seconds: float, seed: int, path: Path) -> Counter[str]:
    """Count the outcomes. After a failure, `path` holds the input that caused it."""
    rng = random.Random(seed)
    seeds = {file: file.read_bytes() for file in sorted(REFERENCE.glob("*/*")) if file.suffix != ".json"}
    counts: Counter[str] = Counter()
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        file = rng.choice(list(seeds))
        mutant = mutate(seeds[file], rng)
        path.write_bytes(mutant)
        folder = REFERENCE / "scalar_valve" if file.parent.name == "as_saved" else file.parent
        files = {part: folder / f"{name}.bin" for part, name in PARTS.items()}
        fitting = [part for part, name in PARTS.items() if name[:6] == file.name[:6]]
        part = rng.choice(fitting if fitting and rng.random() < 0.8 else list(PARTS))
        files = {"manifold": files["manifold"], "base": files["base"], part: path}

        signal.alarm(SECONDS_AN_INPUT)
        nx.looks_like_nx(mutant[:4096])
        counts[f"decode {outcome(erlang.decode, mutant)}"] += 1
        counts[f"read_dataset {outcome(nx.read_dataset, path)}"] += 1
        counts[f"read_parts {outcome(read_parts, files)}"] += 1
        signal.alarm(0)
        counts["inputs"] += 1
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("error")
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    # SIGALRM keeps its default action, which ends the process even inside a call to C.
    path = Path(tempfile.mkdtemp(prefix="fuzz-erlang-")) / "input.bin"
    print(f"If this run fails, its last input is in {path}", flush=True)
    counts = fuzz(arguments.seconds, arguments.seed, path)
    path.unlink()
    path.parent.rmdir()
    for name, count in sorted(counts.items()):
        print(f"{count:>10,}  {name}")
    print(f"Peak resident memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024} MiB")


if __name__ == "__main__":
    main()

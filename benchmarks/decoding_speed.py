"""Decoding and reading a prompt at batch 1, against llama.cpp on the same cores.

python benchmarks/decoding_speed.py [MODEL...] [--llama-bench PROGRAM]

A model is a run, a name on the hub, or one of the hybrids below, which have random weights and the size of
SmolLM2-135M. All contenders take turns, and a ratio is the median of the rounds' own ratios. Ours include making the
state and choosing each token. Loading and compiling are left out.
"""

import argparse
import functools
import json
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import measure
import numpy as np

import ssmjax

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
SIZES = {"name": "stack", "width": 576, "heads": 9, "mlp_width": 1536, "context": 8192, "tied": True}
HYBRIDS: dict[str, dict[str, Any]] = {
    "granite": {
        "depth": 22,
        "mixers": [*["mamba2"] * 5, "attention", *["mamba2"] * 4],
        "without_mlp": [],
        "mixer_options": {"key_value_heads": 3, "rope_share": 0.0},
    },
    "qwen3.5": {
        "depth": 20,
        "mixers": [*["deltanet"] * 3, "attention"],
        "mixer_options": {
            "deltanet": {"value_heads": 8, "head_size": 128},
            "attention": {"key_value_heads": 3, "query_key_norm": True, "output_gate": True, "rope_share": 0.25},
        },
    },
}
RIVALS = {"fp32": ["f32"], "bf16": ["bf16", "f16"]}  # the GGUF types whose weights have as many bits
GGUF_TYPES = ("f32", "bf16", "f16", "q8_0")


class Speeds(NamedTuple):
    """In tokens a second."""

    decoding: float
    prompt: float


def find_run(name: str, folder: Path) -> Path:
    from ssmjax.models.parameters import draw
    from ssmjax.models.registry import build_model
    from ssmjax.settings.schema import Settings

    if Path(name).is_dir():
        return Path(name)
    if (run := folder / name.replace("/", "--")).exists():
        return run
    if name not in HYBRIDS:
        return ssmjax.import_hf(name, out=run)
    tokenizer = ssmjax.load(find_run(SMOLLM2, folder)).tokenizer
    settings = Settings(SIZES | HYBRIDS[name], ())
    model = build_model(settings, tokenizer.vocabulary_size)
    return ssmjax.TrainedModel(model, draw(model.plan(), 0), tokenizer, settings).save(run)


def our_speeds(trained: Any, options: argparse.Namespace) -> Speeds:
    from ssmjax.inference.sampling import Decoder, Row, Sampling

    def seconds(prompt_tokens: int, new_tokens: int) -> float:
        started = time.perf_counter()
        row = Row(trained.tokenizer, np.arange(prompt_tokens), Sampling(temperature=0), np.random.default_rng(0))
        decoder = Decoder(trained.model, trained.tokenizer, [1])
        while (remaining := prompt_tokens + new_tokens - len(row.window)) > 0:
            decoder.advance(trained.language_params, [row], remaining)
        return time.perf_counter() - started

    return Speeds(options.tokens / seconds(1, options.tokens), options.prompt / seconds(options.prompt, 1))


def llama_speeds(file: Path, options: argparse.Namespace) -> Speeds:
    cores = len(os.sched_getaffinity(0))
    line = [options.llama_bench, "-m", file, "-p", options.prompt, "-n", options.tokens, "-t", cores]
    line += ["-r", 1, "-ngl", 0, "--flash-attn", 1, "-o", "json"]
    prompt, decoding = json.loads(subprocess.run(list(map(str, line)), capture_output=True, check=True).stdout)
    return Speeds(decoding["avg_ts"], prompt["avg_ts"])


def contenders(run: Path, folder: Path, options: argparse.Namespace) -> dict[str, Callable[[], Speeds]]:
    """Each of our precisions, followed by its rivals."""
    found: dict[str, Callable[[], Speeds]] = {}
    ours = {rivals[0]: precision for precision, rivals in RIVALS.items()}
    for dtype in GGUF_TYPES:
        if dtype in ours:
            trained = ssmjax.load(run, precision=ours[dtype])
            our_speeds(trained, options)  # compiles
            found[f"ssmjax {ours[dtype]}"] = functools.partial(our_speeds, trained, options)
        if options.llama_bench:
            if not (file := folder / f"{run.name}-{dtype}.gguf").exists():
                ssmjax.export(run, format="gguf", out=file, dtype=dtype)
            found[f"llama.cpp {dtype}"] = functools.partial(llama_speeds, file, options)
    return found


def race(name: str, folder: Path, options: argparse.Namespace) -> None:
    racing = contenders(find_run(name, folder), folder, options)
    rounds = [{label: speeds() for label, speeds in racing.items()} for _ in range(options.rounds)]
    print(name)
    for label in racing:
        decoding, prompt = map(statistics.median, zip(*(it[label] for it in rounds), strict=True))
        print(f"  {label}: decodes {decoding:.1f} tokens/s, reads {prompt:,.0f} tokens/s")
    for precision, rivals in RIVALS.items() if options.llama_bench else ():
        for dtype in rivals:
            ratios = [it[f"ssmjax {precision}"].decoding / it[f"llama.cpp {dtype}"].decoding for it in rounds]
            spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
            print(f"  {precision} decodes {statistics.median(ratios):.2f}x as fast as {dtype} ({spread})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", default=[SMOLLM2, *HYBRIDS])
    parser.add_argument("--llama-bench", help="the path of that program")
    parser.add_argument("--tokens", type=int, default=32, help="to decode")
    parser.add_argument("--prompt", type=int, default=128, help="tokens to read")
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--keep", type=Path, help="a folder that keeps the models for the next time")
    options = parser.parse_args()
    ssmjax.tune_process()
    print(measure.machine())
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.models:
            race(name, options.keep or Path(scratch), options)

"""The gradient of a Mamba-2 and of a Gated DeltaNet, against other programs' in float32.

pip install ".[peers]" mamba2-jax
python benchmarks/mixer_gradients.py [mamba2] [deltanet] [deltanet-without-mlp]
"""

import functools
import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import measure
import numpy as np

import ssmjax

DEPTH, WIDTH, HEAD_SIZE, STATE_SIZE, MLP_WIDTH, VOCABULARY, CHUNKS = 4, 256, 64, 64, 704, 2048, (32, 64)
TOKENS, TARGETS = np.random.default_rng(0).integers(VOCABULARY, size=(2, 8, 256))
Contender = tuple[Callable[[], Any], int]  # one gradient of the loss by every weight, and how many weights there are


def in_jax(logits: Callable, params: Any) -> Contender:
    import jax
    import optax

    def loss(params: Any, tokens: jax.Array, targets: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(logits(params, tokens), targets).mean()

    gradient = functools.partial(jax.jit(jax.grad(loss)), *jax.device_put((params, TOKENS, TARGETS)))
    return lambda: jax.block_until_ready(gradient()), sum(it.size for it in jax.tree.leaves(params))


def in_torch(model: Any) -> Contender:
    import torch

    def gradient() -> None:
        model.zero_grad()
        logits = model(torch.from_numpy(TOKENS), use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.from_numpy(TARGETS).flatten()).backward()

    return gradient, sum(it.numel() for it in model.parameters())


def ours(mixer: str, mlp: bool, chunk: int) -> Contender:
    from ssmjax.models.modern import Modern
    from ssmjax.models.parameters import draw

    model = Modern(
        vocabulary_size=VOCABULARY,
        depth=DEPTH,
        width=WIDTH,
        mlp_width=MLP_WIDTH,
        mixers=(mixer,),
        mixer_options={"head_size": HEAD_SIZE, "chunk": chunk}
        | ({"state_size": STATE_SIZE} if mixer == "mamba2" else {}),
        without_mlp=() if mlp else (mixer,),
    )
    return in_jax(lambda params, tokens: model(params, tokens)[0], draw(model.plan(), 0))


def mamba2_sizes(chunk: int) -> dict[str, Any]:
    sizes = {"vocab_size": VOCABULARY, "hidden_size": WIDTH, "num_hidden_layers": DEPTH, "tie_word_embeddings": True}
    return sizes | {"state_size": STATE_SIZE, "head_dim": HEAD_SIZE, "chunk_size": chunk}


def mamba2_jax(chunk: int) -> Contender:
    from flax import nnx
    from mamba2_jax import Mamba2Config, Mamba2ForCausalLM

    graph, params = nnx.split(Mamba2ForCausalLM(Mamba2Config(**mamba2_sizes(chunk)), rngs=nnx.Rngs(0)))
    return in_jax(lambda params, tokens: nnx.merge(graph, params)(tokens)["logits"], params)


def transformers_mamba2(chunk: int) -> Contender:
    from transformers import Mamba2Config, Mamba2ForCausalLM

    return in_torch(
        Mamba2ForCausalLM(Mamba2Config(**mamba2_sizes(chunk), num_heads=2 * WIDTH // HEAD_SIZE, n_groups=1))
    )


def transformers_deltanet(mlp: bool, chunk: int) -> Contender:
    """Qwen3.5 with the gated delta rule in every block. Its chunk size is no setting, so it is patched in."""
    import torch
    from transformers.models.qwen3_5 import Qwen3_5TextConfig
    from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

    config = Qwen3_5TextConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=MLP_WIDTH,
        num_hidden_layers=DEPTH,
        layer_types=["linear_attention"] * DEPTH,
        linear_key_head_dim=HEAD_SIZE,
        linear_value_head_dim=HEAD_SIZE,
        linear_num_key_heads=WIDTH // HEAD_SIZE,
        linear_num_value_heads=WIDTH // HEAD_SIZE,
        tie_word_embeddings=True,
    )
    model = qwen.Qwen3_5ForCausalLM(config)
    if not mlp:
        for layer in model.model.layers:
            layer.mlp = layer.post_attention_layernorm = torch.nn.Identity()
    rule = functools.partial(qwen.torch_chunk_gated_delta_rule, chunk_size=chunk)
    gradient, weights = in_torch(model)
    return mock.patch.object(qwen, "torch_chunk_gated_delta_rule", rule)(gradient), weights


def race(title: str, makers: dict[str, Callable[[int], Contender]]) -> None:
    contenders = {f"{name} {chunk}": make(chunk) for name, make in makers.items() for chunk in CHUNKS}
    counts = {name: weights for name, (_, weights) in contenders.items()}
    if len(set(counts.values())) > 1:
        raise SystemExit(f"The models differ in their numbers of weights: {counts}")
    gradients = {name: gradient for name, (gradient, _) in contenders.items()}
    seconds = measure.median_seconds(gradients, rounds=5, calls=1, settling=0.12)
    best = {name: min(seconds[f"{name} {chunk}"] for chunk in CHUNKS) for name in makers}
    print(f"{title}, {max(counts.values()):,} weights")
    for name in makers:
        times = ", ".join(f"{1000 * seconds[f'{name} {chunk}']:.0f} ms at chunk {chunk}" for chunk in CHUNKS)
        print(f"  {name}: {times}; {best[name] / best['ssmjax']:.2f} times our time")


RACES: dict[str, dict[str, Callable[[int], Contender]]] = {
    "mamba2": {
        "ssmjax": functools.partial(ours, "mamba2", False),
        "transformers": transformers_mamba2,
        "mamba2-jax": mamba2_jax,
    },
    **{
        title: {
            "ssmjax": functools.partial(ours, "deltanet", mlp),
            "transformers": functools.partial(transformers_deltanet, mlp),
        }
        for title, mlp in (("deltanet", True), ("deltanet-without-mlp", False))
    },
}

if __name__ == "__main__":
    ssmjax.tune_process()  # PyTorch gains from its allocator settings too
    import torch

    torch.set_flush_denormal(True)  # as XLA does; decays make many denormal numbers, which are slow
    print(f"{measure.machine()}, torch {torch.__version__}")
    for title in sys.argv[1:] or RACES:
        race(title, RACES[title])

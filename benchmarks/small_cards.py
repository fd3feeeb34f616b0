"""The memory that adapters, distilling and chat need on a GPU, for published sizes, by XLA's compiler with no card.

pip install ".[cuda]"
python benchmarks/small_cards.py adapters qwen3.5-0.8b
python benchmarks/small_cards.py distill llama-3.2-1b
python benchmarks/small_cards.py chat llama-3.2-1b [--tokens 4096]
"""

import argparse
from types import SimpleNamespace
from typing import Any
from unittest import mock

import compile_for_gpu as tool
import jax
import numpy as np

import ssmjax
from ssmjax.hardware.memory import memory_needed
from ssmjax.inference import decoding
from ssmjax.inference.sampling import TOKENS_A_CALL
from ssmjax.models.caches import fresh_state, room_for, state_bytes
from ssmjax.models.storage import cast_for_decoding
from ssmjax.settings import recipes
from ssmjax.training import student
from ssmjax.training.experiment import Experiment

MODELS: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": {
        "depth": 16,
        "width": 2048,
        "heads": 32,
        "mlp_width": 8192,
        "vocabulary_size": 128_256,
        "context": 131_072,
        "mixer_options": {"key_value_heads": 8},
    },
    "qwen3.5-0.8b": {
        "depth": 24,
        "width": 1024,
        "heads": 8,
        "mlp_width": 3584,
        "vocabulary_size": 248_320,
        "context": 262_144,
        "mixers": ["deltanet", "deltanet", "deltanet", "attention"],
        "mixer_options": {
            "key_value_heads": 2,
            "attention_head_size": 256,
            "rope_share": 0.25,
            "query_key_norm": True,
            "output_gate": True,
            "value_heads": 16,
            "head_size": 128,
        },
    },
    "granite-4.0-h-1b": {
        "depth": 40,
        "width": 1536,
        "heads": 12,
        "mlp_width": 4096,
        "vocabulary_size": 100_352,
        "context": 131_072,
        "mixers": ["mamba2"] * 5 + ["attention"] + ["mamba2"] * 4,
        "without_mlp": [],
        "embedding_multiplier": 12.0,
        "residual_multiplier": 0.22,
        "logits_divisor": 6.0,
        "mixer_options": {"key_value_heads": 4, "rope_share": 0.0, "state_size": 128, "head_size": 64},
    },
}
_ROW = {"adapter_rank": 16, "optimizer": "adamw", "batch_size": 1, "seq_len": 1024}


def _plan(name: str) -> tuple[Any, Any]:
    return tool.plan("transformer-base", {f"model.{key}": value for key, value in MODELS[name].items()} | _ROW)


def adapters(name: str) -> dict[str, Any]:
    """A step on one row of 1,024 tokens, fitted to three quarters of 8 GB."""
    with tool.pretending(tool.CARDS["a100"]):
        experiment, weights = _plan(name)
        return tool.measure(experiment.stages[-1], weights, "8GB")


def distill(name: str, stages: tuple[str, ...] = ()) -> list[dict[str, Any]]:
    """A step of each stage of the recipe as it comes, fitted to three quarters of 8 GB."""
    with tool.pretending(tool.CARDS["a100"]):
        theirs, zeros = _plan(name)
        zeros = {part: zeros[part] for part in theirs.model.plan()}
        teacher = ssmjax.TrainedModel(theirs.model, zeros, theirs.data.tokenizer, theirs.settings)
        begun: Any = SimpleNamespace(settings={"model": {}})  # for a run that has begun, no block is measured
        with mock.patch.object(ssmjax, "load", return_value=teacher):
            settings = recipes.load_recipe("distill", {"objective.teacher": name}, stages)
            settings, _ = student.new_student(settings, teacher, {}, begun, ssmjax.Reporter())
            experiment = Experiment(student.with_taught_stages(settings, teacher), teacher.tokenizer, ssmjax.Reporter())
        return [tool.measure(stage, stage.enter(zeros), "8GB") for stage in experiment.stages]


def chat_bytes(name: str, tokens: int) -> int:
    """The most that reading a prompt or drawing a reply takes, with the state that is kept for the next turn."""
    with tool.pretending(tool.CARDS["a100"]) as devices:
        experiment, weights = _plan(name)
        model, room = experiment.model, room_for(tokens)
        with mock.patch.object(jax, "device_put", lambda it: it):
            params = cast_for_decoding(model, {part: weights[part] for part in model.language_parts()})
        held = {id(it): it.nbytes for it in jax.tree.leaves(params)}  # a tied head is the table's own buffer
        on_card = jax.NamedSharding(jax.sharding.Mesh(devices, ["cards"]), jax.P())
        given = (
            params,
            jax.eval_shape(lambda: fresh_state(model, 1, room)),
            np.ones((1, decoding.PROMPT_LENGTHS[-1]), np.int32),
            np.ones(1, np.int32),
            np.ones((TOKENS_A_CALL, 1), np.float32),
            np.ones(1, np.float32),
        )
        shapes = jax.tree.map(lambda it: jax.ShapeDtypeStruct(it.shape, it.dtype, sharding=on_card), given)
        params, state, prompt, token, uniforms, number = shapes
        limits = decoding.Filter(token, number)
        programs = (
            decoding._prefill.lower(model, params, prompt, token, state),
            decoding.drawing_program(for_cpu=False).lower(
                model, model.vocabulary_size, params, token, state, uniforms, 1, number, limits, None
            ),
        )
        scratch = max(memory_needed(program.compile())[1] for program in programs)
        return sum(held.values()) + 2 * state_bytes(model, room) + scratch


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("use", choices=("adapters", "distill", "chat"))
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("--tokens", type=int, default=4096, help="of the chat so far")
    options = parser.parse_args()
    if options.use == "chat":
        print(f"{chat_bytes(options.model, options.tokens) / 1e9:.2f} GB of memory")
        return
    for report in distill(options.model) if options.use == "distill" else [adapters(options.model)]:
        tool.show({"recipe": options.model, "card": "a100", "devices": 1} | report)


if __name__ == "__main__":
    main()

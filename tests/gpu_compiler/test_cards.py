"""XLA's real GPU compiler, with no card. Its counts depend on no clock, so the targets are tests."""

import functools
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

from ssmjax.inference import decoding

pytestmark = pytest.mark.gpu_compiler

EVERY_MIXER = {"model.mixers": "exclusive,attention,linear,mamba2,deltanet", "model.depth": 5, "model.width": 64}
SMALL = {
    "transformer-small": EVERY_MIXER | {"batch_size": 4, "seq_len": 128, "precision": "bf16"},
    "dlm": {"batch_size": 4, "precision": "bf16"},
}
CARDS = pytest.mark.parametrize("card", ["a100", "h100", "t4"])


@pytest.fixture(scope="module")
def small_cards():
    sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
    import small_cards

    sys.path.pop(0)
    return small_cards


@pytest.fixture(scope="module")
def tool(small_cards):
    return small_cards.tool


def measure(tool, card, recipe, devices=1, changes=None, memory=None, stage=-1):
    with tool.pretending(tool.CARDS[card], devices):
        experiment, weights = tool.plan(recipe, changes or {})
        return tool.measure(experiment.stages[stage], weights, memory)


@pytest.mark.parametrize(("card", "devices"), [("a100", 4), ("h100", 1), ("t4", 1), ("t4", 4)])
@pytest.mark.parametrize(("recipe", "stage"), [("transformer-small", 0), ("dlm", 2)], ids=["every mixer", "dlm"])
def test_training_compiles(tool, card, devices, recipe, stage):
    report = measure(tool, card, recipe, devices, SMALL[recipe], stage=stage)
    assert (report["precision"], report["scan"]) == (("fp32", "lax") if card == "t4" else ("bf16", "kernel"))
    assert report["matrix"] == ("plain" if card == "t4" or recipe == "dlm" else "kernel")
    assert report["attention"] == ("plain" if card == "t4" or recipe == "dlm" else "kernel")


@CARDS
@pytest.mark.parametrize("recipe", SMALL)
def test_reading_a_prompt_and_decoding_compile(tool, card, recipe):
    with tool.pretending(tool.CARDS[card]) as devices:
        experiment, weights = tool.plan(recipe, SMALL[recipe])
        model, rows = experiment.model, np.ones(2, np.int32)

        def answer(params, prompts, lengths, state, uniforms, temperature):
            state = model.features(params, prompts, state, lengths=lengths)[1]
            return decoding.draw_tokens(
                model, 256, params, lengths, state, uniforms, lengths[0], temperature, None, None
            )

        given = (
            weights,
            np.ones((2, 128), np.int32),
            rows,
            model.initial_state(2),
            np.ones((8, 2), "f"),
            np.ones(2, "f"),
        )
        on_card = jax.NamedSharding(jax.sharding.Mesh(devices, ["cards"]), jax.P())
        text = jax.jit(answer, in_shardings=on_card).lower(*given).compile().as_text()
    kernels = ["scan_forward"] + ["attention_forward", "carry_state"] * (recipe != "dlm")
    assert {name in text for name in kernels} == {card != "t4"}


@pytest.mark.parametrize(
    ("recipe", "devices", "limits"),
    [
        ("ssm-base", 1, {"bytes_moved": 40.8e9, "launches": 911}),
        ("ssm-base", 4, {"bytes_moved": 45e9, "launches": 1100}),
        ("gpt2-small-wsd", 1, {"bytes_moved": 57.3e9, "launches": 821, "memory_bytes": 9.3e9}),
        ("mamba2-base", 1, {"bytes_moved": 70e9, "launches": 2000, "memory_bytes": 10e9}),
        ("deltanet-base", 1, {"bytes_moved": 70e9, "launches": 2000, "memory_bytes": 10e9}),
    ],
    ids=lambda it: "" if isinstance(it, dict) else None,
)
def test_the_large_recipes_are_lean_on_an_a100(tool, recipe, devices, limits):
    report = measure(tool, "a100", recipe, devices)
    assert report["micro_batch"] == (6 if recipe == "gpt2-small-wsd" else 16)
    assert not report["rematerialize"] and not report["loops_counted_once"]
    assert {name: report[name] for name, limit in limits.items() if report[name] > limit} == {}


def test_weights_that_are_split_over_four_cards_compile(tool):
    changes = {"model.mixers": "exclusive,attention", "batch_size": 4, "precision": "bf16", "sharding": "full"}
    assert measure(tool, "a100", "ssm-small", 4, changes)["scan"] == "kernel"


def test_the_other_matrix_mixers_compile_for_a_t4(tool):
    changes = SMALL["transformer-small"] | {"model.mixers": "kda,deltaproduct", "model.depth": 2}
    assert measure(tool, "t4", "transformer-small", changes=changes)["matrix"] == "plain"


def test_a_recipe_that_asks_for_bf16_compiles_for_a_t4(tool):
    assert measure(tool, "t4", "gpt-tinystories", changes={"model.depth": 1})["precision"] == "fp32"


def test_the_counts_of_a_program_that_is_known(tool):
    """Ten turns, each of which reads one row and the sum, and writes the sum."""
    rows = jax.ShapeDtypeStruct((10, 2**20), np.float32)
    with tool.pretending(tool.CARDS["a100"]) as devices:
        on_card = jax.NamedSharding(jax.sharding.Mesh(devices, ["cards"]), jax.P())
        scan = jax.jit(functools.partial(jax.lax.scan, lambda h, x: (jax.numpy.sin(h + x), None)), in_shardings=on_card)
        cost = tool.gpu_programs.count(scan.lower(np.ones(2**20, "f"), rows).compile().as_text())
    assert 10 <= cost.launches.total() <= 35
    assert 30 <= cost.moved.total() / (4 * 2**20) <= 32.1  # the first state may be copied


def test_adapters_on_a_llama_of_1b_fit_three_quarters_of_8_gb(small_cards):
    report = small_cards.adapters("llama-3.2-1b")
    print(report)
    assert 2 * 1.23e9 < report["memory_bytes"] <= 6e9


def test_a_chat_of_4096_tokens_with_a_llama_of_1b_fits_4_gb(small_cards):
    needed = small_cards.chat_bytes("llama-3.2-1b", 4096)
    print(needed)
    assert 2 * 1.23e9 < needed <= 4e9


def test_distilling_a_llama_of_1b_fits_three_quarters_of_8_gb(small_cards):
    (report,) = small_cards.distill("llama-3.2-1b", ("logits",))  # the stage that needs more
    print(report)
    assert report["tokens"] == 1024
    assert 2 * 1.23e9 < report["memory_bytes"] <= 6e9

"""`optimizer.sparse_tables` against the dense update."""

import jax
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from ssmjax.settings import recipes
from ssmjax.training.experiment import Experiment
from tests.support import SMALL_SSM, random_params

pytestmark = pytest.mark.numerical

TABLE = "embedding.ngrams"
PLAIN = SMALL_SSM | {"model.ngram_rows": 101, "model.ngrams": 2, "model.ngram_dropout": 0.2, "schedule": "constant"}
PLAIN |= {"schedule.warmup_steps": 0, "optimizer.adam_weight_decay": 0, "optimizer.decay_steps": None}


def weights_after(steps, corpus, sparse, changes):
    settings = recipes.load_recipe(
        "ssm-tiny", PLAIN | changes | {"data.paths": [corpus], "optimizer.sparse_tables": sparse}
    )
    (stage,) = Experiment(settings, None, ssmjax.Reporter()).stages
    weights = random_params(stage.model)
    (state, frozen), step = stage.start(weights, {}), stage.trace(weights).lower().compile()
    for number in range(1, steps + 1):
        state, _ = step(state, frozen, stage.inputs(number))
    return arrays.flatten(weights), arrays.flatten(jax.device_get(state.params))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {
            "accumulation": 2,
            "order": "stream",
            "carry_state": True,
            "reset_at_documents": True,
            "data.tokenizer": "bpe:270",
        },
    ],
    ids=["plain", "carried"],
)
@pytest.mark.slow
def test_without_moments_to_carry_over_it_is_the_dense_update(corpus, changes):
    changes = changes | {"optimizer.beta1": 0, "optimizer.beta2": 0, "optimizer.epsilon": 1e-2}
    (first, dense), (_, sparse) = (weights_after(3, corpus, it, changes) for it in (False, True))
    assert 0.2 < (dense[TABLE] != first[TABLE]).any(axis=1).mean() < 1
    for name in dense:
        np.testing.assert_allclose(sparse[name], dense[name], atol=1e-5, err_msg=name)


@pytest.mark.slow
def test_a_row_rests_while_no_batch_uses_it(corpus):
    def moved_by_the_second_step(sparse):
        first, second = (weights_after(it, corpus, sparse, {"optimizer.beta1": 0.9})[1][TABLE] for it in (1, 2))
        return (first != second).any(1)

    dense, sparse = moved_by_the_second_step(False), moved_by_the_second_step(True)
    assert 0 < sparse.sum() < dense.sum() and not (sparse & ~dense).any()


@pytest.mark.slow
def test_unused_rows_decay_as_they_do_in_the_dense_update(corpus):
    changes = {"optimizer.adam_weight_decay": 0.5, "optimizer.epsilon": 1e9}  # which leaves only the decay
    (first, dense), (_, sparse) = (weights_after(16, corpus, it, changes) for it in (False, True))
    assert np.median(dense[TABLE] / first[TABLE]) < 0.9
    np.testing.assert_allclose(sparse[TABLE], dense[TABLE], atol=1e-6)


@pytest.mark.thorough
def test_a_withheld_update_changes_no_row(corpus):
    first, sparse = weights_after(2, corpus, True, {"optimizer.adam_weight_decay": 0.5, "optimizer.skip_above": 1e-9})
    np.testing.assert_array_equal(sparse[TABLE], first[TABLE])

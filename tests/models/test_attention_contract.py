"""The contract suite, for RoPE and grouped queries with and without a window."""

import functools

import jax
import pytest

from ssmjax.models.modern import Modern
from tests.models.test_contract import (  # noqa: F401  (pytest collects them here too)
    HYBRID,
    test_a_reset_forgets_everything,
    test_greedy_text_follows_the_logits_alone_or_in_a_batch,
    test_padding_leaves_a_short_prompts_state_alone,
    test_whole_split_and_stepwise_passes_agree,
)
from tests.support import random_params


@pytest.fixture(scope="module", params=[0, 7], ids="window {}".format)
def subject(request):
    model = Modern(**HYBRID, depth=1, mixer_options={"key_value_heads": 1, "window": request.param})
    params = jax.device_put(random_params(model))
    return model, params, functools.partial(jax.jit(model.__call__), params)

"""Twenty steps on real text give the same losses through a kernel as without it. A CPU interprets the kernels."""

import numpy as np
import pytest

import ssmjax
from ssmjax.ops.kernels import launching
from tests.support import losses, manual_example

pytestmark = [pytest.mark.numerical, pytest.mark.slow]
STEPS = {"steps": 20, "batch_size": 1, "samples.tokens": 0, "precision": "fp32", "data.validation_fraction": 0}
STACK = STEPS | {"model.depth": 1, "model.width": 32, "model.heads": 2, "seq_len": 70}
CELL = "import jax.numpy as jnp\n\ndef cell(state, decay, drive):\n    return jnp.tanh(decay * state + drive)\n"
LAUNCHED = {"scan": "scan_backward", "matrix": "gather_gradients", "attention": "attention_to_keys"}


@pytest.mark.parametrize(
    ("mixer", "kernel"),
    [
        *[(it, "matrix") for it in ("mamba2", "mamba3", "deltanet", "kda", "deltaproduct", "gated.py:Gated")],
        *[(it, "scan") for it in ("exclusive", "dlm", "cell.py:cell")],
        ("attention", "attention"),
    ],
)
def test_the_losses_are_the_same(monkeypatch, tmp_path, mixer, kernel):
    monkeypatch.chdir(tmp_path)
    manual_example("gated.py", tmp_path)
    (tmp_path / "cell.py").write_text(CELL)
    (tmp_path / "text.txt").write_text(np.einsum.__doc__[:6000])
    recipe, settings = "transformer-small", STACK | {"model.mixers": mixer}
    if kernel == "scan":  # the interpreter takes each of its tokens in turn
        settings["seq_len"] = 20
    if mixer == "dlm":
        recipe, settings = "dlm", STEPS | {"model.width": 16, "model.rank": 8, "seq_len": 8}
    launched, run = set(), launching.interpreter.run
    monkeypatch.setattr(launching.interpreter, "run", lambda it, *rest: launched.add(it.__name__) or run(it, *rest))

    def train(form):
        changes = settings | {"attention" if kernel == "attention" else "scan": form}
        return [loss for *_, loss in losses(ssmjax.train(recipe, data="text.txt", out=form, settings=changes).run)]

    plain = train("plain" if kernel == "attention" else "lax")
    assert not launched and len(plain) >= 20 and plain[19] < plain[0]
    np.testing.assert_allclose(train("kernel"), plain, rtol=0, atol=1e-3)
    assert LAUNCHED[kernel] in launched

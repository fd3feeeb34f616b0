import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import ssmjax
from ssmjax import arrays
from tests.support import SMALL_SSM, assert_same_run, losses

SETTINGS = SMALL_SSM | {"steps": 9, "schedule": "constant", "evaluation.every_steps": 4}


def train(corpus, out, *callbacks, **changes):
    return ssmjax.train("ssm-tiny", data=corpus, out=out, settings=SETTINGS | changes, callbacks=callbacks)


@pytest.mark.slow
@pytest.mark.parametrize("steps_per_call", [1, 4])
def test_a_function_sees_each_steps_line_and_weights_and_stops_the_run(corpus, tmp_path, steps_per_call):
    seen = []

    def watch(training):
        training.metrics["largest_bias"] = jnp.max(training.params["head"]["bias"])
        seen.append((training.step, training.metrics.get("val_loss"), arrays.digest(jax.device_get(training.params))))
        if training.step == 5:
            training.stop()

    summary = train(corpus, tmp_path / "run", watch, steps_per_call=steps_per_call)
    lines, stopped = list(ssmjax.read_metrics(summary.run)), ssmjax.load(summary.run)
    assert summary.stopped_by == "a callback"
    assert [it[:2] for it in seen] == [(line["step"], line.get("val_loss")) for line in lines]
    assert seen[3][1] and len({it[2] for it in seen}) == 5
    assert seen[-1][2] == arrays.digest(stopped.params)
    assert lines[-1]["largest_bias"] == stopped.params["head"]["bias"].max()
    ssmjax.resume(summary.run)
    assert_same_run(summary.run, train(corpus, tmp_path / "alone", steps_per_call=steps_per_call).run)


def test_a_callback_that_needs_no_weights_does_not_hold_the_device_up(corpus, tmp_path):
    class Watcher(ssmjax.Callback):
        def needs_weights(self, step):
            return step == 6

        def on_step(self, training):
            events.append(training.step)

        def on_pause(self, training):
            events.append("pause")

    events = []
    train(corpus, tmp_path, Watcher())
    assert events == ["pause", 1, 2, 3, "pause", 4, 5, "pause", 6, 7, "pause", 8, "pause", 9]


def test_a_callbacks_error_is_raised_after_a_save(corpus, tmp_path):
    with pytest.raises(ZeroDivisionError):
        train(corpus, tmp_path, lambda training: 1 / (3 - training.step))
    assert ssmjax.describe(tmp_path)["progress"]["step"] == len(losses(tmp_path)) == 3
    with pytest.raises(ssmjax.UserError, match="cannot hold"):
        train(corpus, tmp_path, lambda training: training.kept.update(note="text"))
    assert ssmjax.describe(tmp_path)["progress"]["step"] == 4
    with pytest.raises(ssmjax.UserError, match="an instance"):
        train(corpus, tmp_path, ssmjax.Callback)


def test_what_a_callback_keeps_is_as_old_as_the_checkpoint_that_resumes(corpus, tmp_path):
    def add_up(training):
        sums = training.kept.setdefault("sums", {"steps": 0, "bias": np.zeros(256, np.float32)})
        sums["steps"] += training.step
        sums["bias"] += np.asarray(training.params["head"]["bias"])
        seen[training.step] = int(sums["steps"]), sums["bias"].tolist()

    seen = {}
    train(corpus, tmp_path, add_up, **{"save.every_steps": 4})
    whole = seen.pop(9)
    shutil.rmtree(tmp_path / "snapshots/1-pretrain-0000009")
    ssmjax.resume(tmp_path, callbacks=[add_up])
    assert seen[9] == whole and whole[0] == 45


def test_a_mixer_that_no_block_has_is_refused(corpus, tmp_path):
    with pytest.raises(ssmjax.UserError, match=r"no block has the mixer attention.*model.depth=2"):
        train(corpus, tmp_path, **{"model.mixers": "exclusive,attention", "steps": 1})

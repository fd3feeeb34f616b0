"""The one way to call a child process."""

import os
import signal
import time

import pytest

from ssmjax import RunError
from ssmjax.hardware.workers import Ended, Worker


class Counter:
    count = 0

    def __call__(self):
        self.count += 1
        return self.count


def test_a_function_is_sent_once_and_an_error_comes_back_with_its_traceback_in_the_log():
    counter = Counter()
    with Worker(keeps_log=True) as worker:
        assert [worker.call(counter), worker.call(counter), counter.count] == [1, 2, 0]
        assert not worker.is_spent
        with pytest.raises(RunError, match="ValueError: invalid literal"):
            worker.call(int, "one")
        assert worker.is_spent and worker.log().startswith("Traceback")


@pytest.mark.slow
def test_a_silent_child_is_killed():
    with Worker(seconds=3) as worker:
        process_id = worker.call(os.getpid)
        with pytest.raises(Ended, match="no answer in 3 s"):
            worker.call(time.sleep, 600)
        with pytest.raises(ProcessLookupError):
            os.kill(process_id, 0)


def test_a_death_is_named_by_its_signal():
    with Worker() as worker, pytest.raises(Ended) as caught:
        worker.call(signal.raise_signal, signal.SIGKILL)
    assert caught.value.signal == "SIGKILL" and worker.is_spent

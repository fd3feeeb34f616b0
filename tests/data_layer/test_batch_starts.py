import numpy as np
import pytest

import ssmjax
from ssmjax import UserError
from ssmjax.data.orders import batch_order
from ssmjax.data.tokenizers import named_tokenizer
from ssmjax.settings.schema import StageSettings
from tests.support import SMALL_GPT


def replay(path, content):
    if content is not None:
        path.write_bytes(content)
    stage = StageSettings("any", steps=2, batch_size=2, seq_len=3, batch_starts=str(path))
    return batch_order(stage, 2 * np.arange(100), named_tokenizer("byte"), [0])


def starts(*values):
    return np.array(values, "<u4").tobytes()


def test_rows_start_where_the_file_says(tmp_path):
    rows = replay(tmp_path / "starts.bin", starts(5, 0, 96, 5, 10**9, 0))  # the third step is never taken
    assert rows(0).tolist() == [[10, 12, 14, 16], [0, 2, 4, 6]]
    assert rows(1).tolist() == [[192, 194, 196, 198], [10, 12, 14, 16]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "starts.bin"),
        (b"", "0 bytes"),
        (starts(1, 2, 3), "12 bytes"),
        (np.arange(4).tobytes(), "64-bit"),
        (starts(1, 2), "for 1 steps, not 2"),
        (starts(1, 2, 3, 97), "step 2: a row of 4 tokens from 97"),
        (starts(2**32 - 1, 2, 3, 4), "step 1"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        replay(tmp_path / "starts.bin", content)


@pytest.mark.slow
def test_a_run_follows_a_moved_file_and_refuses_a_changed_one(corpus, tmp_path):
    first, second = tmp_path / "first.bin", tmp_path / "second.bin"
    first.write_bytes(starts(*[7] * 12))
    settings = SMALL_GPT | {"steps": 1, "batch_starts": first, "model.dropout": 0, "optimizer.learning_rate": 0}
    run = ssmjax.train("gpt-tiny", data=corpus, out=tmp_path / "run", settings=settings).run
    ssmjax.resume(run, settings={"steps": 2, "batch_starts": first.rename(second)})
    one, two = (line["loss"] for line in ssmjax.read_metrics(run))
    assert one == two  # the same rows twice
    second.write_bytes(starts(*[8] * 12))
    with pytest.raises(UserError, match="batch starts of stage pretrain changed"):
        ssmjax.resume(run, settings={"steps": 3})

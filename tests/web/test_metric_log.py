import numpy as np
import pytest

from ssmjax.pages import run_view
from ssmjax.pages.run_view import RunView
from ssmjax.runs import metric_blocks
from ssmjax.runs.metric_log import MetricLog
from tests.web.runs import append, lines, write_run


def followed(run):
    """The log, and the blocks that it has parsed."""
    blocks = []
    log = MetricLog(run, lambda block: blocks.append(block) or metric_blocks.parse(block))
    log.update()
    return log, blocks


def test_an_update_reads_only_new_whole_lines(tmp_path):
    log, blocks = followed(write_run(tmp_path, lines(range(1, 51))))
    blocks.clear()
    new, half = lines([51, 52]), lines([53])
    append(tmp_path, new + half[:30])
    log.update()
    log.update()
    assert blocks == [new.encode()]
    append(tmp_path, half[30:])
    log.update()
    assert blocks == [new.encode(), half.encode()]
    assert log.stages["main"].column("step").tolist() == list(range(1, 54))
    assert log.damaged == 0


@pytest.mark.parametrize("regrown_to", [25_000, 25_010, 40_000])
def test_a_log_that_is_cut_back_is_read_again_from_near_the_cut(tmp_path, regrown_to):
    kept = lines(range(1, 25_001), loss=2.0)
    log, blocks = followed(write_run(tmp_path, kept + lines(range(25_001, 30_001), loss=3.0) + lines([1], "second")))
    (tmp_path / "metrics.jsonl").write_text(kept + lines(range(25_001, regrown_to + 1), loss=4.0))
    blocks.clear()
    log.update()
    assert list(log.stages) == ["main"]
    assert log.stages["main"].column("loss").tolist() == [2.0] * 25_000 + [4.0] * (regrown_to - 25_000)
    assert b'"step":20000,' not in b"".join(blocks)


def test_damaged_lines_nulls_and_foreign_keys(tmp_path):
    odd = lines([3], loss=None, note="text", listed=[1, 2], huge=10**30, own_term=7)
    damage = '{"stage":"main","st\n\0\0\0\n[1]\n{"stage":"main","step":"x"}\n'
    write_run(tmp_path, lines([1]) + damage + lines([2], loss=2.5) + odd + lines([1], "second"))
    shown = RunView(tmp_path).progress("main")
    assert shown["damaged_lines"] == 4
    assert (shown["series"]["loss"]["x"], shown["series"]["loss"]["y"], shown["not_finite"]) == ([1, 2], [3, 2.5], [3])
    assert (shown["series"]["own_term"]["x"], shown["series"]["own_term"]["y"]) == ([3], [7])
    assert not {"note", "listed", "mfu"} & set(shown["series"])
    assert [shown["figures"][name] for name in ("loss", "mfu", "val_loss", "peak_memory_bytes")] == [None] * 4
    assert RunView(tmp_path).progress()["stage"] == "second"


def test_skimming_finds_every_loss_and_evaluation():
    values = {"loss": lambda step: None if step == 1300 else (-1) ** step * 10.0 ** (step % 40 - 20) / 3}
    evaluation = {"val_loss": 1.5109123456789, "baselines": {}, "evaluation_seconds": 0.123456}
    text = lines(range(1000, 1400), **values) + lines([1400], **evaluation) + lines(range(1401, 2000), **values)
    (skimmed,), _ = metric_blocks.skim(text.encode())
    (parsed,), _ = metric_blocks.parse(text.encode())
    for name in ("step", "loss", "val_loss"):
        np.testing.assert_array_equal(skimmed.by_name[name], parsed.by_name[name])
    assert np.isfinite(skimmed.by_name["seconds"]).sum() < 10


@pytest.mark.parametrize(
    "text",
    [
        lines(range(1, 200)),
        lines(range(100, 200)) + lines(range(200, 300), "next"),
        lines(range(100, 200)) + "damage\n" + lines(range(200, 300)),
        lines(range(100, 200)) + lines(range(250, 300)),
        '{"stage":"main","step":1}\n',
        "\n",
        lines(range(100, 500)) + lines(range(500, 900), "next"),
        lines(range(100, 500)) + "damage\n" + lines(range(500, 900)),
        lines(range(100, 500)) + lines(range(550, 900)),
        lines(range(100, 500)) + "\n" + lines(range(500, 900)),
    ],
    ids=["more digits", "two stages", "damage", "a gap", "no loss", "blank", *(f"long, {n}" for n in range(4))],
)
def test_an_irregular_block_is_parsed_in_full(text):
    (skimmed, damaged), (parsed, expected) = metric_blocks.skim(text.encode()), metric_blocks.parse(text.encode())
    assert damaged == expected
    np.testing.assert_equal([vars(it) for it in skimmed], [vars(it) for it in parsed])


def test_thinning_keeps_spikes_and_zooming_gives_every_step(tmp_path, monkeypatch):
    monkeypatch.setattr(run_view, "_SKIM_ABOVE_BYTES", 1 << 20)
    spikes = {12_345: 9.0, 23_456: 0.5, 30_010: 8.0}
    view = RunView(write_run(tmp_path, lines(range(1, 30_012), loss=lambda step: spikes.get(step, 2.0))))
    for hurry, skimmed in [(True, True), (False, False), (True, False)]:
        shown = view.progress(hurry=hurry)
        loss = shown["series"]["loss"]
        assert shown["skimmed"] == skimmed
        assert len(loss["x"]) <= 1002
        assert {x: y for x, y in zip(loss["x"], loss["y"], strict=True) if y != 2} == spikes
        assert shown["figures"]["best_loss"] == {"value": 0.5, "step": 23_456}
    assert view.progress(first=12_300, last=12_400)["series"]["loss"]["x"] == list(range(12_299, 12_402))

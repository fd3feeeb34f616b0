import ssmjax


def test_a_compiled_program_that_a_kill_left_half_written_is_dropped(tmp_path, monkeypatch):
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path))
    (tmp_path / "compiled").mkdir()
    for name in ("whole-cache", "whole-atime", "half-cache"):
        (tmp_path / "compiled" / name).touch()
    ssmjax.tune_process()
    assert sorted(path.name for path in (tmp_path / "compiled").iterdir()) == ["whole-atime", "whole-cache"]

import pytest

import ssmjax


@pytest.mark.parametrize(("limit", "kept"), [("1000", []), ("-1", ["half-cache"])])
def test_a_program_without_its_time_stamp_is_dropped_only_where_jax_writes_stamps(tmp_path, monkeypatch, limit, kept):
    monkeypatch.setenv("SSMJAX_CACHE", str(tmp_path))
    monkeypatch.setenv("JAX_COMPILATION_CACHE_MAX_SIZE", limit)
    (tmp_path / "compiled").mkdir()
    for name in ("whole-cache", "whole-atime", "half-cache"):
        (tmp_path / "compiled" / name).touch()
    ssmjax.tune_process()
    assert sorted(path.name for path in (tmp_path / "compiled").iterdir()) == [*kept, "whole-atime", "whole-cache"]

import ast
import inspect
import pkgutil
from pathlib import Path

import pytest

import ssmjax


def test_editors_see_exactly_the_public_names():
    """A stub exports a name only if it is imported as `name as name`."""
    stub = ast.parse(Path(ssmjax.__file__).with_suffix(".pyi").read_text())
    exported = [it.name for it in ast.walk(stub) if isinstance(it, ast.alias) and it.asname == it.name]
    assert sorted(exported) == sorted(ssmjax.__all__) == dir(ssmjax)


def test_a_folder_does_not_hide_the_function_of_its_name():
    for module in pkgutil.iter_modules(ssmjax.__path__):
        if module.name in ssmjax.__all__:
            assert inspect.ismodule(getattr(ssmjax, module.name))
    assert inspect.isfunction(ssmjax.dashboard)


def test_a_report_is_not_written_to_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ssmjax.UserError, match="is a URL"):
        ssmjax.report(Path(__file__).parents[1] / "data/run_format_1/ssm", out="gs://bucket/page.html")
    assert not list(tmp_path.iterdir())

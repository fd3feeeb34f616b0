"""The accelerators' extras, resolved by a real pip against wheels that hold only metadata."""

import json
import os
import re
import subprocess
import sys
import tomllib
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
PLUGINS = {
    "cuda12": "jax-cuda12-plugin",
    "cuda13": "jax-cuda13-plugin",
    "rocm7-local": "jax-rocm7-plugin",
    "rocm10": "jax-rocm10-plugin",
    "tpu": "libtpu",
}
(PINNED,) = re.findall(r"^jax==(.*); python_version >=", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
WITH_PLUGINS = ["0.10.2", "0.11.1", "0.11.2", "0.12.0", PINNED]
WITHOUT_PLUGINS = "0.99.0"


def write_wheel(folder, name, version, requirements=(), extras=None):
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    lines += [f"Requires-Dist: {it}" for it in requirements]
    for extra, wanted in (extras or {}).items():
        lines += [f"Provides-Extra: {extra}", *(f"Requires-Dist: {it}; extra == '{extra}'" for it in wanted)]
    stem = f"{name.replace('-', '_')}-{version}"
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{stem}.dist-info/METADATA", "\n".join(lines) + "\n")
        wheel.writestr(f"{stem}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")


@pytest.fixture(scope="module")
def wheels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheels")
    for version in (*WITH_PLUGINS, WITHOUT_PLUGINS):
        write_wheel(folder, "jax", version, extras={extra: [f"{it}=={version}"] for extra, it in PLUGINS.items()})
    for version in WITH_PLUGINS:
        for plugin in PLUGINS.values():
            write_wheel(folder, plugin, version)
    write_wheel(folder, "triton", "3.6.0")
    ours = [it for it in PROJECT["dependencies"] if Requirement(it).name in ("jax", "triton")]
    write_wheel(folder, "ssmjax", "0", ours, {name: it for name, it in EXTRAS.items() if name != "test"})
    return folder


def resolve(wheels, wanted, report):
    options = ["--dry-run", "--ignore-installed", "--no-index", "--find-links", wheels, "--report", report]
    command = [sys.executable, "-m", "pip", "--isolated", "install", "--disable-pip-version-check", *options, wanted]
    done = subprocess.run(command, env=os.environ | {"PIP_CONFIG_FILE": os.devnull}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    chosen = [it["metadata"] for it in json.loads(report.read_text())["install"]]
    return {it["name"]: it["version"] for it in chosen if it["name"] != "ssmjax"}, done.stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("extra", "plugin", "version"),
    [
        ("cuda", "jax-cuda12-plugin", PINNED),
        ("cuda13", "jax-cuda13-plugin", PINNED),
        ("rocm", "jax-rocm7-plugin", "0.11.1"),  # the last that loads on ROCm 7.0 to 7.2
        ("rocm714", "jax-rocm7-plugin", "0.12.0"),
        ("rocm10", "jax-rocm10-plugin", "0.11.1"),
        ("tpu", "libtpu", PINNED),
    ],
)
def test_an_extra_resolves_without_backtracking_when_its_plugin_lags(wheels, tmp_path, extra, plugin, version):
    chosen, log = resolve(wheels, f"ssmjax[{extra}]", tmp_path / "report.json")
    assert chosen == {"jax": version, plugin: version} | ({} if extra == "tpu" else {"triton": "3.6.0"})
    assert "looking at multiple versions" not in log  # with the real wheels, each step back is a large download


def test_a_plain_install_gets_the_newest_jax_and_no_triton(wheels, tmp_path):
    assert resolve(wheels, "ssmjax", tmp_path / "report.json")[0] == {"jax": WITHOUT_PLUGINS}


@pytest.mark.parametrize("extra", ["cuda", "cuda13", "rocm", "rocm714", "tpu"])
def test_an_extra_names_the_plugin_that_jax_itself_pins(extra):
    jax, _, plugin = map(Requirement, EXTRAS[extra][:3])
    (theirs,) = jax.extras
    wanted = [it for it in map(Requirement, metadata.requires("jax")) if it.name == plugin.name]
    assert any(it.specifier and it.marker.evaluate({"extra": theirs}) for it in wanted)
    assert extra.rstrip("0123456789") in plugin.name

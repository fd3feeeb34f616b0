"""The shell scripts, with stand-ins for every program that installs, schedules or trains."""

import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer
import yaml

from ssmjax.cli.main import app
from ssmjax.hardware.machine import extra_for

ROOT = Path(__file__).parents[2]
BODIES = {
    "pip": "",
    "python": "",
    "python3": '[[ $4 != list ]] || printf "%s\\n" $INSTALLED',
    "docker": 'echo "$SSMJAX_UID:$SSMJAX_GID $SSMJAX_FOLDER"',
    "ssmjax": 'echo "$SSMJAX_DEVICE"; exit "${STATUS:-0}"',
    "scontrol": "",
    # Slurm runs a copy of the script, away from its neighbours.
    "sbatch": 'while [[ $1 == --* ]]; do shift; done; cp "$1" spooled; shift; exec ./spooled "$@"',
    "srun": '[[ -z $ENDING ]] || kill -TERM $PPID; while [[ $1 == --* ]]; do shift; done; exec "$@"',
}
AS_PYTHON_3_11 = "import sys; sys.version_info = (3, 11, 7)"
RECORD = """#!/usr/bin/env bash
(IFS='|'; echo "$*") >>"$CALLS/${0##*/}"
for word; do [[ $last != --constraint ]] || cat "$word" >"$CALLS/pins"; last=$word; done
"""


class Machine:
    def __init__(self, folder):
        self.folder = folder
        (folder / "bin").mkdir()
        for name, body in BODIES.items():
            (folder / "bin" / name).write_text(RECORD + body)
            (folder / "bin" / name).chmod(0o755)

    def run(self, script, *arguments, status=0, **variables):
        place = {"PATH": f"{self.folder}/bin:{os.environ['PATH']}", "SSMJAX_VENV": self.folder, "CALLS": self.folder}
        variables = place | {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "ROCM_PATH": self.folder} | variables
        done = subprocess.run(
            [ROOT / script, *arguments], cwd=self.folder, env=variables, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        self.errors = done.stderr
        return done.stdout.strip()

    def has_rocm(self, version):
        (self.folder / ".info").mkdir()
        (self.folder / ".info/version").write_text(version)

    def calls(self, name):
        return (self.folder / name).read_text().splitlines() if (self.folder / name).exists() else []


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)


@pytest.mark.parametrize(
    ("script", "device", "extra"), [("rx7600", "rx7600", "rocm"), ("a100", "a100", "cuda"), ("tpu-vm", "tpu", "tpu")]
)
def test_a_device_script_installs_its_extra_once_and_selects_its_preset(machine, script, device, extra):
    machine.has_rocm("7.2.0")
    assert machine.run(f"launch/{script}.sh") == device
    machine.run(f"launch/{script}.sh", "train", "--data", "my book.txt", STATUS="143", status=143)
    assert machine.calls("ssmjax") == ["doctor", "train|--data|my book.txt"]
    (install,) = machine.calls("python")
    assert install.endswith(f"|{ROOT}[{extra},accept]")
    pinned = {line.partition("==")[0] for line in machine.calls("pins")}
    assert "flax" in pinned
    assert ("jax" in pinned) == ("jaxlib" in pinned) == (extra != "rocm")


@pytest.mark.parametrize(
    ("version", "extra"), [("7.0.2-56", "rocm"), ("7.2.0", "rocm"), ("7.14.1", "rocm714"), ("10.1.0", "rocm10")]
)
def test_the_rx7600_gets_the_plugin_for_the_rocm_that_is_installed(machine, monkeypatch, version, extra):
    machine.has_rocm(version)
    machine.run("launch/rx7600.sh")
    assert machine.calls("python")[0].endswith(f"[{extra},accept]")
    assert "warning" not in machine.errors
    monkeypatch.setenv("ROCM_PATH", str(machine.folder))
    monkeypatch.setattr("ssmjax.hardware.machine.installed", dict)
    assert extra_for("rocm") == extra


@pytest.mark.parametrize("version", ["6.4.1-83", "11.0.0"])
def test_a_rocm_that_no_plugin_fits_is_refused_before_installing(machine, version):
    machine.has_rocm(version)
    machine.run("launch/rx7600.sh", status=2)
    assert f"holds ROCm {version[:3]}" in machine.errors and "launch/docker.sh rocm" in machine.errors
    assert not any(map(machine.calls, BODIES))


def test_a_rocm_of_unknown_version_is_refused_before_installing(machine):
    machine.run("launch/rx7600.sh", status=2)
    assert "Set ROCM_PATH" in machine.errors
    assert not any(map(machine.calls, BODIES))


def test_no_script_imports_from_the_current_folder(machine):
    for name in ("venv", "pip", "jax", "flax"):
        (machine.folder / f"{name}.py").write_text("open('ran', 'w').close()")
    # Without site-packages, it has a JAX only if it looks in the current folder. Its --help makes no environment.
    (machine.folder / "bin/bare").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@" --help')
    (machine.folder / "bin/bare").chmod(0o755)
    machine.run("launch/accept.sh", PYTHON="bare", status=2)
    machine.run("launch/local.sh", PYTHON="bare", SSMJAX_VENV=machine.folder / "new", status=127)
    assert not (machine.folder / "ran").exists()
    machine.run("launch/local.sh")
    machine.run("docker/install.sh", "cuda")
    assert {call[:9] for call in machine.calls("python") + machine.calls("python3")} == {"-P|-m|pip"}


def test_rocm_10_is_refused_on_a_python_that_its_jax_does_not_support(machine):
    machine.has_rocm("10.1.0")
    (machine.folder / "bin/old").write_text(f'#!/bin/sh\nexec "{sys.executable}" -c "{AS_PYTHON_3_11}; $2"')
    (machine.folder / "bin/old").chmod(0o755)
    machine.run("launch/rx7600.sh", PYTHON="old", SSMJAX_VENV=machine.folder / "new", status=2)
    assert "needs Python 3.12 or newer. Set PYTHON" in machine.errors


def test_the_rocm10_extra_and_the_image_have_one_jax():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    (version,) = {it.partition("==")[2] for it in extras["rocm10"] if it.startswith("jax")}
    assert re.search(f"TAG=rocm10.*_{version}\n", (ROOT / "docker/rocm.Dockerfile").read_text())


def test_a_container_gets_the_tokens_and_the_hosts_ports():
    for service in yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"].values():
        assert {"SSMJAX_TOKEN", "HF_TOKEN"} <= set(service["environment"])
        assert service["network_mode"] == "host"


@pytest.mark.parametrize(("tasks", "added"), [("1", ""), ("8", "|--distributed")])
def test_slurm_joins_hosts_only_when_there_are_several_tasks(machine, tasks, added):
    arguments = [f"--ntasks={tasks}", "--", "train", "--out", "my run"]
    assert machine.run("launch/slurm.sh", *arguments, SLURM_NTASKS=tasks, SSMJAX_DEVICE="a100") == "a100"
    assert machine.calls("sbatch") == [f"--ntasks={tasks}|{ROOT}/launch/slurm-job.sh|train|--out|my run"]
    assert machine.calls("ssmjax") == [f"train|--out|my run{added}"]


@pytest.mark.parametrize(("cores", "option"), [("6", "--cpus-per-task=6|"), ("", "")])
def test_each_slurm_task_gets_the_cores_that_the_job_asked_for(machine, cores, option):
    machine.run("launch/slurm.sh", "--", "resume", "run", SLURM_CPUS_PER_TASK=cores)
    assert machine.calls("srun") == [f"--kill-on-bad-exit=0|{option}ssmjax|resume|run"]


@pytest.mark.parametrize(
    ("status", "ending", "requeues"),
    [(0, "", []), (1, "", []), (143, "", ["requeue|7"]), (143, "yes", [])],
    ids=["finished", "failed", "out of time", "cancelled"],
)
def test_slurm_requeues_only_a_job_that_was_told_to_save(machine, status, ending, requeues):
    machine.run("launch/slurm.sh", "--", "resume", "run", STATUS=str(status), ENDING=ending, status=status)
    assert machine.calls("scontrol") == requeues


@pytest.mark.parametrize(
    ("command", "device"),
    [("slurm.sh train", ""), ("slurm.sh -- doctor", ""), ("slurm.sh -- train", "abacus"), ("docker.sh train", "")],
)
def test_a_mistaken_command_starts_nothing(machine, command, device):
    machine.run(*f"launch/{command}".split(), SSMJAX_DEVICE=device, status=2)
    assert not any(map(machine.calls, BODIES))


def test_a_container_runs_as_the_caller_in_the_callers_folder(machine):
    assert machine.run("launch/docker.sh", "rocm", "eval", "my run") == f"{os.getuid()}:{os.getgid()} {machine.folder}"
    build, run = machine.calls("docker")
    assert Path(run.split("|")[2]).samefile(ROOT / "docker/compose.yaml")
    assert build.endswith("|build|rocm")
    assert run.endswith("|run|--rm|rocm|eval|my run")


@pytest.mark.parametrize(
    "command",
    [
        "train --out /tmp/elsewhere",
        "train --out=../run",
        "train --out=~/run",
        "train --out runs/book",
        "train",
        "export run --out {here}-beside",
        "accept --out ../report.json",
    ],
)
def test_an_output_that_would_vanish_with_the_container_is_refused(machine, command):
    (machine.folder / "launch").symlink_to(ROOT / "launch")
    (machine.folder / "runs").symlink_to(machine.folder.parent)
    machine.run("launch/docker.sh", "cuda", *command.format(here=machine.folder).split(), status=2)
    assert f"is outside {machine.folder}" in machine.errors
    assert not machine.calls("docker")


def test_every_option_that_names_an_output_is_checked(machine):
    def path_options(command):
        found = {it.opts[0] for it in command.params if it.metavar in ("PATH", "FILE", "DIR", "FOLDER", "RUN")}
        return found.union(*map(path_options, getattr(command, "commands", {}).values()))

    inputs = {"--data", "--val-data", "--init-from", "--task", "--manifold", "--base", "--latent", "--adapter"}
    inputs |= {"--test-data", "--rare-in", "--tools", "--teacher"}
    outputs = {it for it in path_options(typer.main.get_command(app)) if it.startswith("--")} - inputs
    assert "--out" in outputs
    for option in outputs:
        machine.run("launch/docker.sh", "cuda", "compare", option, "../outside", status=2)
        for inside in ("new/my file", f"{machine.folder}/a/../b"):
            machine.run("launch/docker.sh", "cuda", "compare", f"{option}={inside}")
            assert machine.calls("docker")[-1].endswith(f"|compare|{option}={inside}")


def test_a_container_runs_the_acceptance_test_of_the_clone_that_it_sees(machine):
    machine.run("launch/docker.sh", "rocm", "accept", status=2)
    (machine.folder / "launch").symlink_to(ROOT / "launch")
    machine.run("launch/docker.sh", "rocm", "accept", "--only", "speed")
    assert machine.calls("docker")[-1].endswith("|--entrypoint|launch/accept.sh|rocm|--only|speed")


def test_an_image_keeps_its_bases_jax(machine):
    own = ["jax==0.10.0", "jax_rocm7_plugin==0.10.0+rocm7.14", "jaxlib==0.10.0"]
    machine.run("docker/install.sh", "rocm", INSTALLED=" ".join(["flax==0.8.0", *own, "jaxtyping==0.2.0"]))
    assert machine.calls("pins") == own
    assert machine.calls("python3")[-1].endswith("|.[accept,triton]")


def test_an_image_whose_base_has_no_jax_gets_the_extra(machine):
    machine.run("docker/install.sh", "cuda", INSTALLED="pip==25.0")
    assert machine.calls("python3")[-1].endswith("|constraints.txt|.[cuda,accept]")

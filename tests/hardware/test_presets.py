import json
import os
import subprocess
import sys

import pytest

from ssmjax.diagnosis import advice, checks, doctor
from ssmjax.errors import UserError
from ssmjax.hardware import heap, presets, process, selection
from ssmjax.hardware import machine as files_of_the_machine
from tests.hardware.sabotage import in_place_of
from tests.support import SMALL_SSM, finish, start

RX7600 = {"dev/kfd": "", "sys/class/kfd/kfd/topology/nodes/1/properties": "simd_count 64\ngfx_target_version 110002\n"}
A100 = {"dev/nvidiactl": "", "proc/driver/nvidia/gpus/0/information": "Model: NVIDIA A100-SXM4-40GB"}
TPU = {"sys/bus/pci/devices/0/vendor": "0x1ae0\n", "sys/bus/pci/devices/0/device": "0x0063\n"}
PLUGINS = {"jax-rocm7-plugin": "1", "jax-cuda12-plugin": "1", "libtpu": "1"}


@pytest.fixture
def machine(tmp_path, monkeypatch):
    def build(files, packages=PLUGINS):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
            (tmp_path / name).chmod(0o755)
        monkeypatch.setattr(files_of_the_machine, "ROOT", tmp_path)
        monkeypatch.setattr(files_of_the_machine, "installed", lambda: packages)
        monkeypatch.delenv("ROCM_PATH", raising=False)

    return build


@pytest.mark.numerical
def test_xla_accepts_every_presets_flags():
    flags = {
        flag for name in presets.PRESETS for flag in selection.variables_for(name, {}).get("XLA_FLAGS", "").split()
    }
    assert len(flags) >= 6
    environment = os.environ | {"XLA_FLAGS": " ".join(flags), "JAX_PLATFORMS": "cpu"}
    subprocess.run([sys.executable, "-c", "import jax; jax.jit(abs)(1.0)"], env=environment, check=True)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, "cpu"),
        (RX7600, "rx7600"),
        ({"dev/kfd": ""}, "rocm"),
        (A100, "a100"),
        (A100 | {"proc/driver/nvidia/gpus/0/information": "Model: NVIDIA RTX A1000"}, "cuda"),
        (TPU, "tpu"),
        (TPU | {"sys/bus/pci/devices/0/device": "0x0042"}, "cpu"),  # Google's network card
    ],
)
def test_auto_reads_the_machines_files(machine, files, expected):
    machine(files)
    assert presets.detect({}) == (expected, None)
    assert presets.detect({"JAX_PLATFORMS": "cpu"}) == ("cpu", None)


def test_auto_warns_of_a_card_that_jax_cannot_use(machine):
    machine(RX7600, packages={})
    name, warning = presets.detect({})
    assert name == "cpu"
    assert "[rocm] extra" in warning


def test_the_users_own_settings_win(machine):
    machine(RX7600)
    own = {"XLA_FLAGS": "--xla_gpu_autotune_level=4 --mine", "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.3"}
    variables = selection.variables_for("rx7600", own | {"SSMJAX_PRECISION": "fp32"})
    assert variables["XLA_FLAGS"].split()[:3] == [
        "--xla_gpu_autotune_level=4",
        "--mine",
        "--xla_gpu_enable_triton_gemm=false",
    ]
    assert variables["SSMJAX_PRECISION"] == "fp32"
    assert "XLA_CLIENT_MEM_FRACTION" not in variables


@pytest.mark.parametrize(("version", "extra"), [("6.4.1-83", "rocm"), ("7.14.0", "rocm714"), ("10.1.0", "rocm10")])
def test_the_rx7600_passes_as_gfx1100_on_every_rocm_and_is_told_its_extra(machine, version, extra):
    machine(RX7600 | {"opt/rocm/.info/version": version}, packages={})
    variables = selection.variables_for("rx7600", {})
    assert variables["HSA_OVERRIDE_GFX_VERSION"] == "11.0.0"
    assert "--xla_gpu_enable_triton_gemm=false" in variables["XLA_FLAGS"].split()
    assert f"[{extra}] extra" in presets.detect({})[1]


@pytest.mark.parametrize("device", ["rx7600", "rocm", "cuda", "a100"])
@pytest.mark.parametrize(("verb", "expected"), [("resume", "true"), ("profile", "true"), ("sample", "false")])
def test_training_takes_its_memory_at_once_and_sampling_on_demand(cli, monkeypatch, device, verb, expected):
    def stop(name, variables):
        raise UserError(variables["XLA_PYTHON_CLIENT_PREALLOCATE"])

    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE", raising=False)
    monkeypatch.setattr(selection, "check_present", stop)
    assert cli(verb, "run", "--device", device, status=2).err == f"error: {expected}\n"


def test_an_integrated_gpu_is_hidden_from_the_rx7600s_preset(machine):
    machine(RX7600)
    assert "ROCR_VISIBLE_DEVICES" not in selection.variables_for("rx7600", {})
    nodes = {0: 0, 1: 100306, 2: 110002}  # the CPU, its graphics, the card
    machine({f"sys/class/kfd/kfd/topology/nodes/{n}/properties": f"gfx_target_version {it}" for n, it in nodes.items()})
    assert selection.variables_for("rx7600", {})["ROCR_VISIBLE_DEVICES"] == "1"
    assert "ROCR_VISIBLE_DEVICES" not in selection.variables_for("rx7600", {"HIP_VISIBLE_DEVICES": "0"})


def rocminfo(*cards):
    """As the real one, it obeys the variable that disguises a card."""
    agents = "".join(f"  Name:      {it}\n      Name:    amdgcn-amd-amdhsa--{it}\n" for it in cards)
    disguise = '[ -z "$HSA_OVERRIDE_GFX_VERSION" ] || exec echo "  Name:  gfx1100"'
    return {"opt/rocm/bin/rocminfo": f"#!/bin/sh\n{disguise}\necho '  Name:  AMD Ryzen 5 7600\n{agents}'"}


@pytest.mark.parametrize(
    ("files", "packages", "expected"),
    [
        ({"usr/lib/wsl/lib/libd3d12.so": ""}, {}, "cpu"),
        ({"usr/lib/wsl/lib/libd3d12.so": ""}, {"jax-cuda12-plugin": "1"}, "cpu"),
        ({"usr/lib/wsl/lib/libcuda.so.1": ""}, PLUGINS, "cuda"),
        ({"usr/lib/wsl/drivers/nv_dispi.inf_amd64_0/libcuda.so.1.1": ""}, PLUGINS, "cuda"),
        (rocminfo("gfx1102"), PLUGINS, "rx7600"),
        (rocminfo("gfx1100"), PLUGINS, "rocm"),
        (rocminfo(), PLUGINS, "cpu"),
        ({}, {"jax-rocm7-plugin": "1"}, "rocm"),  # with nobody to ask, the plugin decides
        ({"opt/rocm/bin/rocminfo": "#!/bin/sh\nexit 1"}, {"jax-rocm7-plugin": "1"}, "rocm"),
    ],
)
def test_under_wsl_each_makers_own_software_tells_the_card(machine, monkeypatch, files, packages, expected):
    machine({"dev/dxg": ""} | files, packages)
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "11.0.0")
    assert presets.detect({}) == (expected, None)


def test_under_wsl_an_integrated_gpu_is_hidden_too(machine):
    machine({"dev/dxg": ""} | rocminfo("gfx90c", "gfx1102"))
    assert selection.variables_for("rx7600", {})["ROCR_VISIBLE_DEVICES"] == "1"


@pytest.mark.parametrize(
    ("files", "tunes", "device", "expected"),
    [
        ({}, True, None, True),
        (A100, True, None, False),
        (A100, True, "a100", False),
        (RX7600, True, "auto", False),
        (A100, True, "cpu", True),
        ({}, False, "cpu", False),
    ],
)
def test_only_a_tuned_process_on_a_cpu_gets_one_heap(machine, monkeypatch, tmp_path, files, tunes, device, expected):
    machine(files)
    calls = []
    monkeypatch.setattr(heap, "keep_freed_memory", lambda: calls.append("one heap"))
    monkeypatch.setattr(process, "_wants_tuning", False)
    monkeypatch.setattr(os, "environ", {"SSMJAX_CACHE": str(tmp_path)})
    monkeypatch.delitem(sys.modules, "jax")  # the preset is not for this process's JAX
    if tunes:
        process.tune_process()
    if device:
        selection.use_device(device)
    assert bool(calls) == expected


def test_a_shell_reads_what_env_prints(cli, machine, monkeypatch):
    machine(RX7600)
    monkeypatch.setenv("XLA_FLAGS", "--mine='$(false)'")
    monkeypatch.setenv("HSA_OVERRIDE_GFX_VERSION", "")
    script = (
        cli("env", "--device", "rx7600").out
        + 'echo "${HSA_OVERRIDE_GFX_VERSION:-off} $XLA_CLIENT_MEM_FRACTION $XLA_FLAGS"'
    )
    shown = subprocess.run(["sh", "-e"], input=script, capture_output=True, text=True, check=True).stdout
    assert shown.startswith("off 0.75 --mine='$(false)' --xla_gpu_autotune_level=0 ")


@pytest.mark.parametrize("device", ["rx7600", "a100", "tpu"])
def test_an_absent_accelerator_is_an_error_and_never_the_cpu(cli, machine, tmp_path, device):
    machine({})
    assert "shows no" in cli("train", "--device", device, "--out", tmp_path / "run", status=2).err
    machine(RX7600 | A100 | TPU, packages={})
    assert "plugin" in cli("train", "--device", device, "--out", tmp_path / "run", status=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.skipif(files_of_the_machine.has_plugin("cuda"), reason="it needs a platform that cannot start")
def test_a_platform_that_jax_passes_over_is_an_error_too():
    program = "import ssmjax; ssmjax.train()"
    done = subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"JAX_PLATFORMS": "cuda,cpu"}, capture_output=True
    )
    assert b"The cuda platform did not start" in done.stderr


@pytest.mark.slow
def test_doctor_names_an_invented_flag_and_still_checks_the_rest():
    out, _ = finish(start("doctor", "--json", environment={"XLA_FLAGS": "--xla_invented=1"}), status=1)
    report = json.loads(out)
    assert report["rejected_flags"] == ["--xla_invented=1"]
    assert [problem["cause"] for problem in report["problems"]] == ["XLA rejects --xla_invented=1."]
    assert report["devices"]["platform"] == "cpu"
    assert 0 < report["scan"]["states"] < 1e-5
    assert "jaxlib" in report["versions"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sabotage", "expected"),
    [
        ("checks.CHECKS['scan'] = lambda: os.kill(os.getpid(), 11)", "The check of scan crashed with SIGSEGV"),
        ("real = checks.exclusive_scan; checks.exclusive_scan = lambda *x: 1.01 * real(*x)", "wrong results"),
    ],
)
def test_doctor_turns_a_crash_or_a_wrong_result_into_a_diagnosis(cli, monkeypatch, sabotage, expected):
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    in_place_of(monkeypatch, "_load_checks", f"real(argument); from ssmjax.diagnosis import checks; {sabotage}")
    printed = cli("doctor", status=1).out
    assert expected in printed
    assert "Reinstall jax" in printed
    assert "devices.platform" in printed


# As XLA, ROCm and the loader word them.
@pytest.mark.parametrize(
    ("errors", "remedy"),
    [
        ("INTERNAL: no supported devices found for platform ROCM", "passes it off as a gfx1100"),
        ("rocBLAS error: Cannot read /opt/rocm/lib/rocblas/library/TensileLibrary.dat: No such file", "device-gfx1100"),
        ("HSA_STATUS_ERROR_INVALID_DISPATCH_PARAMETERS", "--xla_gpu_enable_triton_gemm=false"),
        ("libamdhip64.so.7: cannot open shared object file: No such file or directory", "[rocm10] for ROCm 10"),
        ("UNIMPLEMENTED: Unsupported algorithm on the current device(s): ALG_DOT_BF16_BF16_F32", "--precision fp32"),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "restart the session"),
    ],
)
def test_doctor_knows_the_remedy_for_a_platforms_failure(monkeypatch, errors, remedy):
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    in_place_of(monkeypatch, "_load_checks", f"raise SystemExit({errors!r})")
    (problem,) = doctor.doctor("cpu")["problems"]
    assert errors in problem["cause"]
    assert remedy in problem["remedy"]


@pytest.mark.parametrize(
    ("rocm", "plugin", "remedy"),
    [
        ("7.2.0", "0.12.1", "built for ROCm 7.14, and ROCm 7.2 is installed. Install ssmjax with its [rocm] extra"),
        ("10.1.0", "0.11.1", "Install ssmjax with its [rocm10] extra"),
        ("7.2.0", "0.11.1", "LD_LIBRARY_PATH"),
        ("7.14.1", "0.12.1", "LD_LIBRARY_PATH"),
        ("6.4.1", "0.11.1", "Install ROCm 7."),
        ("", "0.11.1", "No ROCm was found"),
    ],
)
def test_doctor_advises_another_plugin_only_when_this_one_does_not_fit(machine, rocm, plugin, remedy):
    machine({"opt/rocm/.info/version": rocm}, {"jax-rocm7-plugin": plugin})
    found = advice.remedy_for("librocm_sysdeps_z.so.1: cannot open shared object file: No such file")
    assert remedy in found
    assert ("Install ssmjax" in found) == ("Install ssmjax" in remedy)


ROCM10 = {"jax-rocm10-plugin": "0.11.1", "jaxlib": "0.11.1", "rocm-sdk-core": "10.1.0"}


@pytest.mark.parametrize(
    ("packages", "variables", "cause"),
    [
        (ROCM10 | {"rocm-sdk-device-gfx1100": "10.1.0"}, {}, None),
        (ROCM10 | {"rocm-sdk-device-gfx1102": "10.1.0"}, {}, "whose kernels are not installed"),
        (ROCM10 | {"jaxlib": "0.10.2"}, {}, "a jaxlib before 0.11.1"),
        ({"jax-rocm7-plugin": "0.10.2", "rocm-sdk-core": "10.1.0"}, {}, "for ROCm 7, and ROCm 10 is installed"),
        ({"jax-rocm7-plugin": "0.11.2", "rocm-sdk-core": "7.2.0"}, {}, "built for ROCm 7.14"),
        (ROCM10, {"XLA_PYTHON_CLIENT_PREALLOCATE": "False"}, "on demand"),
        (ROCM10, {"XLA_FLAGS": "--xla_gpu_enable_triton_gemm=true"}, "may hang"),
    ],
)
def test_doctor_warns_of_what_a_short_check_would_survive(cli, machine, monkeypatch, packages, variables, cause):
    machine(RX7600, packages)
    monkeypatch.setattr(os, "environ", variables)
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    monkeypatch.setattr(doctor, "_run_checks", lambda *_: ({}, None))
    warnings = [line for line in cli("doctor").out.splitlines() if line.startswith("warning: ")]
    assert [cause in line for line in warnings] == ([True] if cause else [])


@pytest.mark.parametrize("search_path", ["", ":"])
def test_doctor_runs_nothing_from_the_current_folder(monkeypatch, tmp_path, search_path):
    for name in ("numpy", "json", "sitecustomize"):
        (tmp_path / f"{name}.py").write_text("open('ran', 'w').close()")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", search_path)
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    in_place_of(monkeypatch, "_load_checks", "import json, numpy, ssmjax")
    in_place_of(monkeypatch, "_run_check", "pass")
    assert doctor.doctor("cpu")["problems"] == []
    assert not (tmp_path / "ran").exists()


def test_no_rocminfo_is_taken_from_the_current_folder(machine, monkeypatch, tmp_path):
    machine({"dev/dxg": "", "rocminfo": rocminfo("gfx1102")["opt/rocm/bin/rocminfo"]}, {})
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", ".")
    assert files_of_the_machine.accelerators() == []


def test_doctor_warns_of_a_folder_on_drive(machine, monkeypatch, tmp_path):
    machine({"content/drive/MyDrive/book.txt": ""})
    assert not list(advice.hazards("cpu", {}))
    monkeypatch.chdir(tmp_path / "content/drive/MyDrive")
    ((cause, _),) = advice.hazards("cpu", {})
    assert "Google Drive" in cause


@pytest.mark.slow
def test_the_bench_trains_with_the_scan_that_training_chooses(monkeypatch):
    monkeypatch.setattr(checks, "measure_ceiling", lambda precision: None)
    found = checks.training_speed("ssm-tiny", SMALL_SSM | {"steps": 5, "scan": "kernel", "seq_len": 4})
    assert (found["scan"], found["kernels"], found["timed_steps"]) == ("kernel", ["scan"], 2)
    assert "can only interpret" in found["notes"][0]
    assert found["tokens_per_second"] > 0


def test_doctor_lists_the_kernels_and_warns_of_one_that_an_install_would_bring(cli, monkeypatch):
    kernels = {"scan": {"runs": False, "reason": "No Triton.", "remedy": "Install it."}}
    kernels["attention"] = {"runs": True, "reason": "Where it wins.", "trials": ["Used for 64."]}
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    monkeypatch.setattr(doctor, "_run_checks", lambda *_: ({"kernels": kernels}, None))
    printed = " ".join(cli("doctor").out.split())
    assert "kernels.attention Where it wins. Used for 64. warning: No Triton. Install it." in printed


def test_a_kernel_that_crashes_the_bench_is_blamed_and_does_not_cost_the_figure(monkeypatch):
    program = """
if argument == "training_speed":
    os.abort()
result = {"from": argument} if argument != "kernels" else {}
"""
    monkeypatch.setattr(doctor, "rejected_flags", lambda flags: [])
    in_place_of(monkeypatch, "_load_checks", "pass")
    in_place_of(monkeypatch, "_run_check", program)
    report = doctor.doctor("cpu", bench=True)
    assert report["training_speed"] == {"from": "plain_training_speed"}
    assert [it["remedy"] for it in report["problems"]] == [advice.WITHOUT_KERNEL]

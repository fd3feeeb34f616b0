"""What this machine says about its accelerators and memory. Nothing here starts JAX or asks a network."""

import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

ROOT = Path("/")
GFX1102 = 110002  # the RX 7600
_GOOGLE = "0x1ae0"
_TPU_CHIPS = {"0x0027", "0x0056", "0x005e", "0x0062", "0x0063", "0x006f", "0x0076", "0x007c", "0x0083"}


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""


def installed() -> dict[str, str]:
    """Each installed package's version, by its normalised name."""
    return {re.sub(r"[-_.]+", "-", it.name or "").lower(): it.version for it in metadata.distributions()}


def has_plugin(platform: str) -> bool:
    pattern = {"cuda": r"jax-cuda\d*-", "rocm": r"jax-rocm\d*-", "tpu": r"libtpu"}.get(platform)
    return pattern is None or any(re.match(pattern, name) for name in installed())


def extra_for(platform: str) -> str:
    """The extra of ssmjax that brings the plugin. ROCm's depends on its version, as in launch/environment.sh."""
    if platform != "rocm" or (version := rocm_version()) < (7, 14):
        return platform
    return "rocm714" if version < (10,) else "rocm10"


def accelerators() -> list[str]:
    """The preset for each kind of accelerator whose driver is present."""
    found = []
    for vendor in ROOT.glob("sys/bus/pci/devices/*/vendor"):
        if _read(vendor) == _GOOGLE and _read(vendor.with_name("device")) in _TPU_CHIPS:
            found.append("tpu")
    if any((ROOT / "dev" / name).exists() for name in ("nvidiactl", "nvidia0")):
        cards = map(_read, ROOT.glob("proc/driver/nvidia/gpus/*/information"))
        found.append("a100" if any(re.search(r"\bA100\b", card) for card in cards) else "cuda")
    if (ROOT / "dev/kfd").exists():
        found.append("rx7600" if GFX1102 in amd_targets() else "rocm")
    if (ROOT / "dev/dxg").exists():
        found += _under_wsl()
    return list(dict.fromkeys(found))


def _under_wsl() -> list[str]:
    """Any maker's graphics gives WSL the same device file, so the makers' own software has to tell them apart."""
    found = []
    places = ("lib/libcuda.so*", "drivers/*/libcuda.so*")  # a container gets only the second
    if any(any((ROOT / "usr/lib/wsl").glob(place)) for place in places):
        found.append("cuda")
    targets = _targets_by_rocminfo()
    if targets or (targets is None and has_plugin("rocm")):
        found.append("rx7600" if GFX1102 in (targets or ()) else "rocm")
    return found


def _targets_by_rocminfo() -> list[int] | None:
    """None if it cannot be asked."""
    folders = [str(rocm_folder() / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()]
    # An empty entry of PATH is the current folder.
    program = shutil.which("rocminfo", path=os.pathsep.join(filter(os.path.isabs, folders)))
    if program is None or (listing := _listing(program)) is None:
        return None
    names = re.findall(r"^\s*Name:\s+gfx(\d+)([\da-f])([\da-f])\s*$", listing, re.MULTILINE)
    return [10000 * int(major) + 100 * int(minor, 16) + int(step, 16) for major, minor, step in names]


@cache
def _listing(rocminfo: str) -> str | None:
    # A preset's variables would disguise one card and hide the others.
    disguises = ("HSA_OVERRIDE_GFX_VERSION", "ROCR_VISIBLE_DEVICES")
    variables = {name: value for name, value in os.environ.items() if name not in disguises}
    with suppress(OSError, subprocess.SubprocessError):
        done = subprocess.run([rocminfo], env=variables, capture_output=True, timeout=20, check=True)
        return done.stdout.decode(errors="replace")
    return None


def amd_targets() -> list[int]:
    """The architecture of each AMD GPU, in ROCm's order."""
    if (ROOT / "dev/dxg").exists():  # WSL has no amdgpu driver to ask
        return _targets_by_rocminfo() or []
    nodes = sorted(ROOT.glob("sys/class/kfd/kfd/topology/nodes/[0-9]*"), key=lambda node: int(node.name))
    found = (re.search(r"gfx_target_version ([1-9]\d*)", _read(node / "properties")) for node in nodes)
    return [int(match[1]) for match in found if match]


def rocm_folder() -> Path:
    return Path(os.environ.get("ROCM_PATH") or ROOT / "opt/rocm")


def rocm_version() -> tuple[int, ...]:
    """Major and minor, or nothing if it cannot be told."""
    text = installed().get("rocm-sdk-core") or _read(rocm_folder() / ".info/version")
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def host_memory() -> int | None:
    """The bytes that this process may use: the machine's, or less in a container or a Slurm job."""
    limits = []
    with suppress(AttributeError, ValueError):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for group in re.findall(r"^\d+:(?:memory)?:/(.*)", _read(ROOT / "proc/self/cgroup"), re.MULTILINE):
        for level in (Path(group), *Path(group).parents):
            files = (level / "memory.max", "memory" / level / "memory.limit_in_bytes")  # cgroups 2 and 1
            limits += [int(it) for file in files if (it := _read(ROOT / "sys/fs/cgroup" / file)).isdigit()]
    return min(limits, default=None)

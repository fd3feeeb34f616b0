"""What the doctor knows: remedies for the errors that it recognises, and faults that show without running anything."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from ssmjax.hardware import machine, presets

WITHOUT_KERNEL = "Train with --set scan=lax --set attention=plain."
_GFX1100_KERNELS = "Add them with the extra device-gfx1100 of AMD's package rocm, or use launch/docker.sh rocm."
_PLUGIN_DID_NOT_LOAD = r"lib(amdhip64|hip\w+|roc\w+|rccl|MIOpen)\.so.*cannot open|No FFI handler registered for hip"
_OR_THE_IMAGE = "Or use launch/docker.sh rocm, which brings its own ROCm."
_GROUPS = "Add your user to the groups render and video, and log in again."
_NO_TRITON = f"Add {presets.NO_TRITON_PRODUCTS.name}=false to XLA_FLAGS, as --device rx7600 does."
_PREALLOCATE = f"Unset {presets.PREALLOCATE.name} when you train."
# The first that matches is taken, so a cause comes before the errors that follow from it.
_REMEDIES = {
    "Permission denied.*kfd|kfd.*Permission denied": _GROUPS,
    "unsupported AMDGPU version|no supported devices found for platform ROCM": (
        "XLA has its own list of AMD cards, which lacks the RX 7600. For that card, give --device rx7600 and unset "
        "HSA_OVERRIDE_GFX_VERSION, so that the preset passes it off as a gfx1100."
    ),
    _PLUGIN_DID_NOT_LOAD: None,  # it depends on what is installed
    "hipErrorNoBinaryForGpu|invalid device function|HSA_STATUS_ERROR_INVALID_ISA|(Cannot|not) (read|load).*Tensile": (
        f"ROCm has no kernels for this card. An RX 7600 passes as a gfx1100, and needs that one's. {_GFX1100_KERNELS}"
    ),
    "INVALID_DISPATCH_PARAMETERS|ROCM_ERROR_LAUNCH_OUT_OF_RESOURCES": (
        f"XLA's own matrix products ask too much of this card. {_NO_TRITON}"
    ),
    "Unsupported algorithm.*BF16": "This card has no bf16 arithmetic. Train with --precision fp32.",
    "RESOURCE_EXHAUSTED|[Oo]ut of memory": "Close other programs on the card, or lower XLA_CLIENT_MEM_FRACTION.",
    "driver version is insufficient": "Update the NVIDIA driver, or install the JAX for an older CUDA.",
    "numpy.dtype size changed|compiled using NumPy 1": (
        "A package was built for another NumPy than the one that is installed. Upgrade the one that the log names, "
        "and on Colab, restart the session."
    ),
}


def remedy_for(errors: str) -> str | None:
    """The remedy for a failed check's standard error, if it is a known one."""
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, errors):
            return remedy or _loading_remedy()
    return None


def _loading_remedy() -> str:
    """It advises another plugin only if the one that is installed is at fault."""
    if misfit := _plugin_misfit():
        return " ".join(misfit)
    if not machine.rocm_version():
        return (
            f"No ROCm was found in {machine.rocm_folder()}. Install ROCm 7 or 10, or set ROCM_PATH to it, and "
            f"launch/rx7600.sh picks its plugin: [rocm] or [rocm714] for ROCm 7, [rocm10] for ROCm 10. {_OR_THE_IMAGE}"
        )
    return (
        f"JAX's plugin suits this ROCm, but cannot load its libraries. Add {machine.rocm_folder() / 'lib'} to "
        f"LD_LIBRARY_PATH, and install the package of ROCm with any library that the log names. {_OR_THE_IMAGE}"
    )


def _plugin_misfit() -> tuple[str, str] | None:
    """The cause and remedy, if JAX's ROCm plugin cannot work with what else is installed."""
    installed, rocm = machine.installed(), machine.rocm_version()
    plugins = sorted(int(it[1]) for name in installed if (it := re.fullmatch(r"jax-rocm(\d+)-plugin", name)))
    extra = machine.extra_for("rocm") if rocm else "rocm10"
    reinstall = f"Install ssmjax with its [{extra}] extra, in a new environment. {_OR_THE_IMAGE}"

    def release(package: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", installed[package])[:3]))

    if rocm and plugins and rocm[0] not in plugins:
        remedy = reinstall if rocm[0] in (7, 10) else f"Install ROCm {plugins[-1]}. {_OR_THE_IMAGE}"
        return f"JAX's plugin is for ROCm {plugins[-1]}, and ROCm {rocm[0]} is installed.", remedy
    if (7,) < rocm < (7, 14) and 7 in plugins and release("jax-rocm7-plugin") > (0, 11, 1):
        return f"JAX's plugins after 0.11.1 are built for ROCm 7.14, and ROCm 7.{rocm[1]} is installed.", reinstall
    if 10 in plugins and "jaxlib" in installed and release("jaxlib") < (0, 11, 1):
        return "Unless AMD has patched it, a jaxlib before 0.11.1 cannot load ROCm 10's kernels.", reinstall
    return None


def general_remedy(preset: str) -> str:
    remedy = "Reinstall jax and its plugin at one version, and check that the driver suits them."
    if preset == "rocm":
        remedy = "On an RDNA3 card, try XLA_FLAGS=--xla_gpu_enable_command_buffer= or --device rx7600. " + remedy
    return remedy if preset == "cpu" else f"{remedy} Meanwhile, --device cpu works without them."


def hazards(preset: str, variables: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    """The cause and remedy of each thing that a short check may survive, and a real run may not."""
    if variables.get(presets.PREALLOCATE.name, "").lower() in ("false", "0"):
        yield "Memory is taken on demand, in pieces, so a step that should fit may find no room.", _PREALLOCATE
    if (machine.ROOT / "content/drive") in (here := Path.cwd(), *here.parents):
        yield (
            "This folder is on Google Drive, which may never upload a log that is still open.",
            "Train on the local disk and copy the run to Drive, as launch/colab.ipynb does.",
        )
    if presets.PRESETS[preset].platform != "rocm":
        return
    driver = machine.ROOT / "dev/kfd"
    if driver.exists() and not os.access(driver, os.R_OK | os.W_OK):
        yield "You may not use /dev/kfd.", _GROUPS
    if misfit := _plugin_misfit():
        yield misfit
    kernels = [name for name in machine.installed() if name.startswith("rocm-sdk-device-")]
    if variables.get("HSA_OVERRIDE_GFX_VERSION") == "11.0.0" and kernels and "rocm-sdk-device-gfx1100" not in kernels:
        yield "The card passes as a gfx1100, whose kernels are not installed.", _GFX1100_KERNELS
    if preset == "rx7600" and f"{presets.NO_TRITON_PRODUCTS.name}=false" not in variables["XLA_FLAGS"].split():
        yield "XLA's own matrix products are slow on this card, and may hang it.", _NO_TRITON

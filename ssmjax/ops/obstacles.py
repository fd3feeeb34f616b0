"""The kernels, and what keeps each from running on this device, as far as that is known without a trial."""

import importlib
import re
from typing import Literal, NamedTuple

import jax

from ssmjax.errors import UserError

Kernel = Literal["scan", "matrix", "cudnn", "attention"]

TITLES: dict[Kernel, str] = {
    "scan": "the fused scan",
    "matrix": "the matrix recurrence's kernel",
    "cudnn": "cuDNN's attention",
    "attention": "the attention kernel",
}
ASKED_BY: dict[Kernel, str] = {
    "scan": "scan=kernel",
    "matrix": "scan=kernel",
    "cudnn": "attention=cudnn",
    "attention": "attention=kernel",
}
_INSTALL_TRITON = "Install ssmjax with its [triton] extra"
_REINSTALL_JAX = "Install jax, jaxlib and the device's plugin at one version"


class Obstacle(NamedTuple):
    cause: str
    remedy: str | None = None  # None where no installation would help


def obstacle(kernel: Kernel, precision: str = "bf16") -> Obstacle | None:
    """A CPU is no obstacle to our own kernels: it interprets them."""
    platform, device = jax.default_backend(), jax.local_devices()[0]
    capability = str(getattr(device, "compute_capability", ""))
    if kernel == "cudnn" and (platform != "gpu" or capability.startswith("gfx")):
        return Obstacle("it needs an NVIDIA card")
    if re.match(r"[1-7]\.", capability):
        return Obstacle(f"it needs an NVIDIA card from Ampere on, and the {device.device_kind} is older")
    if kernel == "cudnn":
        return None if precision == "bf16" else Obstacle("it has no fp32", "Give --precision bf16")
    if platform == "tpu" and kernel == "scan":
        return _missing("ssmjax.ops.kernels.tpu", "Pallas", _REINSTALL_JAX)
    if platform not in ("cpu", "gpu"):
        return Obstacle(f"it is not written for a {platform.upper()}")
    return _missing("triton", "Triton", _INSTALL_TRITON) or _broken_launcher()


def refusal(kernel: Kernel, found: Obstacle) -> UserError:
    setting = ASKED_BY[kernel].partition("=")[0]
    otherwise = f"--set {setting}=auto or --set {setting}={'lax' if setting == 'scan' else 'plain'}"
    remedy = f"{found.remedy}, or give {otherwise}" if found.remedy else f"Give {otherwise}"
    return UserError(f"{ASKED_BY[kernel]} asks for {TITLES[kernel]}, which cannot run here: {found.cause}. {remedy}.")


def one_line(error: BaseException) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:200]


def _missing(module: str, name: str, remedy: str) -> Obstacle | None:
    try:
        importlib.import_module(module)
    except Exception as error:  # a library that does not fit the machine raises all kinds
        return Obstacle(f"{name} cannot be imported ({one_line(error)})", remedy)
    return None


def _broken_launcher() -> Obstacle | None:
    if found := _missing("ssmjax.ops.kernels.launching", "this version of Triton", _INSTALL_TRITON):
        return found
    from ssmjax.ops.kernels.launching import check_launcher

    try:
        check_launcher()
    except ImportError as error:
        return Obstacle(str(error), _REINSTALL_JAX)
    return None

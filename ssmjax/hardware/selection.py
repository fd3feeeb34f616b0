"""Applies a preset, and makes sure that JAX really starts on its device."""

import os
import sys
from collections.abc import Mapping

from ssmjax.errors import UserError
from ssmjax.hardware import machine, presets, process
from ssmjax.reporting import Reporter

_IF_ABSENT = {
    "cuda": "Check that nvidia-smi works, and give a container --gpus all.",
    "rocm": (
        "Check that /dev/kfd exists, and give a container --device /dev/kfd --device /dev/dri. "
        "Under WSL, check that rocminfo lists the card."
    ),
    "tpu": "On Colab, choose a TPU under Runtime, Change runtime type.",
}


def resolve_device(name: str | None, reporter: Reporter) -> str:
    name = name or os.environ.get("SSMJAX_DEVICE") or "auto"
    if name != "auto":
        return name
    name, warning = presets.detect(os.environ)
    if warning:
        reporter.warn(warning)
    return name


def variables_for(name: str, environment: Mapping[str, str], on_demand: bool = False) -> dict[str, str]:
    # An empty JAX_PLATFORMS means "whatever starts", which is not a choice of the user's to keep.
    given = {key: value for key, value in environment.items() if value or key != "JAX_PLATFORMS"}
    return presets.merge(presets.choices_of(name, on_demand), given)


def check_present(name: str, variables: Mapping[str, str]) -> None:
    platform = presets.PRESETS[name].platform
    if platform != "cpu":
        if not any(presets.PRESETS[it].platform == platform for it in machine.accelerators()):
            raise UserError(f"This machine shows no {platform} device. {_IF_ABSENT[platform]} Or give --device cpu.")
        if not machine.has_plugin(platform):
            extra = machine.extra_for(platform)
            raise UserError(f"JAX has no {platform} plugin here. Install ssmjax with its [{extra}] extra.")
    first = variables["JAX_PLATFORMS"].split(",")[0]
    if first in ("cpu", "cuda", "rocm", "tpu") and first != platform:
        raise UserError(f"The device {name} conflicts with JAX_PLATFORMS={variables['JAX_PLATFORMS']}. Unset that.")


def use_device(name: str | None = None, *, on_demand: bool = False, reporter: Reporter | None = None) -> str:
    """Set this process up for a device preset, before JAX starts. Returns the preset's name.

    None means the variable SSMJAX_DEVICE, or else "auto". A device that is absent is an error. The preset takes its
    share of a GPU's memory at once, as training needs, unless `on_demand`.
    """
    name = resolve_device(name, reporter or Reporter())
    variables = variables_for(name, os.environ, on_demand)
    check_present(name, variables)
    if "jax" in sys.modules:
        import jax
        from jax._src import xla_bridge  # JAX has no public way to ask this without starting

        if not xla_bridge.backends_are_initialized():
            jax.config.update("jax_platforms", variables["JAX_PLATFORMS"])
        elif any(os.environ.get(key, "") != value for key, value in variables.items() if "XLA" in key):
            raise UserError("JAX has already started, so the preset comes too late. Call use_device first.")
    os.environ.update(variables)
    for key in (key for key, value in variables.items() if not value):
        del os.environ[key]  # empty is how a user turns a preset's variable off
    process.tune_heap_for(name)  # tune_process had to leave it, where there is an accelerator
    return name

"""Traces a function as if a card were present, and keeps what Triton compiled for it."""

import contextlib
import re
from types import SimpleNamespace
from unittest import mock

import jax

from ssmjax.ops.kernels import jaxlib_call

CAPABILITIES = {"a100": "8.0", "h100": "9.0", "rx7600": "gfx1102", "rx7600 as gfx1100": "gfx1100"}
# The A100 gets the limit of the consumer cards that run its kernels too.
SHARED_BYTES = {"a100": 99 * 1024, "h100": 227 * 1024, "rx7600": 64 * 1024, "rx7600 as gfx1100": 64 * 1024}


@contextlib.contextmanager
def seeing(card):
    device = SimpleNamespace(platform="gpu", device_kind=card, compute_capability=CAPABILITIES[card])
    jax.clear_caches()  # what was traced for one card must not serve another
    with mock.patch.multiple(jax, local_devices=lambda: [device], default_backend=lambda: "gpu"):
        yield
    jax.clear_caches()


def compiled_kernels(card, function, *arguments):
    kernels = []

    def record(compiled, grid, inputs, outputs, alignment):
        kernels.append(compiled)
        return [jax.numpy.zeros(it.shape, it.dtype) for it in outputs]

    # ROCm's plugin does not load without ROCm, and compiling needs no plugin.
    with seeing(card), mock.patch.multiple(jaxlib_call, call=record, plugin=mock.DEFAULT):
        jax.eval_shape(function, *arguments)
    return list({it.hash: it for it in kernels}.values())


def assert_fits(card, kernels):
    assert kernels
    for kernel in kernels:
        assert kernel.metadata.shared <= SHARED_BYTES[card], kernel.name
        assert not getattr(kernel.metadata, "global_scratch_size", 0), kernel.name  # the launch provides none
        if card.startswith("rx7600"):
            assert kernel.metadata.num_warps % 2 == 0, kernel.name  # the plugin launches 64 threads at a time
            assert re.findall(r"\.vgpr_spill_count: +(\d+)", kernel.asm["amdgcn"]) == ["0"], kernel.name
            assert re.findall(r"\.private_segment_fixed_size: +(\d+)", kernel.asm["amdgcn"]) == ["0"], kernel.name

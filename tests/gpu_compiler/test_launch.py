"""The call that jaxlib is given. It rests on private names, so CI runs this on the oldest JAX and the newest plugin."""

import re
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest
import triton
import triton.language as tl
from google.protobuf import empty_pb2, unknown_fields

from ssmjax.ops.kernels import jaxlib_call
from ssmjax.ops.kernels.launching import launch
from tests.gpu_compiler.support import compiled_kernels, seeing

pytestmark = pytest.mark.gpu_compiler
ROWS = np.arange(3 * 512, dtype=np.float32).reshape(3, 512)


@triton.jit
def running_sum(source, absent, target, width: tl.constexpr):
    places = tl.program_id(0) * width + tl.arange(0, width)
    tl.store(target + places, tl.cumsum(tl.load(source + places), 0))


def summed(x, warps=4):
    return launch(running_sum, [len(x)], [x, None], [x], warps, width=x.shape[1])[0]


def fields(message):
    """Of jaxlib's triton.proto, by number."""
    found = {}
    for field in unknown_fields.UnknownFieldSet(empty_pb2.Empty.FromString(message)):
        found.setdefault(field.field_number, []).append(field.data)
    return found


@pytest.fixture
def call_for(monkeypatch):
    # ROCm's plugin does not load without ROCm. CUDA's is built from the same source, and writes the same message.
    cuda = jaxlib_call.plugin("cuda")
    monkeypatch.setattr(jaxlib_call, "plugin", lambda backend: cuda)

    def call(card, warps=4):
        with seeing(card):
            traced = jax.jit(lambda x: summed(x, warps)).trace(ROWS)
            text = traced.lower(lowering_platforms=("rocm" if card == "rx7600" else "cuda",)).as_text()
        assert all(name in text for name in cuda.registrations())
        (equation,) = traced.jaxpr.eqns
        return fields(fields(zlib.decompress(dict(equation.params["attributes"])["opaque"]))[1][0])

    return call


@pytest.mark.parametrize("warps", [1, 2, 4, 8])
@pytest.mark.parametrize(("card", "plugin_warp"), [("a100", 32), ("h100", 32), ("rx7600", 64)])
def test_the_launch_names_the_threads_that_the_kernel_was_compiled_for(call_for, card, plugin_warp, warps):
    (compiled,) = compiled_kernels(card, lambda x: summed(x, warps), ROWS)
    code = compiled.asm["amdgcn" if card == "rx7600" else "ptx"]
    (threads,) = re.findall(r"(?:\.max_flat_workgroup_size:|\.reqntid) +(\d+)", code)
    call = call_for(card, warps)
    kernel = fields(call[1][0])
    assert kernel[2][0] * plugin_warp == int(threads) == max(32 * warps, plugin_warp)
    assert (kernel[1], kernel.get(3, [0])) == ([b"running_sum"], [compiled.metadata.shared])
    assert (call[2], call[3], call[4], len(call[5])) == ([3], [1], [1], 2)


def test_rocm_gets_its_code_by_a_fixed_path_that_the_plugin_may_delete(call_for):
    paths = []
    for _ in range(2):
        paths.append(Path(fields(call_for("rx7600")[1][0])[4][0].decode()))
        assert paths[-1].read_bytes().startswith(b"\x7fELF")
        paths[-1].unlink()
    assert paths[0] == paths[1] and paths[0].parent == Path("/proc/self/fd/700")


def test_one_process_can_interpret_and_compile():
    np.testing.assert_array_equal(jax.jit(summed)(ROWS), ROWS.cumsum(axis=1))
    assert compiled_kernels("a100", summed, ROWS[:, :256])[0].asm["cubin"]
    np.testing.assert_array_equal(jax.jit(summed)(ROWS), ROWS.cumsum(axis=1))

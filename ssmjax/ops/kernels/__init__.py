"""Pallas kernels. Import these modules only through `ssmjax.ops.scans`, since Pallas may be missing.

Each back end gives one function, a `lax.scan` whose carry never leaves the chip:

    sweep(step, initial, inputs, output_count, reverse, interpret) -> [final, *outputs]

`initial` is [rows, width], each input is [time, rows, width or 1] and each output is [time, rows, width].
`step(carry, *inputs) -> (carry, *outputs)` must not mix rows, and must keep a column of zeros at zero.
"""

VERSION = 1  # raise it with any change to a kernel, so that devices are probed again

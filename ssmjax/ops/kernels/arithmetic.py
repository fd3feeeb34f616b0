"""What a translated step needs and Triton's language lacks. The makers' libraries do not run in the interpreter."""

import triton
import triton.language as tl


@triton.jit
def divide(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return x / y if x.dtype.is_floating() else x // y


@triton.jit
def select(which: tl.tensor, cases: tl.tuple) -> tl.tensor:
    chosen = cases[0]
    for number in tl.static_range(1, len(cases)):
        chosen = tl.where(which.to(tl.int32) == number, cases[number], chosen)
    return chosen


@triton.jit
def integer_power(x: tl.tensor, exponent: tl.constexpr) -> tl.tensor:
    result = tl.full(x.shape, 1, x.dtype)
    for _ in tl.static_range(exponent if exponent > 0 else -exponent):
        result *= x
    return 1 / result if exponent < 0 else result


@triton.jit
def power(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    y = exponent.to(tl.float32)
    size = tl.where((y == 0) | (tl.abs(x) == 1), 1, tl.exp2(y * tl.log2(tl.abs(x))))
    signed = tl.where(tl.floor(y / 2) * 2 == y, size, -size)
    fractional = tl.where(x == float("-inf"), size, float("nan"))
    return tl.where(x < 0, tl.where(tl.floor(y) == y, signed, fractional), size)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    """Near 0, where subtracting 1 would lose the digits, Taylor's series."""
    series = 1 + x / 8
    for order in tl.static_range(7, 1, -1):
        series = 1 + x * (1 / order) * series
    return tl.where(tl.abs(x) < 0.5, x * series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """Near 0, where adding 1 would lose the digits, the series of 2 artanh(x / (2 + x))."""
    ratio = x / (2 + x)
    square = ratio * ratio
    series = 2 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7)))
    return tl.where(tl.abs(x) < 0.25, ratio * series, tl.log(1 + x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    fall = expm1(-2 * tl.abs(x))
    return tl.where(x < 0, fall, -fall) / (2 + fall)


@triton.jit
def round_to_bfloat16(x: tl.tensor) -> tl.tensor:
    """To the nearest, and ties to even. By its bits, since the interpreter has no bf16."""
    wide = x.to(tl.float32)
    bits = wide.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000
    return tl.where(wide == wide, rounded.to(tl.float32, bitcast=True), wide)

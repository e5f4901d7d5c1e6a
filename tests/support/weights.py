"""Random quantized weights, and the error bounds that the matmuls document."""

import numpy as np
from support.numerics import E4M3, F16, cast, wide

from iron import QuantizedWeight
from iron.operators import QuantizeI8

LAYERS = ["model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj"]

# The keywords of `random_weight` for each kind of weight that has a kernel of its own.
INTEGER_FORMATS = {
    "int4 g32": {"scheme": "int4", "group_size": 32},
    "int4 g64": {"scheme": "int4", "group_size": 64},
    "int4 g128": {"scheme": "int4", "group_size": 128},
    "int8": {"scheme": "int8", "group_size": -1},
    "int8 g128 zeros": {"scheme": "int8", "group_size": 128, "zeros": True},
}
FORMATS = INTEGER_FORMATS | {
    "fp8": {"scheme": "fp8", "group_size": -1},
    "mxfp8": {"scheme": "mxfp8", "group_size": 32},
    "mxfp4": {"scheme": "mxfp4", "group_size": 32},
}


def random_weight(shape, scheme="int4", group_size=128, scales=F16, zeros=False, order=None, seed=0):
    """Scales have both signs. `order` is "shuffled", or "uneven" for groups of any size, empty ones too."""
    rng, (n, k) = np.random.default_rng(seed), shape
    size = group_size if group_size > 0 else max(k, 1)
    groups = (n, -(-k // size))
    codes = rng.integers(0, 256, (n, -(-k // 2) if scheme.endswith("4") else k), np.uint8)
    if scheme.endswith("fp8"):
        codes = np.where(codes & 0x7F == 0x7F, 1, codes).view(E4M3)
    if scheme.startswith("mx"):
        return QuantizedWeight(shape, scheme, codes, rng.integers(117, 121, groups, np.uint8), None, 32)
    values = cast(rng.uniform(0.002, 0.01, groups) * rng.choice([-1, 1], groups), scales)
    points = rng.integers(0, 16, groups, np.uint8) if scheme == "int4" else None
    if scheme == "int8":
        codes, points = codes.view(np.int8), rng.integers(-128, 128, groups, np.int8) if zeros else None
    g_idx = None if order is None else rng.permutation(np.arange(k) // size)
    if order == "uneven":
        g_idx = (rng.random(k) ** 3 * groups[1]).astype(np.int32) // 2 * 2
    return QuantizedWeight(shape, scheme, codes, values, points, group_size, g_idx)


def product(x, weight, bias=None):
    """The float64 result, and the sum of the sizes of its terms."""
    x, w, bias = wide(x), weight.dequantize(), 0 if bias is None else wide(bias)
    return x @ w.T + bias, np.abs(x) @ np.abs(w).T + np.abs(bias)


def assert_bounded(y, dtype, exact, bound):
    assert (y.dtype, y.shape) == (dtype, exact.shape)
    half_a_subnormal = 2.0**-25 if dtype == F16 else 0
    wrong = ~(np.abs(wide(y) - exact) <= bound + half_a_subnormal)
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} are outside the bound, first at {np.argwhere(wrong)[:4].tolist()}: "
        f"got {y[wrong][:4]}, expected {exact[wrong][:4]}"
    )


def assert_weight_only(y, x, weight, bias=None):
    exact, size = product(x, weight, bias)
    assert_bounded(y, x.dtype, exact, (2.0**-7 + 2.0**-10 + x.shape[-1] * 2.0**-23) * size)


def assert_dynamic_int8(y, x, weight, bias=None):
    """Against the x that was given, and far more tightly against the x that QuantizeI8 leaves."""
    rounding = 2.0**-8 + 2.0**-13 + x.shape[-1] * 2.0**-26
    exact, size = product(x, weight, bias)
    step = np.abs(wide(x)).max(axis=-1, keepdims=True, initial=0) / 127
    moved = 0.51 * step * np.abs(weight.dequantize()).sum(axis=1)
    assert_bounded(y, x.dtype, exact, moved + rounding * (size + moved))

    codes, scales = QuantizeI8(backend="cpu", tile_size=128)(x)
    exact, size = product(codes * wide(scales), weight, bias)
    last_place = {"bfloat16": 2.0**-8, "float16": 2.0**-11, "float32": 2.0**-24}[x.dtype.name]
    assert_bounded(y, x.dtype, exact, last_place * np.abs(exact) + (rounding - 2.0**-8) * size)

"""Random weights of every scheme, for examples, trials and benchmarks."""

import numpy as np

from iron.formats import SCHEME_TABLE, BlockWeight, QuantizedWeight
from iron.formats.blocks import Block
from iron.formats.checks import one_of
from iron.formats.dtypes import DTYPES, E4M3, F16, U8
from iron.formats.packing import ceil_div


def sample_weight(
    shape: tuple[int, int],
    seed: int,
    scheme: str,
    group_size: int,
    scales: str = "f16",
    zeros: bool = False,
    symmetric: bool = False,
) -> QuantizedWeight:
    """Draw random codes and scales. `zeros` gives int8 zero points; int4 has them unless `symmetric`."""
    spec = SCHEME_TABLE[one_of(scheme, "scheme", SCHEME_TABLE)]
    rng = np.random.default_rng(seed)
    if spec.block:
        return _sample_blocks(rng, shape, scheme, spec.block)
    n, k = shape
    group_size = spec.group_size or group_size
    groups = (n, ceil_div(k, group_size) if group_size > 0 else min(k, 1))
    codes = rng.integers(0, 256, (n, ceil_div(k * spec.bits, 8)), U8)
    if spec.element == "e4m3":
        codes = np.where(codes & 0x7F == 0x7F, 0, codes).view(E4M3)
    if spec.mx:
        return QuantizedWeight(shape, scheme, codes, rng.integers(114, 121, groups, U8), None, 32)
    values = rng.uniform(0.001, 0.01, groups).astype(DTYPES[one_of(scales, "scales", ("bf16", "f16", "f32"))])
    if spec.signed:
        points = rng.integers(-128, 128, groups, np.int8) if zeros else None
        return QuantizedWeight(shape, scheme, codes.view(np.int8), values, points, group_size)
    return QuantizedWeight(
        shape,
        scheme,
        codes,
        values,
        rng.integers(0, 16, groups, U8) if spec.zeros and not symmetric else None,
        group_size,
    )


def _sample_blocks(
    rng: np.random.Generator, shape: tuple[int, int], scheme: str, block: Block
) -> BlockWeight:
    """K is rounded up to whole blocks."""
    data = rng.integers(0, 256, (shape[0], ceil_div(shape[1], block.values) * block.nbytes), U8)
    records = data.reshape(-1).view(block.record)
    for factor in (records[name] for name in block.record.names or () if records[name].dtype == F16):
        factor[:] = rng.uniform(0.03, 0.3, factor.shape) * rng.choice([-1, 1], factor.shape) / block.values
    if block.has_power:
        records["e"] = rng.integers(114, 121, records["e"].shape)
    return BlockWeight(scheme, data)

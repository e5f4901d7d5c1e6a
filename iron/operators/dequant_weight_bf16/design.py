"""The kernels that dequantize weights: one for arrays of codes and scales, and one for GGUF's blocks."""

import numpy as np

from iron.dataflow import Kernel
from iron.dataflow.patterns.stream import Stream
from iron.formats import SCHEME_TABLE, BlockWeight
from iron.formats.blocks import Plane
from iron.formats.dtypes import DTYPES
from iron.formats.packing import round_up
from iron.operators.common.arrays import records
from iron.operators.common.kernels import source
from iron.operators.common.streaming import Tiled, tiled
from iron.operators.common.weights import CODES, code_bits


@tiled(granule=lambda group, *_: 32 * group)
def design(tile: int, group: int, scheme: str, scales: str, zeros: bool) -> Stream:
    """Codes stream straight from the weight. Scales and zero points share the second input."""
    defines = source(
        "dequant_weight_bf16", tile=tile, group=group, codes=CODES[scheme], scales=scales, zeros=zeros
    )
    group_bytes = 1 if scales == "e8m0" else DTYPES[scales].itemsize
    if zeros:
        group_bytes += 1
    side = tile // group * group_bytes
    inputs = (tile * code_bits(scheme) // 8, round_up(side, 64))
    return Stream(Kernel("dequant_weight_bf16", defines), inputs, outputs=(2 * tile,))


@tiled(granule=lambda _: 1024)
def block_design(tile: int, scheme: str) -> Stream:
    """The first input is the low bits of the codes, and the second all the rest."""
    spec = SCHEME_TABLE[scheme]
    assert spec.block and spec.group_size
    low, high = spec.block.low, spec.block.high or Plane(0, 0)
    sub_scales = spec.block.values > spec.group_size
    table = np.array(spec.table or [0] * 16, np.int8).view("<i8")
    defines = source(
        "dequant_blocks_bf16",
        tile=tile,
        group=spec.group_size,
        low_bits=low.bits,
        low_run=low.run,
        high_bits=high.bits,
        high_run=high.run,
        zero=spec.zero_point,
        table_low=table[0],
        table_high=table[1],
        scales="e8m0" if spec.block.has_power else "f16",
        sub_scales=sub_scales,
        offsets=spec.offsets,
    )
    factor_bytes = 3 if sub_scales else 2  # an f16, and perhaps the group's own byte
    group_bytes = 2 * factor_bytes if spec.offsets else factor_bytes
    if spec.block.has_power:
        group_bytes = 1
    side = tile * high.bits // 8 + tile // spec.group_size * group_bytes
    inputs = (tile * low.bits // 8, round_up(side, 64))
    return Stream(Kernel("dequant_blocks_bf16", defines), inputs, outputs=(2 * tile,))


def block_inputs(weight: BlockWeight, tiling: Tiled) -> tuple[np.ndarray, np.ndarray]:
    """Make the kernel's two inputs. A block's odd size suits no vector load, so each part is gathered."""
    block, blocks = weight.block, weight.records().reshape(-1)
    parts = [blocks["h"]] if block.high else []
    if block.has_power:
        parts.append(blocks["e"])
    else:
        f, groups = block.factors(blocks), block.values // weight.group_size
        parts += [np.repeat(each, groups, axis=1) for each in (f.scale, f.offset) if each is not None]
        parts += [each for each in (f.sub_scales, f.sub_offsets) if each is not None]
    in_tile = tiling.tile // block.values
    fields = [(_gathered(part), in_tile * part.shape[1] * part.itemsize) for part in parts]
    side = records(tiling.tiles(len(blocks) * block.values), tiling.stream.inputs[1], *fields)
    return _gathered(blocks["q"]), side


def _gathered(part: np.ndarray) -> np.ndarray:
    """Put one part of every block end to end. NumPy copies a row much faster when it is one item."""
    return np.ascontiguousarray(part.view(f"V{part.shape[1] * part.itemsize}")).view(np.uint8)

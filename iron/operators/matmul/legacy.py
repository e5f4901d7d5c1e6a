"""Reading the packed weights that release 0.1 pickled.

Their slabs are bytes [rounds, records, cores, bytes]. A record holds `depth` values of K for 32 channels, as
a run of groups: bf16 limbs of the scales, each zero point twice, and the codes. A further record may hold f32
channel scales and the bias.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from iron.formats import SCHEME_TABLE
from iron.formats.dtypes import BF16, F32, U8
from iron.formats.minifloat import to_float64, unpack_nibbles
from iron.operators.matmul.records import Contents


class Old(NamedTuple):
    scheme: str
    order: Literal["tiles", "pairs"]
    group: int
    contents: Contents
    bias: np.ndarray | None


def read(state: dict[str, Any]) -> Old:
    old, chunks, n = vars(state["layout"]), state["chunks"], state["shape"][0]
    spec, tiles, per_channel = SCHEME_TABLE[old["scheme"]], old["int8_tiles"], old["group"] == -1
    slabs = np.concatenate([slab.data for slab in state["slabs"]])
    records = slabs.swapaxes(1, 2).reshape(len(slabs) * slabs.shape[2], *slabs.shape[1::2])
    span = old["depth"] if per_channel else old["group"]
    count, limbs = chunks * old["depth"] // span, 0 if per_channel else 1 if spec.mx else 2
    groups = records[:, :chunks].reshape(len(records), count, records.shape[-1] * chunks // count)

    def rows(field: np.ndarray, unit: int) -> np.ndarray:
        """From [tile, group, ..., channel, unit bytes] to a row of bytes for each channel."""
        width = count * field.shape[-1] // 32
        units = field.reshape(len(field), width // unit, 32, unit)
        return np.ascontiguousarray(units.swapaxes(1, 2)).reshape(32 * len(field), width)[:n]

    codes_at = 64 * (limbs + old["zeros"])
    codes = rows(groups[..., codes_at:], spec.bits if tiles else 1 if spec.element == "e2m1" else 2)
    codes = unpack_nibbles(codes) if spec.bits == 4 else codes
    if spec.name == "int4" and not tiles:  # the middle two of each four had changed places
        codes = codes.reshape(n, count * span // 4, 4)[..., [0, 2, 1, 3]].reshape(codes.shape)

    zeros = None
    if old["zeros"]:
        twice = groups[..., 64 * limbs : codes_at]
        once = twice.reshape(len(twice), count, 4, 2, 8)[..., 0, :] if tiles else twice[..., ::2]
        zeros = rows(once.reshape(len(twice), count, 32), 1)
    channel_scales, bias = (records[:, -1, at : at + 128].copy().view(F32).reshape(-1)[:n] for at in (0, 128))
    if per_channel:
        scales, span = to_float64(channel_scales)[:, None], count * span
    else:
        parts = rows(groups[..., : 64 * limbs], 2).view(BF16).reshape(n, count, limbs)
        scales = to_float64(parts).sum(axis=-1)
    contents = Contents(codes.view(U8), scales, zeros, None)
    return Old(spec.name, "tiles" if tiles else "pairs", span, contents, bias if state["has_bias"] else None)

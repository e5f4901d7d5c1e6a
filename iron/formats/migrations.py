"""All that lets old pickles open. Version 1 was written by commit 1d924b6, and version 2 by 97bdcbd.

A pickle names each class and function by its module, so these must stay importable:

- each operator's class, in its `op` module, and `iron.dataflow.patterns.wiring.Grid`
- `iron.formats.weight.QuantizedWeight` and `iron.formats.block_weight.BlockWeight`
- `iron.operators.matmul.packed.PackedWeight` and `iron.operators.matmul.layout.Layout`
- `Resident`, in both `iron.backends.base` and `iron.backends.buffers`, and `iron.program.array.Array`
- in `iron.nn`: `linear.Linear`, `stack.Stack`, `stack.Projection`, `scaling.Scaling`,
  `overflow.warn_of_overflow`, and `surgery`'s `_Saver`, `_plain_strides` and `_refuse_to_save`
- in `iron.checkpoints`: `checkpoint.Checkpoint`, `safetensors.StoredTensor` and the readers' layers

A module that moves gets a line in MOVED_MODULES. A class whose state changes gets a function here, which its
`__setstate__` calls.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np

from iron.errors import IronError
from iron.formats.dtypes import BF16, F32, U8
from iron.formats.minifloat import to_float64, unpack_nibbles
from iron.formats.schemes import SCHEME_TABLE

MOVED_MODULES = {
    f"iron.formats.{name}": f"iron.checkpoints.{name}"
    for name in (
        "checkpoint",
        "safetensors",
        "readers",
        "readers.awq",
        "readers.base",
        "readers.compressed_tensors",
        "readers.fp8",
        "readers.gptq",
    )
}


class _MovedModules:
    """An import hook that answers for each old module with the classes of the new one."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in MOVED_MODULES else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None  # Python then makes an empty module.

    def exec_module(self, module: ModuleType) -> None:
        moved = importlib.import_module(MOVED_MODULES[module.__name__])
        vars(module).update({name: each for name, each in vars(moved).items() if isinstance(each, type)})


def redirect_moved_modules() -> None:
    sys.meta_path.append(_MovedModules())


def stack_state(state: dict[str, Any]) -> dict[str, Any]:
    """Bring an `iron.nn` Stack up to date. In version 1 it kept no original scales."""
    return {"scalings": [None] * len(state["rows"])} | state


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    """Stand in for `save_pretrained`, in a model of version 1."""
    raise IronError("this pickled model lacks its original scales; load or quantize it again, and save that")


class Version1Weight(NamedTuple):
    """What a packed weight of version 1 held, with a row for each channel and a byte for each code."""

    scheme: str
    order: Literal["tiles", "pairs"]
    group: int
    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    bias: np.ndarray | None


def unpack_version_1(state: dict[str, Any]) -> Version1Weight:
    """Read the state of a packed weight of version 1, so that it can be packed anew.

    Its slabs are bytes [rounds, records, cores, bytes]. A record holds `depth` values of K for 32 channels,
    as a run of groups: bf16 limbs of the scales, each zero point twice, and the codes. A further record may
    hold f32 channel scales and the bias.
    """
    old = vars(state["layout"])
    spec = SCHEME_TABLE[old["scheme"]]
    chunks, channels, in_tiles = state["chunks"], state["shape"][0], old["int8_tiles"]
    is_per_channel = old["group"] == -1
    if is_per_channel:
        span, limbs = old["depth"], 0
    else:
        span, limbs = old["group"], 1 if spec.mx else 2
    count = chunks * old["depth"] // span
    slabs = np.concatenate([slab.data for slab in state["slabs"]])
    rounds, records_each, cores, record_bytes = slabs.shape
    records = slabs.swapaxes(1, 2).reshape(rounds * cores, records_each, record_bytes)
    groups = records[:, :chunks].reshape(len(records), count, record_bytes * chunks // count)

    def rows(field: np.ndarray, unit: int) -> np.ndarray:
        """Turn [tile, group, ..., channel, unit bytes] into a row of bytes for each channel."""
        width = count * field.shape[-1] // 32
        units = field.reshape(len(field), width // unit, 32, unit)
        return np.ascontiguousarray(units.swapaxes(1, 2)).reshape(32 * len(field), width)[:channels]

    def last_record(start: int) -> np.ndarray:
        return records[:, -1, start : start + 128].copy().view(F32).reshape(-1)[:channels]

    zeros_at = 64 * limbs
    codes_at = zeros_at + 64 if old["zeros"] else zeros_at
    pair_bytes = 1 if spec.element == "e2m1" else 2
    codes = rows(groups[..., codes_at:], spec.bits if in_tiles else pair_bytes)
    if spec.bits == 4:
        codes = unpack_nibbles(codes)
    if spec.name == "int4" and not in_tiles:  # The middle two of each four had changed places.
        codes = codes.reshape(channels, count * span // 4, 4)[..., [0, 2, 1, 3]].reshape(codes.shape)

    zeros = None
    if old["zeros"]:
        twice = groups[..., zeros_at:codes_at]
        once = twice.reshape(len(twice), count, 4, 2, 8)[..., 0, :] if in_tiles else twice[..., ::2]
        zeros = rows(once.reshape(len(twice), count, 32), 1)

    if is_per_channel:
        scales = to_float64(last_record(0))[:, None]
        span *= count
    else:
        parts = rows(groups[..., :zeros_at], 2).view(BF16).reshape(channels, count, limbs)
        scales = to_float64(parts).sum(axis=-1)
    bias = last_record(128) if state["has_bias"] else None
    order: Literal["tiles", "pairs"] = "tiles" if in_tiles else "pairs"
    return Version1Weight(spec.name, order, span, codes.view(U8), scales, zeros, bias)

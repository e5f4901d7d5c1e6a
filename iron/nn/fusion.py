"""Which layers run as one dispatch. Names only decide what is worth trying: a wrong guess is just slow."""

import math
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from iron.errors import IronWarning
from iron.formats import QuantizedWeight
from iron.nn.stack import Matmuls, Stack, StackMember

# By convention, these children of one module read the same tensor.
SHARED_INPUTS = (
    ("q_proj", "k_proj", "v_proj"),
    ("query", "key", "value"),
    ("wq", "wk", "wv"),
    ("q", "k", "v"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("wi_0", "wi_1"),
)
_FAMILY_OF = {leaf: family for family in SHARED_INPUTS for leaf in family}
# Here the query reads one sequence, and the key and value another.
_CROSS_ATTENTION = re.compile(r"cross_?att|encoder_attn|EncDecAttention", re.IGNORECASE)


class WeightAndBias(NamedTuple):
    weight: QuantizedWeight
    bias: np.ndarray | None


def families(names: Iterable[str]) -> list[list[str]]:
    """Group the layers that are expected to share an input."""
    groups: dict[object, list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        family = _FAMILY_OF.get(leaf)
        alone = family is None or (leaf == family[0] and _CROSS_ATTENTION.search(parent))
        groups.setdefault(name if alone else (parent, family), []).append(name)
    return [sorted(group) for group in groups.values()]


def pack_layers(
    names: Collection[str], read: Callable[[str], WeightAndBias], matmuls: Matmuls, fuse: bool = True
) -> Iterator[tuple[list[str], Stack]]:
    """Yield each stack with the names of its layers, holding only one unpacked weight at a time."""

    def pack(weight: QuantizedWeight, bias: np.ndarray | None) -> StackMember:
        return StackMember.pack(matmuls.choose(weight), weight, bias)

    refused = []
    for family in families(names) if fuse else [[name] for name in names]:
        for members, stack in _stack_family({name: pack(*read(name)) for name in family}):
            if stack.op is not matmuls.preferred():
                refused += members
            yield members, stack
    if refused:
        warnings.warn(
            f"{len(refused)} of {len(names)} layers, such as {refused[0]}, have a weight format that "
            "DynamicInt8Matmul does not take; their activations are not quantized",
            IronWarning,
            stacklevel=2,
        )


def _stack_family(parts: dict[str, StackMember]) -> list[tuple[list[str], Stack]]:
    groups: list[list[str]] = []
    # Only the last of a stack may end inside a block of rows, so the roundest row counts go first.
    for name in sorted(parts, key=lambda name: -math.gcd(parts[name].packed.shape[0], 1 << 10)):
        op, packed = parts[name].op, parts[name].packed
        for members in groups:
            if op.can_stack([*(parts[member].packed for member in members), packed]):
                members.append(name)
                break
        else:
            groups.append([name])
    return [(members, Stack([parts[name] for name in members])) for members in groups]

"""Which layers run as one dispatch. Names only decide what is worth trying: a wrong guess is just slow."""

import re
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator

import numpy as np

from iron.errors import IronWarning
from iron.formats import QuantizedWeight
from iron.nn.stack import Matmul, Matmuls, Stack

# Children of one module that, by convention, read the same tensor.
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

Layer = tuple[QuantizedWeight, np.ndarray | None]  # a weight and its bias


def families(names: Iterable[str]) -> list[list[str]]:
    """`names`, grouped into those that are expected to share an input."""
    groups: dict[object, list[str]] = {}
    for name in names:
        parent, _, leaf = name.rpartition(".")
        family = _FAMILY_OF.get(leaf)
        alone = family is None or (leaf == family[0] and _CROSS_ATTENTION.search(parent))
        groups.setdefault(name if alone else (parent, family), []).append(name)
    return [sorted(group) for group in groups.values()]


def pack_layers(
    names: Collection[str], read: Callable[[str], Layer], matmuls: Matmuls, fuse: bool = True
) -> Iterator[tuple[list[str], Stack]]:
    """Each stack with the names of its layers, holding only one family's unpacked weights at a time."""
    refused = []
    for family in families(names) if fuse else [[name] for name in names]:
        for members, stack in _pack_family({name: read(name) for name in family}, matmuls):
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


def _pack_family(layers: dict[str, Layer], matmuls: Matmuls) -> list[tuple[list[str], Stack]]:
    groups: list[tuple[Matmul, list[str]]] = []
    for name, (weight, _) in layers.items():
        op = matmuls.choose(weight)
        for other, members in groups:
            if other is op and op.can_stack([*(layers[member][0] for member in members), weight]):
                members.append(name)
                break
        else:
            groups.append((op, [name]))
    return [
        (members, Stack(op, [layers[name][0] for name in members], [layers[name][1] for name in members]))
        for op, members in groups
    ]

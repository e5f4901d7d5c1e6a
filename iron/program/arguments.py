"""The arguments of a call: what a recording depends on, and what it is given each time."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from iron.backends.buffers import HostBuffer, Resident, Variable
from iron.backends.schedule import Role, Store
from iron.dataflow.device import WORD
from iron.dataflow.expression import Expression, parameter
from iron.errors import IronValueError
from iron.program.array import Array, escaped
from iron.program.plan import Plan
from iron.program.views import contiguous
from iron.tensors import as_numpy

MAX_PARAMETER = (1 << 31) - 1


class Parameter(NamedTuple):
    """An int that may change without recording anew."""

    name: str
    value: int


# What a recording depends on; its buffers; its parameters; and whether there is an Array among the arguments.
Call = tuple[tuple[Any, ...], list[HostBuffer], list[int], bool]


@cache
def stands_for_array(kind: type) -> bool:
    return hasattr(kind, "__array__") and not issubclass(kind, Array | Expression | np.generic)


def leaf(value: Any, name: str) -> Any:
    """Torch tensors and their like become NumPy arrays."""
    kind: type = type(value)
    return as_numpy(value, name) if stands_for_array(kind) else value


def split(leaves: Sequence[Any]) -> Call:
    key: list[Any] = []
    buffers: list[HostBuffer] = []
    values: list[int] = []
    variables: dict[Store, int] = {}
    for each in leaves:
        kind = type(each)
        if kind is np.ndarray:
            key.append((each.shape, each.dtype))
            buffers.append(each)
        elif kind is Resident:
            key.append((kind, each.data.shape, each.data.dtype))
            buffers.append(each)
        elif kind is Array:
            where, store = each.where, each.where.store
            if not isinstance(store.buffer, Variable) or isinstance(where.offset + where.size, Expression):
                raise escaped()
            if store not in variables:
                variables[store] = len(buffers)
                buffers.append(store.buffer)
            place = (variables[store], store.nbytes, where.offset % WORD)
            key.append((kind, where.shape, where.strides, where.dtype, place))
            if where.span < store.nbytes:
                values.append(where.offset // WORD)
        elif kind is Parameter:
            if abs(each.value) > MAX_PARAMETER:
                raise IronValueError(f"{each.name} must fit an int32, but is {each.value:,}")
            key.append(kind)
            values.append(each.value)
        else:
            key.append((kind, each))
    return tuple(key), buffers, values, bool(variables)


def placeholders(plan: Plan, leaves: Sequence[Any], stores: list[Store]) -> Iterator[Any]:
    """What the recorded function sees in place of each. `stores` gains one for each of `split`'s buffers."""
    variables: dict[Store, Store] = {}
    count = 0
    for each in leaves:
        if type(each) in (np.ndarray, Resident):
            role, data = (Role.CONSTANT, each.data) if type(each) is Resident else (Role.INPUT, each)
            stores.append(plan.store(role, data.nbytes))
            yield Array.of(contiguous(stores[-1], 0, data.shape, data.dtype))
        elif type(each) is Array:
            where, store = each.where, each.where.store
            if store not in variables:
                variables[store] = plan.store(Role.STATE, store.nbytes)
                stores.append(variables[store])
            if where.span < store.nbytes:  # where a slice begins may change, as an int argument may
                where = replace(where, offset=WORD * parameter(count, "offset") + where.offset % WORD)
                count += 1
            yield Array.of(replace(where, store=variables[store]))
        elif type(each) is Parameter:
            yield parameter(count, each.name)
            count += 1
        else:
            yield each

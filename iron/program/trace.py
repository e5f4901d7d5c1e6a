"""The first stage: calling a function on placeholders, so that its operators declare steps to a plan."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from iron.backends import backend_name, default_target
from iron.backends.buffers import HostBuffer, Resident, Role, Store, Variable, View
from iron.dataflow.expression import Expression, parameter
from iron.dataflow.query import WORD
from iron.errors import IronTypeError, IronValueError
from iron.program import views
from iron.program.array import Array, escaped, tracing
from iron.program.parameters import (
    Computed,
    FloatArgument,
    IntArgument,
    Scrutiny,
    as_computed,
    librarys_turn,
    scrutiny,
    unwrap,
)
from iron.program.plan import Plan, check_guards
from iron.tensors import as_numpy

MAX_PARAMETER = (1 << 31) - 1

# A signature has a tuple for each argument, which begins with one of these.
_INPUT, _RESIDENT, _ARRAY, _INT, _FLOAT, _STATIC = range(6)


class Arguments(NamedTuple):
    """The arguments of one call, split into what its plan depends on and what it is given each time."""

    signature: tuple[tuple[Any, ...], ...]
    buffers: list[HostBuffer]
    values: list[Any]  # These are the parameters: ints, floats, and where slices of Arrays begin.
    has_arrays: bool
    leaves: Sequence[Any] = ()


NO_ARGUMENTS = Arguments((), [], [], has_arrays=False)


def trace(
    function: Callable[[Plan, list[Any]], Any],
    arguments: Arguments = NO_ARGUMENTS,
    names: Sequence[str] = (),
    users: Scrutiny | None = None,
) -> Plan:
    """Call `function` with a new plan and a placeholder for each argument. Nothing is built or run.

    `names` are what error messages call the int arguments. `users` takes note of what a user's code does.
    """
    plan = Plan(arguments.values)
    returned: list[Any] = []
    token, users_token = tracing.set(plan), scrutiny.set(users)
    try:
        placeholders = list(_placeholders(plan, arguments, names))
        plan.structure = flatten(function(plan, placeholders), returned)
        with librarys_turn():
            plan.results = [_result(plan, each) for each in returned]
    finally:
        tracing.reset(token)
        scrutiny.reset(users_token)
        if users and users.refusal:  # The function may have caught it, or Python put another in its place.
            raise users.refusal
    check_guards(plan.guards, plan.values)
    if not plan.backend and plan.core_steps:  # It has only arithmetic.
        run_on_default(plan)
    elif not plan.backend:
        plan.backend, plan.target = "cpu", default_target()
    result_stores = [each.store for each in plan.results if isinstance(each, View)]
    plan.output_stores = [store for store in dict.fromkeys(result_stores) if store.role is Role.SCRATCH]
    for store in plan.output_stores:
        store.role = Role.STATE if arguments.has_arrays else Role.OUTPUT
    return plan


def run_on_default(plan: Plan, backend: str | None = None, target: str | None = None) -> None:
    """Settle where a plan runs. What is not given follows its operators, or else is chosen as for one."""
    target = target or plan.target or default_target()
    plan.run_on(backend_name(backend or plan.backend or None), target, "the program")


def split(leaves: Sequence[Any], numbers_vary: bool = False) -> Arguments:
    """With `numbers_vary`, as in a Program, each int and float is a parameter. This runs on every call."""
    signature: list[tuple[Any, ...]] = []
    buffers: list[HostBuffer] = []
    values: list[Any] = []
    buffer_numbers: dict[Store, int] = {}
    for each in leaves:
        kind = type(each)
        if kind is np.ndarray:
            signature.append((_INPUT, each.shape, each.dtype))
            buffers.append(each)
        elif kind is Resident:
            signature.append((_RESIDENT, each.data.shape, each.data.dtype))
            buffers.append(each)
        elif kind is Array:
            view = each.where
            store = view.store
            if not isinstance(store.buffer, Variable) or isinstance(view.offset + view.size, Expression):
                raise escaped()
            if store not in buffer_numbers:
                buffer_numbers[store] = len(buffers)
                buffers.append(store.buffer)
            words, within_word = divmod(view.offset, WORD)
            number = buffer_numbers[store]
            signature.append(
                (_ARRAY, view.shape, view.dtype, view.strides, within_word, number, store.nbytes)
            )
            if view.span < store.nbytes:  # Where a slice begins may change, as an int argument may.
                values.append(words)
        elif numbers_vary and kind is not bool and isinstance(each, int | np.integer):
            if abs(int(each)) > MAX_PARAMETER:
                raise IronValueError(f"an int argument must fit an int32, but is {each:,}")
            signature.append((_INT,))
            values.append(int(each))
        elif numbers_vary and (kind is float or isinstance(each, np.floating)):
            signature.append((_FLOAT, kind))
            values.append(each)
        else:
            signature.append((_STATIC, kind, each))
    return Arguments(tuple(signature), buffers, values, bool(buffer_numbers), leaves)


def _placeholders(plan: Plan, arguments: Arguments, names: Sequence[str]) -> Iterator[Any]:
    """Make what the function sees in place of each argument, and a store for each buffer."""
    stores = plan.input_stores
    numbers = iter(range(len(arguments.values)))
    for index, (kind, *fields) in enumerate(arguments.signature):
        if kind in (_INPUT, _RESIDENT):
            shape, dtype = fields
            role = Role.INPUT if kind == _INPUT else Role.CONSTANT
            stores.append(plan.store(role, math.prod(shape) * dtype.itemsize))
            yield Array.of(views.contiguous(stores[-1], 0, shape, dtype))
        elif kind == _ARRAY:
            shape, dtype, strides, offset, number, nbytes = fields
            if number == len(stores):
                stores.append(plan.store(Role.STATE, nbytes))
            if View(stores[number], 0, shape, strides, dtype).span < nbytes:
                offset = WORD * parameter(next(numbers), "offset") + offset
            yield Array.of(View(stores[number], offset, shape, strides, dtype))
        elif kind == _INT:
            yield IntArgument(
                parameter(next(numbers), names[index]), frozenset([index]), type(arguments.leaves[index])
            )
        elif kind == _FLOAT:
            number = next(numbers)
            yield FloatArgument(Computed(arguments.values[number], itemgetter(number)), frozenset([index]))
        else:
            yield fields[-1]


def _result(plan: Plan, value: Any) -> Any:
    value = as_computed(unwrap(as_leaf(value, "a result")))
    if isinstance(value, Array | np.ndarray):
        return plan.given(value).where
    if value is None or isinstance(value, Expression | Computed | int | float | np.number | str):
        return value
    raise IronTypeError(
        f"a program returns Arrays, alone or in tuples, lists and dicts, but got {type(value).__name__}"
    )


@cache
def stands_for_array(kind: type) -> bool:
    placeholders = Array | Expression | IntArgument | FloatArgument
    return hasattr(kind, "__array__") and not issubclass(kind, placeholders | np.generic)


def as_leaf(value: Any, name: str) -> Any:
    """Turn torch tensors and their like into NumPy arrays, and leave all else as it is."""
    kind: type = type(value)
    return as_numpy(value, name) if stands_for_array(kind) else value


# Arguments and results may be nested in tuples, lists and dicts. The innermost values are the leaves.


def flatten(tree: Any, leaves: list[Any]) -> Any:
    """Append the leaves to `leaves`, and return the structure, which is hashable."""
    kind = type(tree)
    if kind is dict or kind is list or kind is tuple or (issubclass(kind, tuple) and hasattr(kind, "_make")):
        items = tree.items() if kind is dict else enumerate(tree)
        return kind, tuple([(key, flatten(value, leaves)) for key, value in items])
    leaves.append(tree)
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, items = structure
    values = [unflatten(inner, leaves) for _, inner in items]
    if kind is dict:
        return {key: value for (key, _), value in zip(items, values, strict=True)}
    return getattr(kind, "_make", kind)(values)


def leaf_names(structure: Any, name: str) -> Iterator[str]:
    """Name each leaf, such as `cache[0]`, for error messages."""
    if structure is None:
        yield name
        return
    _, items = structure
    for key, inner in items:
        yield from leaf_names(inner, f"{name}[{key!r}]")

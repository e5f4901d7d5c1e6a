"""Checks the operands of attention, and turns those that are optional into what the cores take."""

from functools import partial
from numbers import Real
from typing import Any

import numpy as np

from iron.dataflow.expression import same
from iron.errors import IronTypeError, IronValueError
from iron.formats.dtypes import F32, I32
from iron.limits import MAX_HEAD
from iron.operators.attention.layout import Extra
from iron.operators.common.arrays import operand
from iron.program import Array, Plan
from iron.program.parameters import Computed, derive
from iron.program.steps import HostStep
from iron.program.views import identity, may_overlap
from iron.tensors import as_numpy


def factor(value: Any, name: str) -> float:
    """Return one number that is fit to be a scale."""
    if isinstance(value, Array | bool) or not (isinstance(value, Real) or hasattr(value, "__array__")):
        raise IronTypeError(f"{name} must be a number, but got {type(value).__name__}")
    if not isinstance(value, Real):
        if (array := as_numpy(value, name)).size != 1 or array.dtype.kind not in "iufV":
            raise IronValueError(
                f"{name} must be one number, but got {array.dtype} of shape {list(array.shape)}"
            )
        value = array.item()
    if not 2.0**-30 <= value <= 2.0**30:
        raise IronValueError(f"{name} must be from 2^-30 to 2^30, but got {value}")
    return float(value)


def cache_scale(value: Any, name: str) -> Any:
    """Return a number, a program's float argument, or an f32 array or Array of them."""
    if isinstance(value, Array):
        return operand(value, name, (F32,), min_ndim=0)
    if isinstance(value, Computed | Real | str) or value is None or as_numpy(value, name).size == 1:
        return derive(partial(factor, name=name), value)
    scales = _numbers(value, name)
    for extreme in (scales.min(initial=1), scales.max(initial=1)):
        factor(float(extreme), name)
    return scales


def sink_scores(value: Any) -> Any:
    if isinstance(value, Array):
        return operand(value, "sinks", (F32,))
    return None if value is None else _numbers(value, "sinks")


def sequence_lengths(value: Any) -> Any:
    if value is None:
        return None
    lengths = value if isinstance(value, Array) else as_numpy(value, "lengths")
    if lengths.dtype.kind not in "iu" or lengths.ndim != 1 or not lengths.size:
        raise IronTypeError(
            f"lengths must be a list of integers, but got {lengths.dtype} of shape {list(lengths.shape)}"
        )
    return lengths


def check_shapes(q: Array, k: Array, v: Array) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != 3:
            raise IronValueError(
                f"{name} must be [positions, heads, head size], but has shape {list(x.shape)}"
            )
    if not all(isinstance(size, int) for size in (*q.shape, *k.shape[1:], *v.shape[1:])):
        raise IronTypeError("only the number of positions of k and v may depend on a program's int argument")
    if k.dtype != v.dtype:
        raise IronTypeError(f"k and v must have one dtype, but are {k.dtype} and {v.dtype}")
    heads, size, kv_heads = q.shape[1], q.shape[2], k.shape[1]
    if k.shape[1:] != v.shape[1:] or not same(k.shape[2], size):
        raise IronValueError(
            f"k and v must have the same heads, of q's size, but q, k and v have shapes {list(q.shape)}, "
            f"{list(k.shape)} and {list(v.shape)}"
        )
    if size % 2 or not 2 <= size <= MAX_HEAD:
        raise IronValueError(f"the head size must be even, and from 2 to {MAX_HEAD}, but is {size}")
    if kv_heads == 0 or heads % kv_heads:
        raise IronValueError(f"q's {heads} heads must be a multiple of the {kv_heads} of k and v")


def extras_of(
    plan: Plan, q: Array, k: Array, k_scale: Any, v_scale: Any, lengths: Array | None, sinks: Array | None
) -> dict[Extra, Array]:
    """Gather the optional operands that are data, in the order in which a core takes them."""
    extras = {}
    tokens, heads, kv_heads = *q.shape[:2], k.shape[1]
    if lengths is not None:
        extras[Extra.BOUNDS] = _bounds(plan, lengths, tokens)
    scales = (Extra.KEY_SCALES, "k_scale", k_scale), (Extra.VALUE_SCALES, "v_scale", v_scale)
    for extra, name, scale in scales:
        if not isinstance(scale, Array):
            continue
        if scale.size != 1 and [size for size in scale.shape if size != 1] != [kv_heads]:
            raise IronValueError(
                f"{name} must be one number, or one for each of the {kv_heads} heads of k and v, "
                f"but has shape {list(scale.shape)}"
            )
        extras[extra] = scale
    if sinks is not None:
        if sinks.shape != (heads,):
            raise IronValueError(
                f"sinks must have a score for each of q's {heads} heads, but has shape {list(sinks.shape)}"
            )
        extras[Extra.SINKS] = sinks
    return extras


def check_lengths(lengths: np.ndarray, tokens: int) -> None:
    if lengths.min() < 0:
        raise IronValueError(f"lengths must not be negative, but one is {lengths.min()}")
    if (total := sum(lengths.tolist())) > tokens:
        raise IronValueError(f"lengths add up to {total}, but q has only {tokens} tokens")


def _numbers(value: Any, name: str) -> np.ndarray:
    array = as_numpy(value, name)
    if array.dtype.kind not in "iufV":
        raise IronTypeError(f"{name} must be numbers, but got {array.dtype}")
    with np.errstate(over="ignore"):
        return array.astype(F32, copy=False)


def _bounds(plan: Plan, lengths: Array, tokens: int) -> Array:
    """Have the host write where each token's sequence begins and ends, once for all the layers."""
    for step in reversed(plan.steps):
        if any(may_overlap(view, lengths.where) for view in step.outputs):
            break
        is_bounds = isinstance(step, HostStep) and step.function is _write_bounds
        if (
            is_bounds
            and identity(step.inputs[0]) == identity(lengths.where)
            and step.outputs[0].shape[0] == tokens
        ):
            return Array.of(step.outputs[0])
    bounds = plan.scratch((tokens, 2), I32)
    plan.host(_write_bounds, (lengths,), (bounds,))
    return bounds


def _write_bounds(lengths: np.ndarray, bounds: np.ndarray) -> None:
    """Tokens after the last sequence see nothing."""
    check_lengths(lengths, len(bounds))
    counts = lengths.astype(np.int64)
    ends = counts.cumsum()
    bounds[: ends[-1]] = np.stack([ends - counts, ends], 1).repeat(counts, 0)
    bounds[ends[-1] :] = ends[-1]

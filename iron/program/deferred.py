"""Arithmetic outside a program waits until its result is needed, so that a chain of it is still one step.

It cannot wait past a write to one of its operands, so all who read or write an Array call this module first.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from iron.backends.buffers import Variable


class Waiting(NamedTuple):
    """The NumPy call that will fill a Variable. `length` counts it and the calls that it waits for."""

    name: str
    operands: tuple[Any, ...]
    dtype: np.dtype
    length: int


waiting: WeakKeyDictionary[Variable, Waiting] = WeakKeyDictionary()
lock = threading.RLock()

# This runs the chain that ends in a Variable. It needs a Program, so eager.py sets it.
compute: Callable[[Variable], None] | None = None
_is_computing = False


def before_reading(variable: Variable) -> None:
    global _is_computing
    with lock:
        if compute and variable in waiting and not _is_computing:
            _is_computing = True
            try:
                compute(variable)
                del waiting[variable]
            finally:
                _is_computing = False


def before_writing() -> None:
    """The newest go first. What nobody else holds of their chains is then freed, and not computed."""
    with lock:
        for reference in reversed(waiting.keyrefs()):
            if variable := reference():
                before_reading(variable)

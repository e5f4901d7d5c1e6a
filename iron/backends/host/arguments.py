"""The host buffers of a dispatch. The executor checks them; this says what was wrong."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from iron.backends.host import tables
from iron.dataflow import Design, Transfer
from iron.errors import IronError, IronTypeError, IronValueError


def written_arguments(design: Design) -> set[int]:
    transfers = (step for step in design.sequence.steps if isinstance(step, Transfer))
    return {transfer.argument for transfer in transfers if transfer.fifo.producer.kind != "shim"}


def argument_table(design: Design) -> Any:
    written = written_arguments(design)
    return tables.span(tables.Argument, [(n, i in written) for i, n in enumerate(design.sequence.arguments)])


def refusal(design: Design, arrays: Sequence[object]) -> IronError:
    name, sizes = design.image.name, design.sequence.arguments
    if len(arrays) != len(sizes):
        return IronValueError(f"{name}: expected {len(sizes)} buffers, got {len(arrays)}")
    for i, (array, size) in enumerate(zip(arrays, sizes, strict=True)):
        expected = f"{name}: expected buffer {i} to be"
        if not isinstance(array, np.ndarray):
            return IronTypeError(f"{expected} a NumPy array, got {type(array).__name__}")
        if not array.flags.c_contiguous:
            return IronValueError(
                f"{expected} C-contiguous, got shape {array.shape}, strides {array.strides}"
            )
        if array.nbytes > size:
            return IronValueError(f"{expected} at most {size} bytes, got {array.nbytes}")
        if i in written_arguments(design) and not array.flags.writeable:
            return IronValueError(f"{expected} writable, got a read-only array")
    return IronValueError(f"{name}: expected arrays that expose their memory, got one that does not")

"""A dispatch may use any number of stores, but the NPU takes five buffers: where each store goes in them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from iron.backends.schedule import Cores, Role, Step, Store, reaches
from iron.dataflow import Design, Image, RuntimeSequence, Transfer
from iron.dataflow.device import MAX_HOST_BUFFERS
from iron.dataflow.query import bind
from iron.errors import DesignError

BUFFER_BYTES = 1 << 32  # an instruction holds an offset in one word
LASTING_BUFFERS = MAX_HOST_BUFFERS - 2  # beside one that the host fills, and one that the cores do
ALIGNMENT = 64  # a cache line, so that the host and the NPU never write the same one

_Key = TypeVar("_Key")
_designs: WeakValueDictionary[tuple[Image, RuntimeSequence], Design] = WeakValueDictionary()


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def check_size(what: str, nbytes: int) -> None:
    if nbytes > BUFFER_BYTES:
        raise DesignError(
            f"the program is too large for the NPU: {nbytes:,} bytes are needed for {what}, but a buffer "
            f"holds {BUFFER_BYTES:,}; split the work into several calls"
        )


class Packing(NamedTuple, Generic[_Key]):
    sizes: list[int]
    places: dict[_Key, tuple[int, int]]  # the buffer, and the offset


def pack(*groups: Mapping[_Key, int]) -> Packing[_Key]:
    """Each goes in the first buffer of its group that has room. Groups share no buffer."""
    sizes: list[int] = []
    places = {}
    for group in groups:
        first = len(sizes)
        for store, nbytes in group.items():
            nbytes = aligned(max(nbytes, 1))
            check_size("one array", nbytes)
            roomy = (i for i in range(first, len(sizes)) if sizes[i] + nbytes <= BUFFER_BYTES)
            if (number := next(roomy, len(sizes))) == len(sizes):
                sizes.append(0)
            places[store] = number, sizes[number]
            sizes[number] += nbytes
    return Packing(sizes, places)


def by_writer(sizes: Mapping[Store, int], written: set[Store]) -> tuple[dict[Store, int], ...]:
    """What the host fills for each call, what the cores do, state, and constants."""
    groups: tuple[dict[Store, int], ...] = {}, {}, {}, {}
    for store, nbytes in sizes.items():
        lasting = {Role.STATE: 2, Role.CONSTANT: 3}.get(store.role)
        groups[lasting or int(store.role is not Role.INPUT or store in written)][store] = nbytes
    return groups


def check_fit(steps: Sequence[Step]) -> None:
    """Raises unless the NPU can address all that these dispatches use."""
    dispatches = [step for step in steps if isinstance(step, Cores)]
    sent, filled, *_ = by_writer(reaches(dispatches), {v.store for step in dispatches for v in step.outputs})
    check_size("its inputs", sum(map(aligned, sent.values())))
    check_size("its results and scratch", sum(map(aligned, filled.values())))


@lru_cache(maxsize=16)
def _design(image: Image, sequence: RuntimeSequence) -> Design:
    """Equal ones are one, since designs are compared, checked and prepared by identity."""
    return _designs.setdefault((image, sequence), Design(image, sequence))


def flatten(step: Cores, values: Sequence[int]) -> tuple[Design, Packing[Store]]:
    """The dispatch as the NPU would get it if none of its stores had a place there yet."""
    packing = pack(*by_writer(reaches([step]), {view.store for view in step.outputs}))
    places = [packing.places[view.store] for view in step.views]
    steps = tuple(
        replace(s, argument=places[s.argument][0], offset=places[s.argument][1] + s.offset)
        if isinstance(s, Transfer)
        else s
        for s in bind(step.design, values).sequence.steps
    )
    return _design(step.design.image, RuntimeSequence(tuple(packing.sizes), steps)), packing

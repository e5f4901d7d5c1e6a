"""A dispatch may use any number of stores, but the NPU takes five buffers. This packs the stores in them."""

from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Generic, NamedTuple, TypeVar
from weakref import WeakValueDictionary

from iron.backends.base import Dispatch, Dispatches
from iron.backends.buffers import Role, Store
from iron.dataflow import Design, Image, RuntimeSequence
from iron.dataflow.device import MAX_HOST_BUFFERS
from iron.dataflow.query import bind, known, relocated
from iron.errors import DesignError

BUFFER_BYTES = 1 << 32  # An instruction holds an offset in one word.
LASTING_BUFFERS = MAX_HOST_BUFFERS - 2  # The host fills one more for each call, and the cores another.
ALIGNMENT = 64  # This is a cache line, so the host and the NPU never write the same one.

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
    places: dict[_Key, tuple[int, int]]  # Each is the number of a buffer, and an offset in it.


def pack(*groups: Mapping[_Key, int]) -> Packing[_Key]:
    """Put each item in the first buffer of its group that has room. Groups share no buffer."""
    sizes: list[int] = []
    places = {}
    for group in groups:
        first = len(sizes)
        for item, nbytes in group.items():
            nbytes = aligned(max(nbytes, 1))
            check_size("one array", nbytes)
            roomy = (i for i in range(first, len(sizes)) if sizes[i] + nbytes <= BUFFER_BYTES)
            number = next(roomy, len(sizes))
            if number == len(sizes):
                sizes.append(0)
            places[item] = number, sizes[number]
            sizes[number] += nbytes
    return Packing(sizes, places)


class StoreSizes(NamedTuple):
    """The bytes that each store needs, padding included, sorted by who fills it."""

    sent: dict[Store, int]  # The host fills these for each call.
    filled: dict[Store, int]  # The cores fill these in each call.
    state: dict[Store, int]
    constants: dict[Store, int]


def store_sizes(dispatches: Dispatches) -> StoreSizes:
    """Size the stores that the cores use. A joined dispatch gives the sizes of whole stores."""
    on_cores = [each for each in dispatches if isinstance(each, Dispatch)]
    written = {view.store for dispatch in on_cores for view in dispatch.outputs}
    sizes = StoreSizes({}, {}, {}, {})
    for design, views in on_cores:
        for view, nbytes in zip(views, design.sequence.arguments, strict=True):
            group = _group_of(view.store, sizes, written)
            group[view.store] = max(group.get(view.store, view.store.nbytes), known(nbytes))
    return sizes


def _group_of(store: Store, sizes: StoreSizes, written: Collection[Store]) -> dict[Store, int]:
    if store.role is Role.STATE:
        return sizes.state
    if store.role is Role.CONSTANT:
        return sizes.constants
    if store.role is Role.INPUT and store not in written:
        return sizes.sent
    return sizes.filled


def check_fit(sizes: StoreSizes) -> None:
    """Raise unless the NPU can address all that one call sends and fills."""
    check_size("its inputs", sum(map(aligned, sizes.sent.values())))
    check_size("its results and scratch", sum(map(aligned, sizes.filled.values())))


def flatten(dispatch: Dispatch, values: Sequence[int]) -> tuple[Design, Packing[Store]]:
    """Return the design that the NPU would get if none of these stores had a place there yet."""
    packing = pack(*store_sizes([dispatch]))
    places = [(packing.places[v.store][0], packing.places[v.store][1] + v.offset) for v in dispatch.views]
    operations = relocated(bind(dispatch.design, values).sequence.steps, places)
    sequence = RuntimeSequence(tuple(packing.sizes), tuple(operations))
    return _interned(dispatch.design.image, sequence), packing


@lru_cache(maxsize=16)
def _interned(image: Image, sequence: RuntimeSequence) -> Design:
    """Make equal designs one object, since they are compared, checked and prepared by identity."""
    return _designs.setdefault((image, sequence), Design(image, sequence))

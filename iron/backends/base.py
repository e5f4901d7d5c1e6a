"""What a back end is."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from iron.backends.buffers import HostBuffer, Resident, Variable, check_buffers
from iron.backends.schedule import Cores, Role, Schedule, Store, View
from iron.dataflow import Design, Image, check
from iron.dataflow.query import known, transfers

__all__ = ["Backend", "Executable", "HostBuffer", "Resident"]  # released pickles look for Resident here

# Takes a buffer for each argument of its schedule, and the run-time parameters. Threads may share it.
Executable = Callable[[Sequence[HostBuffer], Sequence[int]], None]


class Backend(ABC):
    name: str
    dispatches = True  # does it take a schedule's steps joined into dispatches, as the NPU does?

    def __init__(self) -> None:
        self._alone: WeakKeyDictionary[Design, dict[tuple[type, ...], Executable]] = WeakKeyDictionary()

    @abstractmethod
    def compile(self, design: Design) -> None:
        """Check the design and build all that running it will need."""

    @abstractmethod
    def prepare(self, schedule: Schedule) -> Executable:
        """Compiles if need be."""

    def run(self, design: Design, buffers: Sequence[HostBuffer]) -> None:
        """One dispatch, compiling first if need be. Safe to call from several threads.

        There is one C-contiguous buffer, of any dtype and alignment, for each argument of the runtime
        sequence. It may be shorter than the argument: the rest is padding, which reads as zeros and is
        dropped when written.
        """
        check(design)
        check_buffers(design, buffers)
        ready, kinds = self._alone.setdefault(design, {}), tuple(map(type, buffers))
        if kinds not in ready:
            stores = tuple(_store(design, i, buffer) for i, buffer in enumerate(buffers))
            ready[kinds] = self.prepare(Schedule(stores, (Cores(design, tuple(map(View.of, stores))),)))
        ready[kinds](buffers, ())

    def certify(self, image: Image, trial: Callable[[], None]) -> None:  # noqa: B027
        """Make sure that `image` computes correctly here. `trial` runs it and raises if it does not.

        Only a back end with an untrusted compiler has anything to do.
        """


def _store(design: Design, argument: int, buffer: HostBuffer) -> Store:
    nbytes, reached = known(design.sequence.arguments[argument]), 0
    if isinstance(buffer, Resident | Variable):
        return Store(Role.CONSTANT if isinstance(buffer, Resident) else Role.STATE, nbytes)
    own = [transfer for transfer in transfers(design.sequence) if transfer.argument == argument]
    for start, length in sorted((known(t.offset), known(t.length)) for t in own):
        reached = max(reached, start + length) if start <= reached else reached
    is_overwritten = reached >= nbytes and all(transfer.is_output for transfer in own)
    return Store(Role.OUTPUT if is_overwritten else Role.INPUT, nbytes)

"""The ladder: for each fault of the toolchain or the NPU, the least that can be given up to get past it.

docs/npu.md has the rungs. iron/program/retry.py reports the faults, and links its plan again after each.
"""

import math
import re
import threading
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from iron.backends import cache
from iron.backends.npu import DispatchError, MissingBuildError, remembered
from iron.backends.npu.build import KernelError, LayoutError, can_build
from iron.backends.npu.concessions import (
    BuildMode,
    Concession,
    Concessions,
    Cut,
    Rung,
    core_ids,
    digest,
    image_id,
    kernel_id,
    unit_names,
)
from iron.backends.npu.footprints import PROGRAM_BYTES, CoreSizeError, LinkedCore
from iron.backends.npu.probe import EncodingError
from iron.dataflow import Image, KernelSource, kernel_sources
from iron.errors import BuildError, CacheError, IronWarning

FIRST_PAUSE = 60.0  # A fault that may pass is tried again after so many seconds, and then ever more seldom.

_LONGEST_PAUSE = 3600.0
_MODES = {BuildMode.OTHER_FLAGS: "with other flags", BuildMode.PLAIN: "in its plain version"}
_CUTS = {Cut.LAYER: "a dispatch for each layer", Cut.STEP: "a dispatch for each step"}
_COMMAND = re.compile(r"^Command: .*\n(?=Full log)", re.MULTILINE)
_LISTED = 4  # A warning names so many concessions.
_collector: ContextVar[Concessions | None] = ContextVar("collector", default=None)


class Suspect(NamedTuple):
    """The kernels of an image that are likeliest to have caused a fault on the device."""

    kernels: Sequence[KernelSource]
    image: Image
    fault: Exception


class Ladder:
    """The concessions of this process for one target.

    Each method takes the concessions under which the fault happened. So threads that meet the same fault make
    the same concession, and it needs no lock.
    """

    def __init__(self, target: str) -> None:
        self._target = target
        self._entries: dict[Concession, Path | None] = dict(remembered.recall(target))
        self._made = _latest(self._entries)
        self._passing: frozenset[Concession] = frozenset()  # These end at `_expiry`, and are not remembered.
        self._expiry = math.inf
        self._pause = FIRST_PAUSE
        self._warned = [threading.Lock() for _ in range(3)]  # Each is taken once, for a degree of loss.

    def concessions(self) -> Concessions:
        collector = _collector.get()
        return Concessions(self._made) if collector is None else collector

    @contextmanager
    def collecting(self, concessions: Concessions) -> Iterator[None]:
        """Within this, all plans are linked under one object, which so notes all that they give up."""
        token = _collector.set(concessions)
        try:
            yield
        finally:
            _collector.reset(token)

    def end_pause(self) -> None:
        if self._expiry <= time.monotonic():
            self.withdraw_passing()
            self._pause = min(2 * self._pause, _LONGEST_PAUSE)

    def is_current(self, concessions: Concessions) -> bool:
        return concessions.made is self._made and (not self._passing or time.monotonic() < self._expiry)

    @property
    def has_left(self) -> bool:
        return any(each.rung is Rung.LEAVE for each in self._made)

    # Faults.

    def after_builds(self, faults: dict[Image, BuildError], under: Concessions) -> None:
        for image, fault in faults.items():
            match fault:
                case KernelError():
                    made = [_recompiled(source, error, under) for source, error in fault.kernels.items()]
                    self._concede(made, lasting=True)
                case CoreSizeError():
                    made = [each for core in fault.cores for each in _shrunk(core, under)]
                    self._concede(made, lasting=True)
                case LayoutError():
                    self._simplify(image, fault, under)
                case MissingBuildError():
                    what = f"the image {image.name} is missing"
                    self._concede([Concession.to(fault, Rung.MISSING, image_id(image), what)], lasting=False)
                case _:
                    self.leave(fault, lasting=isinstance(fault, EncodingError))

    def _simplify(self, image: Image, fault: BuildError, under: Concessions) -> None:
        """Put fewer units in the image. A unit that fails alone may not link, so its kernels change next."""
        if len(unit_names(image.name)) > 1:
            apart = Concession.to(fault, Rung.APART, image.name, f"the image {image.name} is split")
            return self._concede([apart], lasting=True)
        sources = kernel_sources(image)
        if unrolled := [source for source in sources if under.mode(source) is not BuildMode.PLAIN]:
            made = [_compiled(source, BuildMode.PLAIN, fault, Rung.RECOMPILE) for source in unrolled]
            return self._concede(made, lasting=True)
        # The plain versions did not help, and the unit may well be laid out at its other sizes.
        kernels = set(map(kernel_id, sources))
        lifted = [each for each in under.of(Rung.RECOMPILE) if each.subject in kernels]
        cores = set(map(core_ids, image.workers))
        self._concede([_not_all(each, fault, image, len(image.workers)) for each in cores], True, lifted)

    def cut(self, image: Image, cut: Cut, fault: Exception, lasting: bool) -> None:
        what = f"{image.name} takes {_CUTS[cut]}"
        self._concede([Concession.to(fault, Rung.CUT, image.name, what, cut)], lasting)

    def blame(self, suspect: Suspect, under: Concessions, lasting: bool) -> None:
        """Compile its kernels in the next way that can be had. After the last, give them up."""
        fault, modes = suspect.fault, under.modes(suspect.image)
        # Now that the fault has a name, dispatches may be whole again.
        lifted = [each for each in under.of(Rung.CUT) if each.subject == suspect.image.name]
        for mode in (BuildMode.OTHER_FLAGS, BuildMode.PLAIN):
            raised = {source: mode for source in suspect.kernels if modes.get(source, 0) < mode}
            if raised and can_build(suspect.image, modes | raised):
                made = [_compiled(source, mode, fault, Rung.MISCOMPILE) for source in raised]
                return self._concede(made, lasting, lifted)
        kernels = set(map(kernel_id, suspect.kernels))
        lifted += [each for each in under.of(Rung.MISCOMPILE) if each.subject in kernels]  # None helped.
        made = [Concession.to(fault, Rung.DISTRUST, kernel_id(s), _unused(s)) for s in suspect.kernels]
        self._concede(made, lasting, lifted)

    def leave(self, fault: Exception, lasting: bool = False) -> None:
        self.withdraw_passing()
        self._concede([Concession.to(fault, Rung.LEAVE, "", "everything runs on cpu")], lasting)

    # The end of a climb.

    def end_climb(self, start: Concessions, works: bool) -> None:
        """If the NPU `works` again, then what was conceded to failed dispatches was needed, and is kept."""
        new = self._passing.difference(start.made)
        if works and (
            needed := [
                each for each in new if each.error == DispatchError.__name__ and each.rung is not Rung.LEAVE
            ]
        ):
            self._concede(needed, lasting=True)
        if new & self._passing:
            self._expiry = time.monotonic() + self._pause

    def withdraw_passing(self) -> None:
        self._concede([], lasting=False, lifted=self._passing)

    def report(
        self, under: Concessions, retried: Exception | None = None, unmeasured: Sequence[str] = ()
    ) -> None:
        """Warn of what a plan has given up. Only a greater loss than the last brings a further warning."""
        reasons = list(dict.fromkeys([*under.moved.values(), *under.applied]))
        if departure := next((each for each in reasons if each.rung is Rung.LEAVE), None):
            degree, message = 2, f"running on cpu, since {departure.why}"
        elif reasons:
            degree = 2 if under.moved else 1
            losses = [f"running {', '.join(under.moved)} on cpu"] if under.moved else []
            message = f"{_listed([*losses, *(each.what for each in under.applied)])}, since {reasons[0].why}"
        elif retried:
            degree, message = 0, f"a dispatch was run again, and nothing was given up, after this: {retried}"
        elif unmeasured:
            degree, message = 0, f"Peano recorded no frames for {unmeasured[0]}, so its stack is unchecked."
        else:
            return
        message = _COMMAND.sub("", message)  # The log that it names has the command.
        if any(self._entries.get(each) for each in reasons):
            message += "\n`iron doctor` lists what has been given up, and `iron doctor --forget` tries again."
        elif reasons:
            message += "\nThis is not remembered, and is tried again after a pause."
        are_new = [lock.acquire(blocking=False) for lock in self._warned[: degree + 1]]
        if are_new[-1]:
            warnings.warn(message, IronWarning, stacklevel=2)

    def _concede(self, made: Iterable[Concession], lasting: bool, lifted: Iterable[Concession] = ()) -> None:
        made = list(made)
        gone = {(each.rung, each.subject) for each in lifted}
        kept = [each for each in self._made if (each.rung, each.subject) not in gone]
        for each in [each for each in self._entries if (each.rung, each.subject) in gone]:
            if each not in self._passing and (folder := self._entries.pop(each, None)):
                with suppress(CacheError):
                    cache.discard(folder)
        if lasting:
            self._entries |= {each: remembered.remember(each, self._target) for each in made}
        elif made:
            self._expiry = time.monotonic() + self._pause
        if (latest := _latest([*kept, *made])) != self._made:
            self._made = latest
        passing = self._passing.difference(made) if lasting else self._passing.union(made)
        self._passing = passing.intersection(self._made)
        if not self._passing:
            self._expiry = math.inf


def _latest(made: Iterable[Concession]) -> tuple[Concession, ...]:
    """Keep only the highest level of each subject."""
    by_level = sorted(made, key=lambda each: each.level)
    return tuple({(each.rung, each.subject): each for each in by_level}.values())


def _listed(losses: Sequence[str]) -> str:
    losses = list(dict.fromkeys(losses))
    more = [f"and {len(losses) - _LISTED} more"] if len(losses) > _LISTED else []
    return "; ".join([*losses[:_LISTED], *more])


def _compiled(source: KernelSource, mode: BuildMode, fault: Exception, rung: Rung) -> Concession:
    what = f"{source.path.name} is compiled {_MODES[mode]}"
    return Concession.to(fault, rung, kernel_id(source), what, mode)


def _crowded(sizes: dict[str, int], room: int, fault: Exception, what: str, cores: int = 0) -> Concession:
    listed = tuple(sorted(sizes.items()))
    concession = Concession.to(fault, Rung.CROWDED, digest(listed, room, cores), what)
    return replace(concession, sizes=listed, room=room, cores=cores)


def _unused(source: KernelSource) -> str:
    return f"{source.path.name} is not used on the NPU"


def _banned(source: KernelSource, fault: Exception) -> Concession:
    return _crowded({kernel_id(source): 1}, 0, fault, _unused(source))


def _not_all(kernels: frozenset[str], fault: Exception, image: Image, cores: int = 0) -> Concession:
    what = f"a core of {image.name} holds fewer kernels"
    return _crowded(dict.fromkeys(kernels, 1), len(kernels) - 1, fault, what, cores)


def _recompiled(source: KernelSource, fault: BuildError, under: Concessions) -> Concession:
    if (mode := under.mode(source)) is BuildMode.PLAIN:
        return _banned(source, fault)
    return _compiled(source, BuildMode(mode + 1), fault, Rung.RECOMPILE)


def _shrunk(core: LinkedCore, under: Concessions) -> Iterator[Concession]:
    """Unroll less, in the kernels that are most to blame. Once all are plain, split the unit."""
    fault = BuildError(core.excess())
    if core.program <= PROGRAM_BYTES:  # The stack is too deep.
        culprits = [core.deepest] if core.deepest else list(core.code)
        unrolled = [source for source in culprits if under.mode(source) is not BuildMode.PLAIN]
        yield from (_compiled(source, BuildMode.PLAIN, fault, Rung.RECOMPILE) for source in unrolled)
        if not unrolled:
            yield (
                _banned(core.deepest, fault)
                if core.deepest
                else _not_all(core_ids(core.worker), fault, core.image)
            )
        return
    unrolled = [source for source in core.code if under.mode(source) is not BuildMode.PLAIN]
    excess = core.program - PROGRAM_BYTES
    for source in sorted(unrolled, key=core.code.__getitem__, reverse=True):
        if excess > 0:
            yield _compiled(source, BuildMode.PLAIN, fault, Rung.RECOMPILE)
            excess -= core.code[source] // 2  # This is a guess. If it is too hopeful, the next build says so.
    if unrolled:
        return
    if not all(core.code.values()):
        yield _not_all(core_ids(core.worker), fault, core.image)
        return
    # Each kernel answers for its share of the loops and the helpers around it.
    total = sum(core.code.values())
    sizes = {kernel_id(source): -(-size * core.program // total) for source, size in core.code.items()}
    yield _crowded(sizes, PROGRAM_BYTES, fault, f"a core of {core.image.name} holds fewer kernels")

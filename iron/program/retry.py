"""Runs a plan on the NPU, and after each fault links it again, a rung further down the ladder.

iron/backends/npu/ladder.py chooses the rung. Under "auto" the last one is cpu, and under "npu" an error.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from iron.backends import get_backend, npu_backend
from iron.backends.base import Run
from iron.backends.buffers import HostBuffer, Store, View
from iron.backends.npu import DispatchError, RunError, WrongImageError
from iron.backends.npu.backend import ImagesError, NpuBackend
from iron.backends.npu.concessions import Concessions, Cut, Rung
from iron.backends.npu.run import NpuRun
from iron.backends.npu.runtime import release_device, require_device
from iron.program.blame import step_suspects
from iron.program.certify import SuspectsError, certify
from iron.program.dispatch import for_cpu
from iron.program.link import link
from iron.program.plan import Plan, with_derived
from iron.program.run import Executable, Replan
from iron.program.snapshots import Snapshot, overwritten_state
from iron.program.steps import CoreStep

_Result = TypeVar("_Result")


class Linked(NamedTuple):
    """A plan as it runs under some concessions."""

    plan: Plan
    executable: Executable
    backend: NpuBackend
    digest: Callable[[], str] | None = None  # This names the binaries and the instructions that the NPU gets.

    @property
    def is_on_npu(self) -> bool:
        return any(step.placement for step in self.plan.core_steps)


class WrongDispatchError(WrongImageError):
    """A whole dispatch disagrees with its own steps, run one by one."""

    def __init__(self, message: str, repeats: bool) -> None:
        super().__init__(message)
        self.repeats = repeats


class _NoRungError(Exception):
    """Only cpu is left, which the plan may not use. The argument is the fault that led here."""


class NpuExecutable:
    """It is called like an Executable, and like one keeps no steps. So a call that fails needs `replan`."""

    def __init__(self, plan: Plan) -> None:
        self.structure, self.results = plan.structure, plan.results
        self._ladder = npu_backend().ladder(plan.target)
        self.climb(plan, lambda linked: None)

    def __call__(
        self,
        buffers: list[HostBuffer],
        values: Sequence[int],
        into: list[np.ndarray] | None,
        replan: Replan,
    ) -> list[Any]:
        executable, concessions = self._current
        fault = None
        if self._ladder.is_current(concessions):
            try:
                return executable(buffers, values, into)
            except DispatchError as error:
                fault = error
        return self.climb(replan(), lambda linked: linked.executable(buffers, values, into), values, fault)

    def climb(
        self,
        plan: Plan,
        action: Callable[[Linked], _Result],
        values: Sequence[int] | None = None,
        fault: DispatchError | None = None,
    ) -> _Result:
        """Link the plan and act on it, until that succeeds. `fault` is one that has happened already."""
        climb = _Climb(plan, plan.values if values is None else with_derived(plan.derived, values))
        if fault:
            climb.after(fault, self._ladder.concessions(), None)
        while True:
            under, linked = self._ladder.concessions(), None
            try:
                linked = climb.link(under)
                result = action(linked)
                break
            except _NoRungError as error:
                raise error.args[0] from None
            except (DispatchError, ImagesError, SuspectsError, WrongDispatchError) as error:
                climb.after(error, under, linked)
        self._current = linked.executable, under
        self.digest = linked.digest
        self.has_left_npu = bool(under.moved or under.applied) and not linked.is_on_npu
        climb.finish(linked)
        return result


class _Climb:
    """The faults of one call, or of linking one plan."""

    def __init__(self, plan: Plan, values: Sequence[int]) -> None:
        self._plan, self._values = plan, values
        self._may_use_cpu = plan.backend == "auto"
        self._ladder = npu_backend().ladder(plan.target)
        self._ladder.end_pause()
        self._start = self._ladder.concessions()
        self._retried: Exception | None = None
        self._unmeasured: list[str] = []

    def link(self, under: Concessions) -> Linked:
        backend = npu_backend().under(under)
        if self._may_use_cpu and (departure := under.find(Rung.LEAVE)):
            under.applied[departure] = None
            return self._on_cpu(backend)
        require_device(self._plan.target)
        plan = link(self._plan, under)
        if under.moved and not self._may_use_cpu:
            self._ladder.withdraw_passing()
            raise _NoRungError(next(iter(under.moved.values())).fault())
        images = list(dict.fromkeys(step.placement.image for step in plan.core_steps if step.placement))
        if under.moved and not images:
            return self._on_cpu(backend)
        backend.build_images(images)
        certify(plan, backend)
        self._unmeasured = [image.name for image in images if not backend.has_measured_stacks(image)]
        executable = _UndoingExecutable(plan, backend)
        return Linked(plan, executable, backend, executable.digest)

    def after(self, fault: Exception, under: Concessions, linked: Linked | None) -> None:
        """Concede something, or raise if there is nothing left that this plan may give up."""
        ladder = self._ladder
        is_run = isinstance(fault, RunError) or (isinstance(fault, SuspectsError) and fault.from_runs)
        if is_run and require_device(None).seems_dead:
            return self._leave(fault.suspects[0].fault if isinstance(fault, SuspectsError) else fault)
        if is_run and not self._retried:  # A fault that does not repeat costs nothing.
            self._retried = fault
            return
        if isinstance(fault, ImagesError):
            if (fatal := fault.fatal()) and not self._may_use_cpu:
                raise fatal
            ladder.after_builds(fault.faults, under)
        elif isinstance(fault, SuspectsError):
            for suspect in fault.suspects:
                ladder.blame(suspect, under, lasting=not isinstance(suspect.fault, RunError))
        elif isinstance(fault, RunError) and linked and fault.dispatch is not None:
            self._after_run(fault, linked.plan.ranges[fault.dispatch], under, linked.plan)
        elif isinstance(fault, WrongDispatchError) and linked:
            for image in {step.placement.image for step in linked.plan.core_steps if step.placement}:
                ladder.cut(image, Cut(min(under.cut(image) + 1, Cut.STEP)), fault, fault.repeats)
        if ladder.is_current(under):  # Nothing less would do.
            self._leave(fault)

    def finish(self, linked: Linked) -> None:
        works = linked.is_on_npu and require_device(None).is_working
        self._ladder.end_climb(self._start, works)
        self._ladder.report(linked.backend.concessions, self._retried, self._unmeasured)

    def _after_run(self, fault: RunError, indices: range, under: Concessions, plan: Plan) -> None:
        step = plan.steps[indices[0]]
        assert isinstance(step, CoreStep) and step.placement is not None
        image = step.placement.image
        if len(indices) > 1:
            return self._ladder.cut(image, Cut(under.cut(image) + 1), fault, lasting=False)
        named = RunError(f"at step {indices[0] + 1} of {len(plan.steps)}, {step.label}, {fault}")
        for suspect in step_suspects(plan, {indices[0]: named}, self._values):
            self._ladder.blame(suspect, under, lasting=False)

    def _leave(self, fault: Exception) -> None:
        if not self._may_use_cpu:
            self._ladder.withdraw_passing()
            raise fault
        self._ladder.leave(fault)
        release_device()

    def _on_cpu(self, backend: NpuBackend) -> Linked:
        plan = for_cpu(self._plan)
        return Linked(plan, Executable(plan, get_backend("cpu")), backend)


class _UndoingExecutable(Executable):
    """If a call fails, it puts back what the call had read and overwritten, so that it can be run again."""

    def __init__(self, plan: Plan, backend: NpuBackend) -> None:
        super().__init__(plan, backend)
        assert isinstance(self._run, NpuRun)
        self.digest = self._run.digest
        if views := overwritten_state(plan):
            self._run = partial(_run_or_undo, self._run, views, plan.input_stores)


def _run_or_undo(
    run: Run, views: list[View], stores: list[Store], buffers: Sequence[HostBuffer], values: Sequence[int]
) -> None:
    before = Snapshot(views, stores, buffers, values)
    try:
        run(buffers, values)
    except DispatchError:
        before.restore()
        raise

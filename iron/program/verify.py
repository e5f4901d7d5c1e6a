"""Checks a call at its own size: the NPU's results against cpu's. Trials are too small to show every fault.

The two round differently, and a near tie can then take them far apart. So a mismatch only starts a closer
look, in which both run each step on the same inputs.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, cast

import numpy as np

from iron.backends import get_backend
from iron.backends.buffers import BYTE, HostBuffer, Role, Store, View
from iron.backends.npu import RunError, WrongImageError, verdicts
from iron.backends.npu.runtime import require_device
from iron.backends.parallel import reporter
from iron.dataflow import Design
from iron.program.array import Array
from iron.program.blame import step_suspects
from iron.program.certify import SuspectsError
from iron.program.dispatch import for_cpu, join_steps
from iron.program.fallback import CpuStep, values_view
from iron.program.link import arrange
from iron.program.lower import lower, write_designs
from iron.program.plan import Plan, with_derived
from iron.program.retry import Linked, NpuExecutable, WrongDispatchError
from iron.program.run import Executable
from iron.program.snapshots import Snapshot, written_state
from iron.program.steps import AnyTask, CoreStep, HostStep, Step

# Each limits the distance between two arrays, as `distance` measures it.
WHOLE_LIMIT = 2.0**-6  # Beyond this, cpu's call and the NPU's get the closer look.
STEP_LIMIT = 2.0**-5  # Two results that are both within their operator's bound are closer than this.
SAME_LIMIT = 2.0**-8  # The same kernels on the same inputs give the same bits, but for padding.


def verify(executable: NpuExecutable, plan: Plan, buffers: list[HostBuffer], values: Sequence[int]) -> bool:
    """Climb down until the call of an optimized plan passes. Return whether anything had to run."""
    if executable.digest and verdicts.has_passed(_key(executable.digest)):
        return False
    executable.climb(plan, partial(_check, plan, buffers, values), values)
    return True


def _key(digest: Callable[[], str]) -> tuple[object, ...]:
    return digest(), require_device(None).fingerprint


def _check(plan: Plan, buffers: list[HostBuffer], values: Sequence[int], linked: Linked) -> None:
    if not linked.digest:  # All of it runs on cpu.
        return
    report = reporter("Checking the NPU against cpu")
    report(0, 1)
    call = RepeatedCall(plan, buffers, values)
    whole = call.outcome(linked.executable)
    on_cpu = call.outcome(Executable(for_cpu(plan), get_backend("cpu")))
    if _furthest(whole, on_cpu) > WHOLE_LIMIT:
        _look_closer(plan, linked, call, whole)
    verdicts.record_pass("a whole program", _key(linked.digest))
    report(1, 1)


def distance(actual: np.ndarray, expected: np.ndarray) -> float:
    """Find the largest error of a row in the 2-norm, relative to that row, or to a typical one if larger."""
    if not expected.size:
        return 0.0
    with np.errstate(invalid="ignore"):  # Junk may be a signalling NaN.
        a, b = (np.atleast_2d(each).astype(np.float64) for each in (actual, expected))
    finite = np.isfinite(a) & np.isfinite(b)
    if not np.array_equal(a[~finite], b[~finite], equal_nan=True):
        return np.inf
    a, b = np.where(finite, a, 0), np.where(finite, b, 0)
    errors, norms = np.linalg.norm(a - b, axis=-1), np.linalg.norm(b, axis=-1)
    least = max(np.sqrt(np.mean(norms**2)), np.finfo(np.float32).tiny)
    return float((errors / np.maximum(norms, least)).max())


def _by(apart: float) -> str:
    return f"by {apart:.0%}" if np.isfinite(apart) else "in what is not finite"


def _furthest(actual: list[np.ndarray], expected: list[np.ndarray]) -> float:
    return max(map(distance, actual, expected), default=0.0)


class RepeatedCall:
    """One call, which can be made many times, since each leaves the Arrays as it found them."""

    def __init__(self, plan: Plan, buffers: list[HostBuffer], values: Sequence[int]) -> None:
        self._buffers, self._values = buffers, values
        self.all_values = with_derived(plan.derived, values)
        self._state = written_state(plan), plan.input_stores, buffers, self.all_values

    def outcome(self, executable: Executable) -> list[np.ndarray]:
        """Return its results, and all that it writes in Arrays."""
        before = Snapshot(*self._state)
        try:
            results = executable(self._buffers, self._values)
            arrays = [np.array(each) for each in results if isinstance(each, Array | np.ndarray)]
            return [*arrays, *Snapshot(*self._state).arrays]
        finally:
            before.restore()


def _look_closer(plan: Plan, linked: Linked, call: RepeatedCall, whole: list[np.ndarray]) -> None:
    placed = arrange(plan, linked.backend.concessions)
    paired, twins = _with_twins(placed)
    executable = Executable(join_steps(lower(paired)), linked.backend)
    by_steps = _by_steps(call, executable)
    if wrong := [twin for twin in twins if twin.distance > STEP_LIMIT]:
        by_steps = _by_steps(call, executable)  # Only a fault that repeats is an operator's.
        wrong = [twin for twin in wrong if twin.distance > STEP_LIMIT]
    if wrong:
        faults: dict[int, Exception] = {twin.index: twin.fault(len(placed.steps)) for twin in wrong[::-1]}
        raise SuspectsError(step_suspects(write_designs(placed), faults, call.all_values))
    if (apart := _furthest(whole, by_steps)) > SAME_LIMIT:
        raise WrongDispatchError(
            f"a program's results on the NPU differ {_by(apart)} from those of its steps, run one by one",
            repeats=_furthest(call.outcome(linked.executable), by_steps) > SAME_LIMIT,
        )


def _by_steps(call: RepeatedCall, executable: Executable) -> list[np.ndarray]:
    try:
        return call.outcome(executable)
    except RunError as error:
        error.dispatch = None  # It is none of the dispatches that the ladder could shorten.
        raise


@dataclass(frozen=True, eq=False)
class _AsPlaced:
    """Stands for a task on cpu with the NPU's own design, since its size may decide a result's layout."""

    step: CoreStep

    def host_design(self) -> Design:
        return self.step.task.design(self.step.task.unit, self.step.grid)


class _Twin:
    """A step of the host that repeats the step before it on cpu, and compares their numbers."""

    def __init__(self, index: int, step: CoreStep, plan: Plan, exact_inputs: bool) -> None:
        self.__name__ = self._label = step.label
        self.index, self.distance = index, 0.0
        self._on_cpu = CpuStep(replace(step, task=cast("AnyTask", _AsPlaced(step))), plan)
        self._inputs = len(step.inputs)
        self._is_packed = [view.dtype == BYTE for view in step.outputs]
        self._exact_inputs = exact_inputs

    def __call__(self, parameters: np.ndarray, *arrays: Any) -> None:
        """It is given the inputs, the NPU's outputs, and then where to put its own packed outputs."""
        inputs, rest = arrays[: self._inputs], arrays[self._inputs :]
        theirs, packed = rest[: len(self._is_packed)], iter(rest[len(self._is_packed) :])
        pairs = list(zip(theirs, self._is_packed, strict=True))
        ours = [next(packed) if is_packed else array.copy() for array, is_packed in pairs]
        self._on_cpu(parameters, *inputs, *ours)
        self.distance = 0.0
        for (array, is_packed), own in zip(pairs, ours, strict=True):
            # Indices may rightly differ after a near tie, unless the inputs were the very same.
            if not is_packed and (array.dtype != np.int32 or self._exact_inputs):
                self.distance = max(self.distance, distance(array, own))

    def fault(self, steps: int) -> WrongImageError:
        return WrongImageError(
            f"step {self.index + 1} of {steps}, {self._label}, differs {_by(self.distance)} between "
            "the NPU and cpu, on the same inputs"
        )


def _with_twins(plan: Plan) -> tuple[Plan, list[_Twin]]:
    """Follow each step of the cores by its twin.

    Packed bytes, such as quantized activations, cannot be compared as numbers. So cpu keeps its own in a
    shadow, and they are judged by the results of the steps that read them.
    """
    plan = plan.with_steps(plan.steps)
    values = values_view(plan)
    writes = [(step, view) for step in plan.steps for view in step.outputs]
    plain = {view.store for step, view in writes if isinstance(step, HostStep) or view.dtype != BYTE}
    packed = {view.store for _, view in writes if view.store.role is Role.SCRATCH} - plain
    shadows = {store: Store(Role.SCRATCH, store.nbytes) for store in packed}

    def shadow(view: View) -> View:
        return replace(view, store=shadows.get(view.store) or Store(Role.SCRATCH, view.store.nbytes))

    steps: list[Step] = []
    twins = []
    for index, step in enumerate(plan.steps):
        steps.append(step)
        if isinstance(step, CoreStep):
            inputs = [shadow(view) if view.store in packed else view for view in step.inputs]
            outputs = tuple(shadow(view) for view in step.outputs if view.dtype == BYTE)
            twins.append(_Twin(index, step, plan, packed.isdisjoint(view.store for view in step.inputs)))
            steps.append(HostStep(twins[-1], (values, *inputs, *step.outputs), outputs))
    return plan.with_steps(steps), twins

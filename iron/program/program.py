"""Programs: a function, and its plans by shape."""

import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from iron.backends import HostBuffer, backend_name, check_target
from iron.backends.npu import MissingBuildError
from iron.dataflow import Design
from iron.errors import IronError, IronTypeError, IronValueError
from iron.program.array import Array
from iron.program.clock import clock_stopped
from iron.program.compile import PlanCache, all_npu_designs, build, mlir_texts, npu_designs
from iron.program.constants import FirstConstants
from iron.program.cost import Cost, cost_of
from iron.program.measure import MeasuredStep, measure
from iron.program.optimize import optimize
from iron.program.parameters import Pin, Scrutiny, librarys_turn, pinned, refuse_type_tests
from iron.program.place import SharedImages
from iron.program.plan import Plan, check_guards, current_plan, with_derived
from iron.program.retry import NpuExecutable
from iron.program.run import Executable
from iron.program.trace import (
    Arguments,
    as_leaf,
    flatten,
    leaf_names,
    run_on_default,
    split,
    trace,
    unflatten,
)
from iron.program.verify import verify
from iron.tensors import is_torch, to_torch

MAX_PLANS = 64


class _ProgramCall(NamedTuple):
    structure: Any  # This nests the leaves as (positional arguments, keywords).
    arguments: Arguments
    tensor_kind: type | None  # It is torch.Tensor, if the results are tensors.

    @property
    def signature(self) -> Hashable:
        return self.structure, self.arguments.signature, self.tensor_kind


class _Memory:
    """All that a program keeps from call to call."""

    def __init__(self) -> None:
        self.cache = PlanCache(MAX_PLANS)
        self.constants = FirstConstants()
        self.pins: frozenset[Pin] = frozenset()  # The function has looked at these of its arguments.

    def key(self, call: _ProgramCall) -> Hashable:
        if not self.pins:
            return call.signature
        leaves = call.arguments.leaves
        return call.signature, frozenset((pin, pin.sees(leaves)) for pin in self.pins)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a deep copy starts empty."""
        return _Memory, ()


class Program:
    """Traces `function` on the first call with each set of shapes, and then runs its operators as one.

    Arguments are NumPy arrays, torch tensors, Arrays, ints and floats, alone or in tuples, lists and dicts.
    Numbers may change from call to call within one plan. Any other value must be hashable, and gets a plan of
    its own. NumPy arrays that the function closes over are constants; Arrays are state, which it may write.

    It runs where its operators do. `backend` and `target` are for one that has only arithmetic.
    """

    images: SharedImages | None = None  # Programs that earlier releases pickled have none.

    def __init__(
        self,
        function: Callable[..., Any],
        *,
        backend: str | None = None,
        target: str | None = None,
        images: SharedImages | None = None,
    ) -> None:
        if not callable(function):
            raise IronTypeError(f"a Program is made of a function, but got {type(function).__name__}")
        check_target(target)
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self.backend = None if backend is None else backend_name(backend)
        self.target, self.images = target, images
        self._memory = _Memory()
        self._methods: dict[int, _Memory] = {}  # As a method, it has a memory for each instance, by its id.

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Results are Arrays if an input is one, else torch tensors if an input is one, else NumPy arrays."""
        if plan := current_plan():
            return self._inline(plan, inputs, keywords)
        call = _parse(inputs, keywords)
        executable = self._look_up(self._memory.cache.executables, call) or self._compile(call)
        results = executable(call.arguments.buffers, call.arguments.values, None, partial(self._plan, call))
        if call.tensor_kind:
            results = [to_torch(each) if isinstance(each, np.ndarray) else each for each in results]
        return unflatten(executable.structure, iter(results))

    def verify(self, *inputs: Any, **keywords: Any) -> bool:
        """On the NPU, compare this call with cpu, and give up what is at fault. It changes no Array.

        That is done once for each device and shape. Return whether it was done now.
        """
        on_npu = self._on_npu(inputs, keywords)
        return on_npu is not None and verify(*on_npu)

    def measure(self, *inputs: Any, **keywords: Any) -> list[MeasuredStep]:
        """Time each step of this call on the NPU, beside its modelled time. It changes no Array."""
        if (on_npu := self._on_npu(inputs, keywords)) is None:
            raise IronValueError("only a program on npu can be measured so; on cpu, use a Profile")
        return measure(*on_npu)

    @property
    def has_left_npu(self) -> bool:
        """Say whether faults have moved all of its latest plan from the NPU to cpu."""
        return self._memory.cache.has_left_npu

    def cost(self, *inputs: Any, **keywords: Any) -> Cost:
        """Model this call on the NPU of the operators' target, whatever their back end."""
        return cost_of(*self._checked_plan(inputs, keywords))

    def mlir(self, *inputs: Any, **keywords: Any) -> list[str]:
        """Return a text for each image."""
        return mlir_texts(*self._checked_plan(inputs, keywords))

    def compile(self, *inputs: Any, **keywords: Any) -> None:
        """Build all that this call needs, without running it. It needs no NPU."""
        build(*self._checked_plan(inputs, keywords))

    def designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Return the dispatches that this call would make on the NPU, in order."""
        return npu_designs(*self._checked_plan(inputs, keywords))

    def all_designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Return the dispatches of its first-run trials too. Their images are all that a bundle needs."""
        return all_npu_designs(*self._checked_plan(inputs, keywords))

    def plan(self, *inputs: Any, **keywords: Any) -> Plan:
        """Return the plan of this call, traced and optimized."""
        return self._plan(_parse(inputs, keywords))

    def clear(self) -> None:
        """Forget all plans, so that the next call takes what the function closes over as it then is."""
        vars(self._memory).update(vars(_Memory()))

    def __get__(self, instance: Any, owner: type | None = None) -> "Program":
        """As a method, it is a program of its own for each instance."""
        if instance is None or not hasattr(self.function, "__get__"):
            return self
        if id(instance) not in self._methods:
            try:
                weakref.finalize(instance, self._methods.pop, id(instance), None)
            except TypeError:
                name = type(instance).__name__
                raise IronTypeError(
                    f"a Program can be a method of {name} only if its __slots__ include '__weakref__'"
                ) from None
            self._methods.setdefault(id(instance), _Memory())
        method = self.function.__get__(instance, owner)
        bound = object.__new__(type(self))
        vars(bound).update(
            vars(self), function=method, __wrapped__=method, _memory=self._methods[id(instance)]
        )
        return bound

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_methods": {}}

    def _look_up(self, kept: dict[Any, Any], call: _ProgramCall) -> Any:
        try:
            return kept.get(self._memory.key(call))
        except TypeError as error:
            raise IronTypeError(
                f"a program's arguments must be arrays, numbers, or hashable: {error}"
            ) from None

    def _on_npu(
        self, inputs: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[NpuExecutable, Plan, list[HostBuffer], Sequence[int]] | None:
        call = _parse(inputs, keywords)
        executable = self._look_up(self._memory.cache.executables, call) or self._compile(call)
        if not isinstance(executable, NpuExecutable):
            return None
        plan, _ = self._checked_plan(inputs, keywords)
        return executable, plan, call.arguments.buffers, call.arguments.values

    def _checked_plan(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Plan, Sequence[int]]:
        call = _parse(inputs, keywords)
        plan = self._plan(call)
        values = with_derived(plan.derived, call.arguments.values)
        check_guards(plan.guards, values)
        return plan, values

    def _plan(self, call: _ProgramCall) -> Plan:
        memory = self._memory
        if plan := self._look_up(memory.cache.plans, call):
            return plan
        plan, seen = self._trace(call)
        memory.constants.hold_to(seen.closed_over, _without_arrays(call), self._closed_over)
        memory.pins |= seen.pins
        if self.images:
            plan.companions = self.images.tasks
        return memory.cache.add_plan(memory.key(call), optimize(plan))

    def _closed_over(self, call: _ProgramCall) -> list[Any]:
        return self._trace(call)[1].closed_over

    def _trace(self, call: _ProgramCall) -> tuple[Plan, Scrutiny]:
        try:
            return self._trace_with(call, lambda placeholder: placeholder)
        except (TypeError, ValueError) as error:
            floats = [each for each in call.arguments.leaves if isinstance(each, float | np.floating)]
            if isinstance(error, IronError) or not floats:
                raise
        # Some code takes nothing but a real float. The plan then holds for these values alone.
        return self._trace_with(call, pinned)

    def _trace_with(self, call: _ProgramCall, shown: Callable[[Any], Any]) -> tuple[Plan, Scrutiny]:
        names = self._names(call)

        def function(plan: Plan, placeholders: list[Any]) -> Any:
            leaves = refuse_type_tests(self.function, names, [*map(shown, placeholders)])
            positional, named = unflatten(call.structure, iter(leaves))
            result = self.function(*positional, **named)
            if self.backend or self.target:
                run_on_default(plan, self.backend, self.target)
            return result

        input_kind = call.tensor_kind or np.ndarray
        seen = Scrutiny(input_kind, Array if call.arguments.has_arrays else input_kind)
        return trace(function, call.arguments, names, seen), seen

    def _compile(self, call: _ProgramCall) -> Executable | NpuExecutable:
        try:
            with clock_stopped():
                plan = self._plan(call)
                return self._memory.cache.add_executable(self._memory.key(call), plan)
        except MissingBuildError as error:
            raise MissingBuildError(
                f"{error}\nWhere the toolchain is, call the program's `.compile(...)` with the same shapes, "
                "and then run `iron cache export DIR`."
            ) from None

    def _names(self, call: _ProgramCall) -> list[str]:
        """Name each leaf of the arguments, for error messages."""
        parameters = inspect.signature(self.function).parameters.values()
        declared = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        _, parts = call.structure
        names: list[str] = []
        for _, (_, arguments) in parts:
            for key, structure in arguments:
                if isinstance(key, int):
                    key = declared[key] if key < len(declared) else f"argument {key}"
                names += leaf_names(structure, key)
        return names

    def _inline(self, plan: Plan, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Within another program, declare this one's steps to that one's plan."""
        given: list[Any] = []
        structure = flatten((inputs, keywords), given)
        with librarys_turn():
            leaves = [plan.given(as_leaf(each, "an argument")) for each in given]
        positional, named = unflatten(structure, iter(leaves))
        return self.function(*positional, **named)


def _parse(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> _ProgramCall:
    given: list[Any] = []
    structure = flatten((inputs, keywords), given)
    arguments = split([as_leaf(each, "an argument") for each in given], numbers_vary=True)
    tensors = () if arguments.has_arrays else filter(is_torch, given)
    return _ProgramCall(structure, arguments, next(map(type, tensors), None))


def _without_arrays(call: _ProgramCall) -> _ProgramCall:
    """Return a call that traces as this one does, but keeps none of its inputs alive."""
    leaves = [None if isinstance(each, np.ndarray | Array) else each for each in call.arguments.leaves]
    return call._replace(arguments=call.arguments._replace(buffers=[], leaves=leaves))

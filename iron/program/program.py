"""Programs: a function, and its plans by shape."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from iron.backends.npu import MissingBuildError
from iron.dataflow import Design
from iron.errors import IronTypeError
from iron.program.compile import PlanCache, all_npu_designs, build, mlir_texts, npu_designs
from iron.program.cost import Cost, cost_of
from iron.program.optimize import optimize
from iron.program.plan import Plan, check_guards, current_plan
from iron.program.run import Executable
from iron.program.trace import Arguments, as_leaf, flatten, leaf_names, split, trace, unflatten
from iron.tensors import is_torch, to_torch

MAX_PLANS = 64


class _ProgramCall(NamedTuple):
    structure: Any  # This nests the leaves as (positional arguments, keywords).
    arguments: Arguments
    gives_tensors: bool

    @property
    def key(self) -> Any:
        return self.structure, self.arguments.signature


class Program:
    """Traces `function` on the first call with each set of shapes, and then runs its operators as one.

    Arguments are NumPy arrays, torch tensors, Arrays and ints, alone or in tuples, lists and dicts. An int is
    a run-time parameter, which may bound a slice. Any other value must be hashable, and gets a plan of its
    own. NumPy arrays that the function closes over are constants; Arrays are state, which it may write.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise IronTypeError(f"a Program is made of a function, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._cache = PlanCache(MAX_PLANS)

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Results are Arrays if an input is one, else torch tensors if an input is one, else NumPy arrays."""
        if plan := current_plan():
            return self._inline(plan, inputs, keywords)
        call = _parse(inputs, keywords)
        executable = _look_up(self._cache.executables, call) or self._compile(call)
        results = executable(call.arguments.buffers, call.arguments.values)
        if call.gives_tensors:
            results = [to_torch(each) if isinstance(each, np.ndarray) else each for each in results]
        return unflatten(executable.structure, iter(results))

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

    def __get__(self, instance: Any, owner: type | None = None) -> "Program":
        """As a method, it is a program of its own for each instance."""
        if instance is None:
            return self
        bound = Program(self.function.__get__(instance))
        return vars(instance).setdefault(self.function.__name__, bound)

    def _checked_plan(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Plan, Sequence[int]]:
        call = _parse(inputs, keywords)
        plan = self._plan(call)
        check_guards(plan.guards, call.arguments.values)
        return plan, call.arguments.values

    def _plan(self, call: _ProgramCall) -> Plan:
        plan = _look_up(self._cache.plans, call)
        return plan or self._cache.add_plan(call.key, optimize(self._trace(call)))

    def _trace(self, call: _ProgramCall) -> Plan:
        def function(_: Plan, placeholders: list[Any]) -> Any:
            positional, named = unflatten(call.structure, iter(placeholders))
            return self.function(*positional, **named)

        return trace(function, call.arguments, self._names(call))

    def _compile(self, call: _ProgramCall) -> Executable:
        try:
            return self._cache.add_executable(call.key, self._plan(call))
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
        leaves = [as_leaf(each, "an argument") for each in given]
        arrays = [plan.constant(each) if type(each) is np.ndarray else each for each in leaves]
        positional, named = unflatten(structure, iter(arrays))
        return self.function(*positional, **named)


def _parse(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> _ProgramCall:
    given: list[Any] = []
    structure = flatten((inputs, keywords), given)
    arguments = split([as_leaf(each, "an argument") for each in given], ints_vary=True)
    return _ProgramCall(structure, arguments, not arguments.has_arrays and any(map(is_torch, given)))


def _look_up(kept: dict[Any, Any], call: _ProgramCall) -> Any:
    try:
        return kept.get(call.key)
    except TypeError as error:
        raise IronTypeError(f"a program's arguments must be arrays, ints, or hashable: {error}") from None

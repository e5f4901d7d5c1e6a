"""Many operator calls as one."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from iron.backends import get_backend
from iron.backends.npu import MissingBuildError
from iron.dataflow import Design
from iron.errors import IronTypeError
from iron.program import inspection, trees
from iron.program.arguments import Call, Parameter, leaf, split
from iron.program.array import Array, recording
from iron.program.cost import Cost
from iron.program.plan import Plan
from iron.program.recording import Recording
from iron.program.runner import Runner
from iron.program.trials import ready
from iron.tensors import is_torch, to_torch

MAX_RECORDINGS = 64  # of one program; the oldest goes first


class _Entry:
    def __init__(self, recorded: Recording) -> None:
        self.recording = recorded
        self.runner: Runner | None = None


class Program:
    """Records `function` on the first call with each set of shapes, and then runs its operators as one.

    Arguments are NumPy arrays, torch tensors, Arrays and ints, alone or in tuples, lists and dicts. An int is
    a run-time parameter, which may bound a slice. Any other value must be hashable, and gets a recording of
    its own. NumPy arrays that the function closes over are constants; Arrays are state, which it may write.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise IronTypeError(f"a Program is made of a function, but got {type(function).__name__}")
        functools.update_wrapper(self, function, updated=())
        self.function = function
        self._entries: dict[Hashable, _Entry] = {}

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        """Results are Arrays if an input is one, else torch tensors if an input is one, else NumPy arrays."""
        if plan := recording.get():
            return self._inline(plan, inputs, keywords)
        entry, (_, buffers, values, has_arrays), given = self._find(inputs, keywords)
        if (runner := entry.runner) is None:
            runner = entry.runner = self._ready(entry.recording)
        results = runner(buffers, values)
        if not has_arrays and any(map(is_torch, given)):
            results = [to_torch(each) if isinstance(each, np.ndarray) else each for each in results]
        return trees.unflatten(runner.structure, iter(results))

    def cost(self, *inputs: Any, **keywords: Any) -> Cost:
        """On the NPU of its operators' target, whatever their back end. Print it for a table of the steps."""
        return inspection.cost(*self._recorded(inputs, keywords))

    def mlir(self, *inputs: Any, **keywords: Any) -> list[str]:
        """A text for each image."""
        return inspection.mlir(*self._recorded(inputs, keywords))

    def compile(self, *inputs: Any, **keywords: Any) -> None:
        """Build all that this call needs, without running it. It needs no NPU."""
        inspection.build(*self._recorded(inputs, keywords))

    def designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """The dispatches that this call would make on the NPU, in order."""
        recorded, values = self._recorded(inputs, keywords)
        return recorded.designs(values)

    def all_designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Those too of its first-run trials: their images are all that a bundle needs."""
        return inspection.npu_designs(*self._recorded(inputs, keywords))

    def __get__(self, instance: Any, owner: type | None = None) -> "Program":
        """As a method, it is a program of its own for each instance."""
        if instance is None:
            return self
        bound = Program(self.function.__get__(instance))
        return vars(instance).setdefault(self.function.__name__, bound)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_entries": {}}

    def _recorded(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Recording, list[int]]:
        entry, (_, _, values, _), _ = self._find(inputs, keywords)
        entry.recording.guards.check(values)
        return entry.recording, values

    def _find(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[_Entry, Call, list[Any]]:
        given: list[Any] = []
        structure = trees.flatten((inputs, keywords), given)
        call = split([_argument(each, "an argument") for each in given])
        try:
            entry = self._entries.get(key := (structure, call[0]))
        except TypeError as error:
            raise IronTypeError(f"a program's arguments must be arrays, ints, or hashable: {error}") from None
        if entry is None:

            def record(_: Plan, leaves: list[Any]) -> Any:
                positional, named = trees.unflatten(structure, iter(leaves))
                return self.function(*positional, **named)

            leaves = [_argument(*each) for each in zip(given, self._names(inputs, keywords), strict=True)]
            entry = self._entries.setdefault(key, _Entry(Recording(record, leaves)))
            for old in list(self._entries)[:-MAX_RECORDINGS]:
                self._entries.pop(old, None)
        return entry, call, given

    def _names(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> list[str]:
        """Of the leaves."""
        parameters = inspect.signature(self.function).parameters.values()
        own = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        own += [f"argument {i}" for i in range(len(own), len(inputs))]
        names: list[str] = []
        for name, value in (*zip(own, inputs, strict=False), *keywords.items()):
            trees.flatten(value, [], names, name)
        return names

    def _inline(self, plan: Plan, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        given: list[Any] = []
        structure = trees.flatten((inputs, keywords), given)
        leaves = (leaf(each, "an argument") for each in given)
        arrays = (plan.constant(each) if isinstance(each, np.ndarray) else each for each in leaves)
        positional, named = trees.unflatten(structure, arrays)
        return self.function(*positional, **named)

    def _ready(self, recorded: Recording) -> Runner:
        try:
            return ready(recorded, get_backend(recorded.backend, recorded.target))
        except MissingBuildError as error:
            raise MissingBuildError(
                f"{error}\nWhere the toolchain is, call the program's `.compile(...)` with the same shapes, "
                "and then run `iron cache export DIR`."
            ) from None


def _argument(value: Any, name: str) -> Any:
    if isinstance(value, int | np.integer) and not isinstance(value, bool):
        return Parameter(name, int(value))
    return value if type(value) is Array else leaf(value, name)

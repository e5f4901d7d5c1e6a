"""The base class of all operators."""

import inspect
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from iron.backends import backend_name, default_target, get_builder, npu_backend
from iron.dataflow import COLUMNS, TARGETS, Design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer, one_of
from iron.operators.common import calls
from iron.operators.common.accuracy import Verdict, located, ulps
from iron.operators.common.arrays import as_tuple, like, plain
from iron.operators.common.trials import Trial, with_extremes
from iron.program import Array, Cost, Plan
from iron.program.compile import all_npu_designs, build, mlir_texts, npu_designs
from iron.program.cost import cost_of
from iron.program.parameters import pinned
from iron.tensors import as_numpy

_MAX_TILE = 1 << 17  # Even nibbles would fill a core's memory.


@dataclass(frozen=True)
class Case:
    """One way to use an operator: its constructor's options, and the keywords of its `example`."""

    label: str
    options: dict[str, Any] = field(default_factory=dict)
    variant: dict[str, Any] = field(default_factory=dict)


class Operator(ABC):
    """Declares its outputs and steps from the shapes of its inputs. Alone, it is a program of its own.

    `backend` is "auto", "npu", "cpu" or "sim", and `target` is "npu1" or "npu2". `num_aie_columns`,
    `num_channels` (cores a column) and `tile_size` (elements a kernel call) are chosen for you when left out.
    """

    name: ClassVar[str]
    cases: ClassVar[tuple[Case, ...]] = (Case("default"),)
    trial_shape: ClassVar[tuple[int, int]] = (64, 2048)
    # This is set where the kernels take other branches for huge, tiny, zero or non-finite values.
    tries_extremes: ClassVar[bool] = False
    # The command line renames these options of the constructor, since `example` has keywords of those names.
    flag_names: ClassVar[dict[str, str]] = {}
    default_channels: ClassVar[int] = 2
    max_channels: ClassVar[int] = 2
    any_length: ClassVar[bool] = False  # It takes slices whose length is a program's int argument.
    ints_vary: ClassVar[bool] = False  # It takes a program's int argument itself, as an Expression.
    floats_vary: ClassVar[bool] = False  # It takes a program's float argument as a Computed value.
    # If this is a method, it turns each call's arguments into arrays and hashable values for `_plan`.
    _prepare: ClassVar[Any] = None

    def __init__(
        self,
        *,
        backend: str | None = None,
        target: str | None = None,
        num_aie_columns: int | None = None,
        num_channels: int | None = None,
        tile_size: int | None = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise IronTypeError(
                f"{type(self).__name__} has no option {next(iter(unknown))!r}; "
                f"it has {', '.join([*self._option_names(), 'backend', 'target'])}"
            )
        self._backend_name = backend_name(backend)
        self.target = default_target() if target is None else one_of(target, "target", TARGETS)
        most = COLUMNS[self.target]
        self.num_aie_columns = _count(num_aie_columns, f"num_aie_columns on {self.target}", most)
        self.num_channels = _count(num_channels, f"num_channels of {type(self).__name__}", self.max_channels)
        self.tile_size = _count(tile_size, "tile_size", _MAX_TILE)
        self.grid = Grid(
            self.target, self.num_aie_columns or most, self.num_channels or self.default_channels
        )

    # Every operator writes these three.

    @abstractmethod
    def _plan(self, plan: Plan, *operands: Any, **keywords: Any) -> Any:
        """Validate the operands, take outputs from `plan`, declare the steps, and return the outputs."""

    @abstractmethod
    def _reference(self, *inputs: Any, **keywords: Any) -> Any:
        """Compute the same in plain NumPy, for inputs that are known to be valid."""

    @abstractmethod
    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[Any, ...]:
        """Make random inputs. Further keywords choose among the images of this operator."""

    # An operator writes these where the default does not suit it.

    def _allowed_ulps(self, *inputs: Any, **keywords: Any) -> int:
        return 0

    def _allowed_error(self, *inputs: Any, **keywords: Any) -> float:
        """Give an absolute tolerance. A result that is so close passes, however many ulp that is."""
        return 0

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        """Judge results that have the right shapes and dtypes."""
        expected = as_tuple(self._reference(*inputs, **keywords))
        error = self._allowed_error(*inputs, **keywords)
        worst = max(ulps(a, e, _are_close(a, e, error)) for a, e in zip(results, expected, strict=True))
        return Verdict(worst, self._allowed_ulps(*inputs, **keywords), "ulp")

    def variant(self, *inputs: Any, **keywords: Any) -> dict[str, Any]:
        """Find the keywords with which `example` needs the same image as these inputs, or Arrays."""
        return {}

    def _shape(self, *inputs: Any, **keywords: Any) -> tuple[int, int]:
        """Find a `shape` with which `example` needs the same image as these inputs."""
        return self.trial_shape

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """Make a small case on the same image, in which every core gets two rows of two tiles at least."""
        rows, columns = self.trial_shape
        shape = max(rows, 2 * self.grid.cores), max(columns, 2 * (self.tile_size or 0))
        return self.example(shape, **self._variant(inputs, keywords))

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """List calls on the same image that between them reach each of its kernels and branches."""
        own = self.trial_inputs(*inputs, **keywords)
        trials = [Trial("random values", own, noise=self._allowed_error(*own))]
        if self.tries_extremes:
            trials.append(with_extremes(own))
        return trials

    def elements(self, *inputs: Any, **keywords: Any) -> int:
        """Count the values that the call handles, or for a matmul its multiply-adds."""
        return int(max(result.size for result in calls.plan_of(self, inputs, keywords).results))

    def traffic(self, *inputs: Any, **keywords: Any) -> int:
        """Count the bytes of the inputs and the outputs."""
        parts = (*inputs, *keywords.values(), *calls.plan_of(self, inputs, keywords).results)
        return sum(getattr(part, "nbytes", 0) for part in parts)

    # Users call these.

    def __call__(self, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        """Results are Arrays if an input is one, else tensors if one is. For several, `out` is a tuple."""
        return calls.call(self, inputs, out, keywords)

    def reference(self, *inputs: Any, **keywords: Any) -> Any:
        """Compute the exact result, rounded once, in plain NumPy."""
        calls.plan_of(self, inputs, keywords)  # This validates the inputs.
        result = self._reference(*map(plain, inputs), **{name: plain(v) for name, v in keywords.items()})
        return like((*inputs, *keywords.values()), result)

    def check(self, result: Any, *inputs: Any, **keywords: Any) -> Verdict:
        """Measure how far `result` is from the reference, against what the operator promises."""
        results = tuple(as_numpy(each, "result") for each in as_tuple(result))
        wanted = calls.plan_of(self, inputs, keywords).results
        if [(r.shape, r.dtype) for r in results] != [(w.shape, w.dtype) for w in wanted]:
            return Verdict(np.inf, 0, "in shape or dtype")
        given, named = [*map(plain, inputs)], {name: plain(value) for name, value in keywords.items()}
        verdict = self._check(results, *given, **named)
        if verdict.ok or verdict.index is not None:
            return verdict
        return located(verdict, results, as_tuple(self._reference(*given, **named)))

    def cost(self, *inputs: Any, **keywords: Any) -> Cost:
        """Model this call on the NPU. Print the result for a table of the steps."""
        plan = calls.plan_of(self, inputs, keywords)
        return cost_of(plan, plan.values)

    def designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Return the dispatches that this call would make on the NPU, in order."""
        plan = calls.plan_of(self, inputs, keywords)
        return npu_designs(plan, plan.values)

    def all_designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Return designs on every image that inputs of this kind can need, whatever their shape."""
        plan = calls.plan_of(self, inputs, keywords)
        return all_npu_designs(plan, plan.values)

    def mlir(self, *inputs: Any, **keywords: Any) -> str:
        """Print the design of the first dispatch as mlir-aie text. An empty result gets that of a trial."""
        plan = calls.plan_of(self, inputs, keywords)
        texts = mlir_texts(plan, plan.values)
        return texts[0] if texts else self.mlir(*self.trial_inputs(*inputs, **keywords))

    def compile(self, *inputs: Any, **keywords: Any) -> None:
        """Build all that this call needs, without running it. It needs no NPU."""
        plan = calls.plan_of(self, inputs, keywords)
        build(plan, plan.values)

    def compile_command(self, *inputs: Any, **keywords: Any) -> str:
        """Write the shell command that builds this call's image for the NPU."""
        words = ["iron", "compile", self.name, "--target", self.target]
        options = {self.flag_names.get(name, name): value for name, value in self._options().items()}
        for option, value in (options | self._variant(inputs, keywords)).items():
            words += [f"--{option.replace('_', '-')}", str(value).lower()]
        shape = self._shape(*map(_shaped, inputs), **{name: _shaped(v) for name, v in keywords.items()})
        return shlex.join([*words, "--shape", "{}x{}".format(*shape)])

    @property
    def backend(self) -> str:
        """Name where calls run: "npu", "cpu" or "sim", and never "auto"."""
        name = get_builder(self._backend_name, self.target).name
        if (self._backend_name, name) != ("auto", "npu"):
            return name
        plans = vars(self).get(calls.CACHE)
        has_left = npu_backend().ladder(self.target).has_left or (plans and plans.has_left_npu)
        return "cpu" if has_left else "npu"

    @property
    def grids(self) -> tuple[Grid, ...]:
        """List the sizes that it may take in a program, largest first. What the user has set stays so."""
        widths = [self.grid.columns]
        if not self.num_aie_columns:
            widths += [n for n in (4, 2, 1) if n < self.grid.columns]
        grids = [Grid(self.target, n, self.grid.channels) for n in widths]
        smallest = Grid(self.target, widths[-1], self.num_channels or 1)
        return tuple(dict.fromkeys((*grids, smallest)))

    def _variant(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return self.variant(*map(_shaped, inputs), **{name: _shaped(v) for name, v in keywords.items()})

    def _option_names(self) -> list[str]:
        parameters = inspect.signature(type(self)).parameters.values()
        own = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        return [*own, "num_aie_columns", "num_channels", "tile_size"]

    def _options(self) -> dict[str, Any]:
        """Return the constructor's arguments. Each is kept in an attribute of its own name."""
        values = {name: getattr(self, name) for name in self._option_names()}
        return {name: value for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        options = self._options() | {"backend": self._backend_name, "target": self.target}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in options.items())})"

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(calls.CACHE, None)  # Its plans were made with the old value.
        super().__setattr__(name, pinned(value))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != calls.CACHE}


def _are_close(actual: np.ndarray, expected: np.ndarray, error: float) -> np.ndarray | None:
    if not error:
        return None
    with np.errstate(invalid="ignore"):
        return np.abs(actual.astype(np.float64) - expected.astype(np.float64)) <= error


def _count(value: int | None, name: str, most: int) -> int | None:
    if value is None:
        return None
    if not 1 <= integer(value, name) <= most:
        raise IronValueError(f"{name} must be from 1 to {most}, but got {value}")
    return int(value)


def _shaped(value: Any) -> Any:
    return value if isinstance(value, Array) else plain(value)

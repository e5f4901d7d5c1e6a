"""The base class of all operators."""

import inspect
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

import numpy as np

from iron.backends import Backend, HostBuffer, backend_name, default_target, get_backend, get_builder
from iron.backends.npu.errors import MissingBuildError
from iron.dataflow import COLUMNS, TARGETS, Design, check, to_mlir
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer, one_of
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import plain
from iron.operators.common.run import Run
from iron.operators.common.trials import Trial, covering_shape, run_trials
from iron.tensors import as_numpy, is_torch, to_torch

_MAX_TILE = 1 << 17  # even nibbles would fill a core's memory


@dataclass(frozen=True)
class Case:
    """One way to use an operator: its constructor's options, and the keywords of its `example`."""

    label: str
    options: dict[str, Any] = field(default_factory=dict)
    variant: dict[str, Any] = field(default_factory=dict)


class Operator(ABC):
    """Checks and lays out its inputs, and runs a design on them. It compiles on first use.

    `backend` is "auto", "npu", "cpu" or "sim", and `target` is "npu1" or "npu2". `num_aie_columns`,
    `num_channels` (cores a column) and `tile_size` (elements a kernel call) are chosen for you when left out.
    """

    name: ClassVar[str]
    cases: ClassVar[tuple[Case, ...]] = (Case("default"),)
    default_channels: ClassVar[int] = 2
    max_channels: ClassVar[int] = 2
    trial_shape: ClassVar[tuple[int, int]] = (64, 2048)

    def __init__(
        self,
        *,
        backend: str | None = None,
        target: str | None = None,
        num_aie_columns: int | None = None,
        num_channels: int | None = None,
        tile_size: int | None = None,
    ) -> None:
        self._backend_name = backend_name(backend)
        self._backend: Backend | None = None
        self.target = default_target() if target is None else one_of(target, "target", TARGETS)
        self.num_aie_columns = _count(
            num_aie_columns, f"num_aie_columns on {self.target}", COLUMNS[self.target]
        )
        self.num_channels = _count(num_channels, f"num_channels of {type(self).__name__}", self.max_channels)
        self.tile_size = _count(tile_size, "tile_size", _MAX_TILE)
        columns = self.num_aie_columns or COLUMNS[self.target]
        self.grid = Grid(self.target, columns, self.num_channels or self.default_channels)

    # What a new operator writes.

    @abstractmethod
    def _run(self, run: Run, *inputs: Any, **keywords: Any) -> Any:
        """Validate the inputs, take outputs from `run`, launch on it, and return the outputs."""

    @abstractmethod
    def _reference(self, *inputs: Any, **keywords: Any) -> Any:
        """The same in plain NumPy, for inputs that are known to be valid."""

    @abstractmethod
    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[Any, ...]:
        """Random inputs. Further keywords choose among the images of this operator."""

    def variant(self, *inputs: Any, **keywords: Any) -> dict[str, Any]:
        """The keywords with which `example` needs the same image as these inputs."""
        return {}

    def _allowed_ulps(self, *inputs: Any, **keywords: Any) -> int:
        return 0

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        """For results that have the right shapes and dtypes."""
        expected = _as_tuple(self._reference(*inputs, **keywords))
        worst = max(ulps(a, e) for a, e in zip(results, expected, strict=True))
        return Verdict(worst, self._allowed_ulps(*inputs, **keywords), "ulp")

    # What every operator then has.

    def __call__(self, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        """The result, as torch tensors if an input is one. `out` is a tuple for several results."""
        given = (*inputs, *keywords.values())
        run = Run(partial(self._launch, inputs, keywords), out, given)
        result = self._start(run, inputs, keywords)
        if out is not None:
            run.deliver()
            return tuple(out) if isinstance(result, tuple) else out
        return _like(given, result)

    def reference(self, *inputs: Any, **keywords: Any) -> Any:
        """The exact result, rounded once, in plain NumPy."""
        self.designs(*inputs, **keywords)  # validates
        arrays, named = _plain(inputs, keywords)
        return _like((*inputs, *keywords.values()), self._reference(*arrays, **named))

    def check(self, result: Any, *inputs: Any, **keywords: Any) -> Verdict:
        """How far `result` is from the reference, against what the operator promises."""
        arrays, named = _plain(inputs, keywords)
        results = tuple(as_numpy(r, "result") for r in _as_tuple(result))
        given, wanted = (
            [(r.shape, r.dtype) for r in each] for each in (results, self._unfilled(inputs, keywords))
        )
        if given != wanted:
            return Verdict(np.inf, 0, "in shape or dtype")
        return self._check(results, *arrays, **named)

    def designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """The dispatches that this call would make, in order."""
        return self._noted(inputs, keywords, every_design=False)

    def all_designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Every design that inputs of this kind can need on the NPU, whatever their length or row count."""
        own = self._noted(inputs, keywords, every_design=True)
        for trial in self.trials(*inputs, **keywords):
            own += self._noted(trial.inputs, {}, every_design=True)
        return list(dict.fromkeys(own))

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """A small case on the same image."""
        arrays, named = _plain(inputs, keywords)
        return self.example(covering_shape(self), **self.variant(*arrays, **named))

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Calls on the same image that between them reach each of its kernels and branches."""
        return [Trial("random values", self.trial_inputs(*inputs, **keywords))]

    def mlir(self, *inputs: Any, **keywords: Any) -> str:
        """The design of the first dispatch, as mlir-aie text."""
        design = self.designs(*inputs, **keywords)[0]
        check(design)
        return to_mlir(design)

    def compile(self, *inputs: Any, **keywords: Any) -> None:
        """Build all that this call needs, without running it. It needs no NPU."""
        builder = get_builder(self._backend_name, self.target)
        designs = self.designs(*inputs, **keywords)
        if builder.name == "npu":
            designs += (d for trial in self.trials(*inputs, **keywords) for d in self.designs(*trial.inputs))
        for design in dict.fromkeys(designs):
            builder.compile(design)

    def compile_command(self, *inputs: Any, **keywords: Any) -> str:
        """The shell command that builds this call for the NPU."""
        arrays, named = _plain(inputs, keywords)
        words = ["iron", "compile", self.name, "--target", self.target]
        for option, value in (self._options() | self.variant(*arrays, **named)).items():
            words += [f"--{option.replace('_', '-')}", str(value).lower()]
        return shlex.join([*words, "--shape", "{}x{}".format(*self._shape(*arrays, **named))])

    def elements(self, *inputs: Any, **keywords: Any) -> int:
        """How many values the call handles; for a matmul, multiply-adds."""
        return max(result.size for result in self._unfilled(inputs, keywords))

    def traffic(self, *inputs: Any, **keywords: Any) -> int:
        """The bytes of the inputs and the outputs."""
        parts = (*inputs, *keywords.values(), *self._unfilled(inputs, keywords))
        return sum(getattr(part, "nbytes", 0) for part in parts)

    @property
    def backend(self) -> str:
        """Where calls run: "npu", "cpu" or "sim", and never "auto"."""
        return get_builder(self._backend_name, self.target).name

    def __repr__(self) -> str:
        options = self._options() | {"backend": self._backend_name, "target": self.target}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in options.items())})"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": None}

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments. Each is kept in an attribute of its own name."""
        parameters = inspect.signature(type(self)).parameters.values()
        own = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = (*own, "num_aie_columns", "num_channels", "tile_size")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _shape(self, *inputs: Any, **keywords: Any) -> tuple[int, int]:
        """A `shape` with which `example` needs the same instruction streams as these inputs."""
        return self.trial_shape

    def _start(self, run: Run, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        try:
            return self._run(run, *inputs, **keywords)
        except TypeError:
            signature = inspect.signature(partial(self._run, run))
            try:
                signature.bind(*inputs, **keywords)
            except TypeError as error:
                expected = ", ".join(signature.parameters)
                raise IronTypeError(f"{type(self).__name__} takes ({expected}): {error}") from None
            raise

    def _noted(self, inputs: tuple[Any, ...], keywords: dict[str, Any], every_design: bool) -> list[Design]:
        designs: list[Design] = []
        self._start(
            Run(lambda design, _: designs.append(design), every_design=every_design), inputs, keywords
        )
        return designs

    def _unfilled(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[np.ndarray, ...]:
        return _as_tuple(self._start(Run(lambda *_: None), inputs, keywords))

    def _launch(
        self, inputs: tuple[Any, ...], keywords: dict[str, Any], design: Design, buffers: Sequence[HostBuffer]
    ) -> None:
        backend = self._backend
        if backend is None:
            backend = self._backend = get_backend(self._backend_name, self.target)
        try:
            backend.certify(design.image, partial(self._trial, backend, inputs, keywords))
            backend.run(design, buffers)
        except MissingBuildError as error:
            raise MissingBuildError(
                f"{error}\nRun this where the toolchain is, and then `iron cache import DIR` here:\n"
                f"  {self.compile_command(*inputs, **keywords)} --output DIR"
            ) from None

    def _trial(self, backend: Backend, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        run_trials(self, self.trials(*inputs, **keywords), partial(self._run, Run(backend.run)))


def _count(value: int | None, name: str, most: int) -> int | None:
    if value is None:
        return None
    if not 1 <= integer(value, name) <= most:
        raise IronValueError(f"{name} must be from 1 to {most}, but got {value}")
    return int(value)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _plain(inputs: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[list[Any], dict[str, Any]]:
    return [plain(value) for value in inputs], {name: plain(value) for name, value in keywords.items()}


def _like(inputs: tuple[Any, ...], result: Any) -> Any:
    if not any(map(is_torch, inputs)):
        return result
    return tuple(map(to_torch, result)) if isinstance(result, tuple) else to_torch(result)

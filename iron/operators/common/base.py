"""The base class of all operators."""

from typing import Any, ClassVar

from iron.backends import backend_name, default_target, get_builder
from iron.dataflow import COLUMNS, TARGETS, Design
from iron.dataflow.patterns.wiring import Grid
from iron.errors import IronValueError
from iron.formats.checks import integer, one_of
from iron.operators.common import calls, legacy
from iron.operators.common.checking import Checked
from iron.operators.common.examples import Case, Examples
from iron.program import Cost, Plan, inspection

__all__ = ["Case", "Operator"]

_MAX_TILE = 1 << 17  # even nibbles would fill a core's memory


class Operator(Checked, Examples):
    """Declares its outputs and steps from the shapes of its inputs. Alone, it is a program of its own.

    `backend` is "auto", "npu", "cpu" or "sim", and `target` is "npu1" or "npu2". `num_aie_columns`,
    `num_channels` (cores a column) and `tile_size` (elements a kernel call) are chosen for you when left out.
    """

    name: ClassVar[str]
    default_channels: ClassVar[int] = 2
    max_channels: ClassVar[int] = 2
    any_length: ClassVar[bool] = False  # does it take slices whose length is a program's int argument?
    # A method, if there is one, that turns each call's arguments into arrays and hashable values for `_plan`.
    _prepare: ClassVar[Any] = None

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
        self.target = default_target() if target is None else one_of(target, "target", TARGETS)
        most = COLUMNS[self.target]
        self.num_aie_columns = _count(num_aie_columns, f"num_aie_columns on {self.target}", most)
        self.num_channels = _count(num_channels, f"num_channels of {type(self).__name__}", self.max_channels)
        self.tile_size = _count(tile_size, "tile_size", _MAX_TILE)
        self.grid = Grid(
            self.target, self.num_aie_columns or most, self.num_channels or self.default_channels
        )

    def _plan(self, plan: Plan, *operands: Any, **keywords: Any) -> Any:
        """Validate the operands, take outputs from `plan`, declare the steps, and return the outputs."""
        return legacy.declare(self, plan, operands, keywords)

    def __call__(self, *inputs: Any, out: Any = None, **keywords: Any) -> Any:
        """Arrays if an input is one, else torch tensors if one is. `out` is a tuple for several results."""
        return calls.call(self, inputs, out, keywords)

    def cost(self, *inputs: Any, **keywords: Any) -> Cost:
        """On the NPU, at these shapes. Print it for a table of the steps."""
        return inspection.cost(calls.record(self, inputs, keywords))

    def designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """The dispatches that this call would make on the NPU, in order."""
        return calls.record(self, inputs, keywords).designs()

    def all_designs(self, *inputs: Any, **keywords: Any) -> list[Design]:
        """Designs on every image that inputs of this kind can need on the NPU, whatever their shape."""
        if legacy.is_legacy(self):
            return legacy.all_designs(self, inputs, keywords)
        return inspection.npu_designs(calls.record(self, inputs, keywords))

    def mlir(self, *inputs: Any, **keywords: Any) -> str:
        """The design of the first dispatch, as mlir-aie text. For an empty result, that of a trial."""
        texts = inspection.mlir(calls.record(self, inputs, keywords))
        return texts[0] if texts else self.mlir(*self.trial_inputs(*inputs, **keywords))

    def compile(self, *inputs: Any, **keywords: Any) -> None:
        """Build all that this call needs, without running it. It needs no NPU."""
        inspection.build(calls.record(self, inputs, keywords))

    @property
    def backend(self) -> str:
        """Where calls run: "npu", "cpu" or "sim", and never "auto"."""
        return get_builder(self._backend_name, self.target).name

    @property
    def grids(self) -> tuple[Grid, ...]:
        """The sizes that it may take in a program, largest first. What the user has set stays so."""
        widths = [n for n in range(self.grid.columns, 0, -1) if n == self.grid.columns or n & n - 1 == 0]
        grids = [
            Grid(self.target, n, self.grid.channels) for n in widths[: 1 if self.num_aie_columns else None]
        ]
        smallest = Grid(self.target, grids[-1].columns, self.num_channels or 1)
        return tuple(dict.fromkeys((*grids, smallest)))

    def __repr__(self) -> str:
        options = self._options() | {"backend": self._backend_name, "target": self.target}
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in options.items())})"

    def __setattr__(self, name: str, value: Any) -> None:
        vars(self).pop(calls.RUNNERS, None)  # they were planned with the old value
        super().__setattr__(name, value)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != calls.RUNNERS}


def _count(value: int | None, name: str, most: int) -> int | None:
    if value is None:
        return None
    if not 1 <= integer(value, name) <= most:
        raise IronValueError(f"{name} must be from 1 to {most}, but got {value}")
    return int(value)

"""How an operator describes itself to the tests, the trials, the benchmark and the command line."""

import inspect
import shlex
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, ClassVar

from iron.dataflow.patterns.wiring import Grid
from iron.operators.common import calls
from iron.operators.common.arrays import plain
from iron.operators.common.trials import Trial, covering_shape
from iron.program import Array


@dataclass(frozen=True)
class Case:
    """One way to use an operator: its constructor's options, and the keywords of its `example`."""

    label: str
    options: dict[str, Any] = field(default_factory=dict)
    variant: dict[str, Any] = field(default_factory=dict)


class Examples(ABC):
    name: ClassVar[str]
    cases: ClassVar[tuple[Case, ...]] = (Case("default"),)
    trial_shape: ClassVar[tuple[int, int]] = (64, 2048)
    # The command line's names for the constructor's options, where `example` has a keyword of that name.
    flag_names: ClassVar[dict[str, str]] = {}
    target: str
    grid: Grid
    tile_size: int | None

    @abstractmethod
    def example(self, shape: tuple[int, int], seed: int = 0) -> tuple[Any, ...]:
        """Random inputs. Further keywords choose among the images of this operator."""

    def variant(self, *inputs: Any, **keywords: Any) -> dict[str, Any]:
        """The keywords with which `example` needs the same image as these inputs, which may be Arrays."""
        return {}

    def trial_inputs(self, *inputs: Any, **keywords: Any) -> tuple[Any, ...]:
        """A small case on the same image."""
        return self.example(covering_shape(self), **self._variant(inputs, keywords))

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Calls on the same image that between them reach each of its kernels and branches."""
        return [Trial("random values", self.trial_inputs(*inputs, **keywords))]

    def compile_command(self, *inputs: Any, **keywords: Any) -> str:
        """The shell command that builds this call's image for the NPU."""
        words = ["iron", "compile", self.name, "--target", self.target]
        options = {self.flag_names.get(name, name): value for name, value in self._options().items()}
        for option, value in (options | self._variant(inputs, keywords)).items():
            words += [f"--{option.replace('_', '-')}", str(value).lower()]
        shape = self._shape(*map(_shaped, inputs), **{name: _shaped(v) for name, v in keywords.items()})
        return shlex.join([*words, "--shape", "{}x{}".format(*shape)])

    def elements(self, *inputs: Any, **keywords: Any) -> int:
        """How many values the call handles; for a matmul, multiply-adds."""
        return int(max(result.size for result in calls.outputs(self, inputs, keywords)))

    def traffic(self, *inputs: Any, **keywords: Any) -> int:
        """The bytes of the inputs and the outputs."""
        parts = (*inputs, *keywords.values(), *calls.outputs(self, inputs, keywords))
        return sum(getattr(part, "nbytes", 0) for part in parts)

    def _variant(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> dict[str, Any]:
        return self.variant(*map(_shaped, inputs), **{name: _shaped(v) for name, v in keywords.items()})

    def _options(self) -> dict[str, Any]:
        """The constructor's arguments. Each is kept in an attribute of its own name."""
        parameters = inspect.signature(type(self)).parameters.values()
        own = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        names = (*own, "num_aie_columns", "num_channels", "tile_size")
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def _shape(self, *inputs: Any, **keywords: Any) -> tuple[int, int]:
        """A `shape` with which `example` needs the same image as these inputs."""
        return self.trial_shape


def _shaped(value: Any) -> Any:
    return value if isinstance(value, Array) else plain(value)

"""What the `_run` of an operator that has one works with. See `legacy`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from iron.backends import HostBuffer
from iron.dataflow import Design
from iron.limits import MAX_ELEMENTS, check_limit
from iron.operators.common.arrays import empty, plain
from iron.operators.common.out import Out, Spec

Launch = Callable[[Design, Sequence[HostBuffer]], None]


class Run:
    """`launch` runs a design or only notes it. With `every_design`, an operator also launches the designs
    that other shapes of the same inputs would need, so `launch` must not run them.
    """

    def __init__(
        self, launch: Launch, out: Any = None, inputs: Sequence[Any] = (), every_design: bool = False
    ) -> None:
        self.launch, self.every_design = launch, every_design
        self._out, self._inputs = out, inputs
        self._targets: Out | None = None

    def outputs(self, *specs: Spec) -> list[np.ndarray]:
        """Contiguous arrays for all the results: the caller's own, where those can be written in place."""
        if self._out is not None:
            self._targets = Out(self._out, specs, [*map(plain, self._inputs)])
            return self._targets.arrays
        for shape, _ in specs:
            check_limit("the size of the result", math.prod(shape), MAX_ELEMENTS)
        return [empty(*spec) for spec in specs]

    def output(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        return self.outputs((shape, dtype))[0]

    def deliver(self) -> None:
        if self._targets:
            self._targets.deliver(self._targets.arrays)


class Cropped:
    """An output whose rows a kernel writes `width` long, padding included."""

    def __init__(self, output: np.ndarray, width: int) -> None:
        self._output = output
        self.buffer = (
            output if output.shape[-1] == width else empty((*output.shape[:-1], width), output.dtype)
        )

    def crop(self) -> np.ndarray:
        if self.buffer is not self._output:
            self._output[...] = self.buffer[..., : self._output.shape[-1]]
        return self._output

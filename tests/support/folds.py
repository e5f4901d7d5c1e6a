"""Two operators on the integer kernels of patterns.cc, which are quick to build, for tests of programs."""

from dataclasses import dataclass

import numpy as np
from support.commanded import folded, folding
from support.host_designs import OBJECT, WORDS, kernel, words

from iron.dataflow import Design
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.stream import Stream
from iron.dataflow.patterns.wiring import Grid
from iron.operators import Operator
from iron.operators.common.arrays import operand
from iron.operators.common.streaming import Tiled, stream
from iron.program import Task, Unit

U32 = np.dtype(np.uint32)


class SumAndDifference(Operator):
    """`op(a, b)` -> `(a + b + 1, a - b)`."""

    name = "sum_and_difference"
    trial_shape = (32, 32)
    file = "patterns.cc"

    def _plan(self, plan, a, b):
        a, b = operand(a, "a", (U32,)), operand(b, "b", (U32,))
        results = plan.outputs((a.shape, U32), (a.shape, U32))
        tiling = Tiled(Stream(kernel("sum_and_difference", self.file), (OBJECT,) * 2, (OBJECT,) * 2), WORDS)
        stream(plan, self, tiling, a.size, a, b, *results)
        return tuple(results)

    def _reference(self, a, b):
        return a + b + 1, a - b

    def example(self, shape, seed=0):
        return tuple(words(2, *shape, seed=seed))


@dataclass(frozen=True)
class FoldUnit(Unit):
    def image(self, grid):
        return folding(grid).image


@dataclass(frozen=True)
class FoldTask(Task):
    unit: FoldUnit
    grids: tuple
    run: object

    def design(self, unit, grid):
        ((orders, x, y),), script = folding(grid).columns, Script()
        script.receive(y, 1, 0, y.nbytes)
        script.command(orders, (1, self.run, 0))
        script.send(x, 0, 0, self.run * OBJECT)
        return Design(unit.image(grid), script.sequence(2))


class Fold(Operator):
    """`op(x)`: all the rows of `[any, 16]` into one. It takes commands."""

    name = "fold"
    any_length = True

    def _plan(self, plan, x):
        plan.require(1, x.shape[0], "x must have a row, but has {high}")
        y = plan.output((1, WORDS), U32)
        plan.step(FoldTask(FoldUnit(), (Grid(self.target, 1, 1),), x.shape[0]), (x,), (y,))
        return y

    def _reference(self, x):
        return folded(x, 1, [(1, len(x))])

    def example(self, shape, seed=0):
        return (words(shape[0], WORDS, seed=seed),)

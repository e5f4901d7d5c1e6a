"""What must hold of a program's run-time parameters. It is checked on each call, before anything runs."""

from collections.abc import Callable, Sequence
from itertools import pairwise

from iron.dataflow.expression import Expression, Int, evaluate


class Guards:
    def __init__(self) -> None:
        self._gaps: dict[Int, tuple[Sequence[Int], Callable[..., Exception]]] = {}

    def add(self, chain: Sequence[Int], error: Callable[..., Exception]) -> None:
        """Each must be at most the next, or else `error` is called with their values."""
        for low, high in pairwise(chain):
            if isinstance(gap := high - low, Expression) or gap < 0:
                self._gaps.setdefault(gap, (chain, error))

    def bounds(self, value: Int) -> list[int]:
        """Numbers that it is known not to exceed."""
        return [bound for gap in self._gaps if isinstance(bound := gap + value, int)]

    def check(self, values: Sequence[int]) -> None:
        for gap, (chain, error) in self._gaps.items():
            if evaluate(gap, values) < 0:
                raise error(*(evaluate(each, values) for each in chain))

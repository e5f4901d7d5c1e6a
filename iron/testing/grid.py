"""From sizes, columns and channels to the points of a sweep."""

import itertools
import re
from collections.abc import Iterable
from typing import Any

from iron.backends import backend_name, default_target
from iron.dataflow import COLUMNS, TARGETS
from iron.dataflow.device import CORES_PER_COLUMN
from iron.errors import IronValueError
from iron.formats.checks import integer, one_of
from iron.limits import MAX_ELEMENTS, check_limit
from iron.operators import OPERATORS, Case, Operator, find_operator
from iron.operators.matmul.base import MatmulOperator
from iron.testing.point import Point

_OperatorName = str | type[Operator]
_SweepSize = int | str | tuple[int, int]

DEFAULT_SIZES = (1024, 2048)
ROWS = 128  # That is a short prompt, and enough that every core has work.
# `iron compile --all` builds for this shape too, so that its bundle can run the self-test.
SELFTEST_SHAPE = (1024, 2048)


def sweep(
    name: _OperatorName | Iterable[_OperatorName] | None = None,
    sizes: _SweepSize | Iterable[_SweepSize] | None = None,
    columns: int | str | Iterable[int] | None = None,
    channels: int | str | Iterable[int] | None = None,
    backend: str | None = None,
    target: str | None = None,
    cases: int | str | Iterable[str] | None = None,
) -> list[Point]:
    """List every case of the operator `name` (or of several, or of all), at each size, on each grid.

    A size is the length of 128 rows, or for a matmul both sides of its weight; "RxC" gives any shape.
    `columns` and `channels` are by default the operator's own, and a grid that it or the target lacks is
    left out. `cases` are labels, or how many of the first to take. A list may also be text, as in "1,2,4".
    """
    backend = backend_name(backend)
    target = default_target() if target is None else one_of(target, "target", TARGETS)
    operators = list(OPERATORS.values()) if name is None else _unique(map(_operator, _listed(name, "name")))
    chosen_sizes = _unique(map(_size, _listed(DEFAULT_SIZES if sizes is None else sizes, "sizes")))
    all_columns = _counts(columns, "columns", max(COLUMNS.values()))
    all_channels = _counts(channels, "channels", CORES_PER_COLUMN)
    is_own_grid = columns is None and channels is None
    points = []
    for operator, case in _cases(operators, cases):
        default = operator(**case.options, backend=backend, target=target).grid
        # Sizes go innermost, so that each image is loaded once.
        for across, down, size in itertools.product(
            all_columns or [default.columns], all_channels or [default.channels], chosen_sizes
        ):
            if across <= COLUMNS[target] and down <= operator.max_channels:
                where = size, _shape(operator, size), across, down, backend, target
                points.append(Point(operator, case, *where, is_own_grid=is_own_grid))
    if not points:
        raise IronValueError(
            f"no point is left: {target} has {COLUMNS[target]} columns, and these operators use at most "
            f"{max(operator.max_channels for operator in operators)} channels"
        )
    return points


def _unique(values: Iterable[Any]) -> list[Any]:
    return list(dict.fromkeys(values))


def _listed(values: Any, what: str) -> list[Any]:
    if isinstance(values, str):
        with_tight_shapes = re.sub(r"(?<=\d)\s*[xX\u00d7]\s*(?=\d)", "x", values)
        values = re.findall(r"[^,\s]+", with_tight_shapes)
    listed = list(values) if isinstance(values, Iterable) else [values]
    if not listed:
        raise IronValueError(f"{what} is empty")
    return listed


def _operator(name: _OperatorName) -> type[Operator]:
    if isinstance(name, type) and issubclass(name, Operator):
        return name
    if found := find_operator(str(name)):
        return found
    raise IronValueError(f"expected one of {', '.join(OPERATORS)}, but got {name!r}")


def _positive(value: Any, what: str) -> int:
    number = int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,20}", value) else value
    if isinstance(number, str) or integer(number, f"each of {what}") < 1:
        raise IronValueError(f"{what} must be positive whole numbers, but got {value!r}")
    return int(number)


def _counts(values: Any, what: str, most: int) -> list[int]:
    counts = [] if values is None else _unique(_positive(value, what) for value in _listed(values, what))
    if max(counts, default=0) > most:
        raise IronValueError(f"{what} must be from 1 to {most}, but got {max(counts)}")
    return counts


def _size(value: Any) -> int | str:
    sides = value.lower().split("x") if isinstance(value, str) else _listed(value, "a size")
    if len(sides) > 2:
        raise IronValueError(f"expected a size such as 1024 or 4096x1024, but got {value!r}")
    numbers = [_positive(side, "sizes") for side in sides]
    return numbers[0] if len(numbers) == 1 else "{}x{}".format(*numbers)


def _shape(operator: type[Operator], size: int | str) -> tuple[int, int]:
    if isinstance(size, str):
        rows, length = map(int, size.split("x"))
    elif issubclass(operator, MatmulOperator):
        rows, length = size, size
    else:
        rows, length = ROWS, size
    check_limit(f"the number of elements of {operator.name} at size {size}", rows * length, MAX_ELEMENTS)
    return rows, length


def _cases(operators: list[type[Operator]], cases: Any) -> list[tuple[type[Operator], Case]]:
    if cases is None or isinstance(cases, int):
        count = None if cases is None else _positive(cases, "cases")
        return [(operator, case) for operator in operators for case in operator.cases[:count]]
    labels = [cases] if isinstance(cases, str) else _listed(cases, "cases")  # a label may hold a comma
    known = _unique(case.label for operator in operators for case in operator.cases)
    if unknown := [label for label in labels if label not in known]:
        raise IronValueError(
            f"there is no case {unknown[0]!r}; expected one of {', '.join(map(repr, known))}"
        )
    return [(operator, case) for operator in operators for case in operator.cases if case.label in labels]

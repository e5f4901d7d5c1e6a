"""Turns a formula's graph into instructions, and lays out the interpreter's memory for them.

A step works at two levels. At the level of *values* an instruction fills a register with one tile. At the
level of *rows* it fills a table, with an entry for each row of the job. A reduction must see a whole row
before its result can be used, so each round of reductions is a *trip* of its own through the inputs.

Two inputs are *streamed*, tile by tile. Any others are *held*: they are loaded whole before the first trip.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from iron.backends.buffers import View
from iron.dataflow import Int
from iron.dataflow.device import MAX_REPEAT, MAX_STRIDE, WORD
from iron.formats.packing import round_up
from iron.operators.formula.graph import REDUCING, Node, Value, copied
from iron.operators.rows.interpreter import (
    MOST_HELD,
    MOST_INSTRUCTIONS,
    STORAGES,
    TILE,
    VECTOR,
    WORK,
    Bytecode,
    Opcode,
)
from iron.operators.rows.task import can_stride
from iron.program import Array
from iron.program.parameters import Computed

_REGISTER = 4 * TILE
_LEAST_VALUES = 128  # No instruction works on fewer.
_TABLE_ROWS = (1024, 512, 256, 128)
_ROOM = WORK - 4 * VECTOR  # The instructions that know of rows read a little beyond their values.


class StoreFirstError(Exception):
    """This node cannot be computed in the same step as what uses it."""

    def __init__(self, node: Node) -> None:
        self.node = node


class Use(Enum):
    """Says how an input lines up with the step's values."""

    VALUES = auto()  # It has one for each.
    COLUMNS = auto()  # It is repeated whole.
    ROWS = auto()  # It has one for each row.
    SCALAR = auto()


class Operand(NamedTuple):
    """An input of the step. Its values lie in runs that are `pitch` bytes apart, if `run` is not zero."""

    use: Use
    dtype: np.dtype
    size: int
    run: int = 0
    pitch: int = 0


class Arrival(NamedTuple):
    """The operand with this number goes to this place in the work area."""

    operand: int
    place: int


class Trip(NamedTuple):
    streams: tuple[Arrival, ...]
    first: tuple[Bytecode, ...]
    each_tile: tuple[Bytecode, ...]


@dataclass(frozen=True)
class FormulaWork:
    """A formula on `size` values, in rows of `width`. A job takes a multiple of `granule`, up to `most`.

    The last trip writes the result, from the place `out`.
    """

    size: int
    width: int
    operands: tuple[Operand, ...]
    held: tuple[Arrival, ...]
    trips: tuple[Trip, ...]
    constants_end: int
    out: int
    dtype: np.dtype
    gives_rows: bool
    granule: int
    most: int

    @property
    def holds_values(self) -> bool:
        """Say whether floats are held for want of a channel to stream them, which keeps jobs short."""
        held = (self.operands[each.operand] for each in self.held)
        return any(each.use is Use.VALUES and each.dtype != bool for each in held)


Word = Callable[[int | Computed], Int]


def assemble(root: Node, dtype: np.dtype, word: Word) -> tuple[FormulaWork, list[Array]] | None:
    """Return the work that computes `root` as `dtype`, and its inputs, or None if that does not fit a core.

    `word` turns a number into a word of a command.
    """
    if root.opcode is Opcode.NARROW and root.stored is None and root.detail == STORAGES[dtype.name]:
        (root,) = root.inputs  # Writing the result rounds it anyway.
    survey = _Survey(root)
    for streamed in survey.choices_of_streams():
        for rows in _TABLE_ROWS if survey.width else _TABLE_ROWS[:1]:
            assembler = _Assembler(survey, streamed, rows, word)
            if assembler.is_too_long:
                return None
            if work := assembler.work(dtype):
                return work, [node.stored for node, _ in survey.inputs if node.stored is not None]
    return None


def strided(view: View) -> tuple[int, int] | None:
    """Return the values in a run and the bytes from one to the next, if a DMA can read the view so."""
    if view.is_contiguous:
        return 0, 0
    axes = [(count, stride) for count, stride in zip(view.shape, view.strides, strict=True) if count > 1]
    run = 1
    while axes[-1][1] == run * view.itemsize:
        run *= axes.pop()[0]
    pitch = reach = axes[-1][1]
    for count, stride in reversed(axes):
        if stride != reach:
            return None
        reach *= count
    is_possible = can_stride(run * view.itemsize) and pitch % WORD == 0 and 0 < pitch <= MAX_STRIDE
    return (run, pitch) if is_possible and view.dtype != bool else None


class _Survey:
    """Finds a graph's inputs, its row length, and the level of its result."""

    def __init__(self, root: Node) -> None:
        self.root = root
        self.width = 0
        self.inputs: dict[tuple[Node, Use], Operand] = {}
        self._seen: set[tuple[Node, bool]] = set()
        level = list(_same_level(root, set()))
        is_broadcast = any(_broadcasts(node) and not _is_scalar(node) for node in level)
        reductions = [node for node in level if node.stored is None and node.opcode in REDUCING]
        self.gives_rows = bool(reductions) and not is_broadcast
        self.size = root.size * reductions[0].detail if self.gives_rows else root.size
        self._visit(root, self.gives_rows)

    def choices_of_streams(self) -> Iterator[list[int]]:
        """Stream the largest inputs. Columns are better held, so they are streamed only if that fails."""
        operands = list(self.inputs.values())
        can_stream = [i for i, each in enumerate(operands) if each.dtype != bool]
        values = sorted(
            (i for i in can_stream if operands[i].use is Use.VALUES), key=lambda i: not operands[i].run
        )
        columns = [i for i in can_stream if operands[i].use is Use.COLUMNS and _can_repeat(operands[i])]
        columns.sort(key=lambda i: -operands[i].size)
        for count in range(min(len(values), 2), min(len(values) + len(columns), 2) + 1):
            yield (values + columns)[:count]

    def _visit(self, node: Node, is_rows: bool) -> None:
        if (node, is_rows) in self._seen:
            return
        self._seen.add((node, is_rows))
        if node.stored is not None:
            self._read(node, Use.ROWS if is_rows else Use.VALUES)
        elif _broadcasts(node):
            self._visit_broadcast(node, is_rows)
        elif node.opcode in REDUCING:
            if not is_rows or not self._has_width(node.detail):
                raise StoreFirstError(node)
            self._visit(node.inputs[0], is_rows=False)
        else:
            for each in node.inputs:
                self._visit(each, is_rows)

    def _visit_broadcast(self, node: Node, is_rows: bool) -> None:
        (source,) = node.inputs
        if _is_scalar(node):
            self._read(source, Use.SCALAR)
        elif source.size == 1 and (is_rows or not _reduces(source) or not self._has_width(node.detail)):
            raise StoreFirstError(source)
        elif is_rows:
            raise StoreFirstError(node)
        elif node.opcode is Opcode.COLUMNS:
            if source.stored is None:
                raise StoreFirstError(source)
            self._read(source, Use.COLUMNS)
        elif self._has_width(node.detail):
            self._visit(source, is_rows=True)
        else:
            raise StoreFirstError(node)

    def _has_width(self, width: int) -> bool:
        self.width = self.width or width
        return self.width == width

    def _read(self, node: Node, use: Use) -> None:
        assert node.stored is not None
        run, pitch = strided(node.stored.where) or (0, 0)
        if run and use is not Use.VALUES:
            raise StoreFirstError(node)  # Only a stream can skip, so this one is packed first.
        self.inputs[node, use] = Operand(use, node.stored.dtype, node.size, run, pitch)


def _broadcasts(node: Node) -> bool:
    return node.stored is None and node.opcode in (Opcode.SPREAD, Opcode.COLUMNS)


def _is_scalar(node: Node) -> bool:
    """Say whether this broadcasts one value that is in memory."""
    return _broadcasts(node) and node.inputs[0].size == 1 and node.inputs[0].stored is not None


def _reduces(node: Node) -> bool:
    return any(each.stored is None and each.opcode in REDUCING for each in node.walk())


def _same_level(node: Node, seen: set[Node]) -> Iterator[Node]:
    if node not in seen:
        seen.add(node)
        yield node
        if not _broadcasts(node) and node.opcode not in REDUCING:
            for each in node.inputs:
                yield from _same_level(each, seen)


def _can_repeat(operand: Operand) -> bool:
    return operand.size * operand.dtype.itemsize % WORD == 0


# Until the memory is laid out, a place is a kind of area and an offset in that.
_Area = Enum("_Area", "CONSTANTS TABLES REGISTERS HELD")
_Place = tuple[_Area, int]
_Draft = tuple[Opcode, _Place, Sequence[_Place | Int]]


class _Assembler:
    """Writes the trips, for one choice of the streams and of the tables' length."""

    def __init__(self, survey: _Survey, streamed: list[int], rows: int, word: Word) -> None:
        self.survey, self.streamed, self.rows, self.word = survey, streamed, rows, word
        self.numbers = {key: number for number, key in enumerate(survey.inputs)}
        self.operands = tuple(survey.inputs.values())
        self.used = dict.fromkeys(_Area, 0) | {_Area.CONSTANTS: VECTOR}  # Place 0 means none.
        self.lasting: dict[object, _Place] = {}  # Constants and tables keep their values from trip to trip.
        self.trips: list[tuple[dict[int, _Place], list[_Draft], list[_Draft]]] = []
        self.first: list[_Draft] = []
        self.out = self._write_trips()

    @property
    def is_too_long(self) -> bool:
        return any(len(first) + len(each_tile) > MOST_INSTRUCTIONS for _, first, each_tile in self.trips)

    def work(self, dtype: np.dtype) -> FormulaWork | None:
        survey = self.survey
        held = [number for number in range(len(self.operands)) if number not in self.streamed]
        if len(held) > MOST_HELD or any(self.operands[number].run for number in held):
            return None
        starts, end = {}, 0
        for area in _Area:
            starts[area], end = end, end + self.used[area]
        granule, most, held_places = self._fit_held(held, end, dtype)
        if not most:
            return None

        def address(place: _Place) -> int:
            area, offset = place
            return held_places[offset] if area is _Area.HELD else starts[area] + offset

        def encoded(drafts: list[_Draft]) -> tuple[Bytecode, ...]:
            return tuple(
                Bytecode._make([opcode, *(address(p) if isinstance(p, tuple) else p for p in (to, *rest)), 0])
                for opcode, to, rest in drafts
            )

        trips = tuple(
            Trip(
                tuple(Arrival(n, address(p)) for n, p in streams.items()), encoded(first), encoded(each_tile)
            )
            for streams, first, each_tile in self.trips
        )
        return FormulaWork(
            survey.size,
            survey.width,
            self.operands,
            tuple(Arrival(number, held_places[number]) for number in held),
            trips,
            starts[_Area.TABLES],
            address(self.out),
            dtype,
            survey.gives_rows,
            granule,
            most,
        )

    def _fit_held(self, held: list[int], start: int, dtype: np.dtype) -> tuple[int, int, dict[int, int]]:
        """Return the granule, the most values of a job (0 if none fits), and the place of each held input."""
        size, width = self.survey.size, self.survey.width
        operands = self.operands
        lengths = [each.size if each.use is Use.COLUMNS else each.run for each in operands]
        in_rows = [each.dtype for each in operands if each.use is Use.ROWS]
        if self.survey.gives_rows:
            in_rows.append(dtype)
        # A job must begin on a word of every array.
        aligned = [width * WORD // each.itemsize for each in in_rows]
        granule = min(math.lcm(WORD, *filter(None, [width, *lengths, *aligned])), size)

        most = self.rows * width or size
        for number in self.streamed:
            if operands[number].use is Use.COLUMNS:
                most = min(most, MAX_REPEAT * operands[number].size)
        counts = {Use.ROWS: self.rows, Use.SCALAR: 1}
        places = {}
        for number in held:
            if operands[number].use is not Use.VALUES:
                places[number] = start
                start += 4 * round_up(counts.get(operands[number].use, operands[number].size), _LEAST_VALUES)
        if long := [number for number in held if number not in places]:
            each = (_ROOM - start) // len(long) // (4 * _LEAST_VALUES) * _LEAST_VALUES
            places |= {number: start + 4 * each * i for i, number in enumerate(long)}
            most = min(most, each)
        most = size if most >= size else most // granule * granule
        return granule, max(most, 0) if start <= _ROOM else 0, places

    # The trips.

    def _write_trips(self) -> _Place:
        root = self.survey.root
        rounds: dict[Node, int] = {}  # This counts the trips that must end before a node can be known.
        for node in root.walk():
            is_reduction = node.stored is None and node.opcode in REDUCING
            rounds[node] = max((rounds[each] for each in node.inputs), default=0) + int(is_reduction)
        reductions = [node for node in rounds if node.stored is None and node.opcode in REDUCING]
        for number in range(1, rounds[root] + 1):
            self._write_trip([node for node in reductions if rounds[node] == number])
        if self.survey.gives_rows:
            self.first = []
            out = self._table(root)
            self.trips.append(({}, self.first, []))
            return out
        # A scalar has no register of its own, so it needs a copy.
        result = copied(root) if _is_scalar(root) else root
        return self._write_trip([result])[result]

    def _write_trip(self, wanted: list[Node]) -> dict[Node, _Place]:
        self.first = []
        nodes = list(self._in_tile_order(wanted))
        last_user = {each: node for node in nodes for each in self._tile_inputs(node)}
        free = [(_Area.REGISTERS, offset) for offset in range(0, self.used[_Area.REGISTERS], _REGISTER)]

        def register() -> _Place:
            return free.pop() if free else self._new(_Area.REGISTERS, _REGISTER)

        # The streams arrive before any instruction runs, so they get their registers first.
        numbers = {node: number for node in nodes if (number := self._input_number(node)) in self.streamed}
        streams = {number: register() for number in numbers.values()}
        places = {node: streams[number] for node, number in numbers.items()}
        each_tile: list[_Draft] = []
        for node in nodes:
            if _is_scalar(node):
                places[node] = self._scalar(node)
            elif node.stored is None and node.opcode in REDUCING:
                each_tile.append(self._reduction(node, places[node.inputs[0]]))
            elif node not in places:
                places[node] = register()
                each_tile += self._tile_instructions(node, places, register, free)
            done = [each for each in dict.fromkeys(self._tile_inputs(node)) if last_user[each] is node]
            free += [
                places[each] for each in done if places[each][0] is _Area.REGISTERS and each not in numbers
            ]
        self.trips.append((streams, self.first, each_tile))
        return places

    def _in_tile_order(self, wanted: list[Node]) -> Iterator[Node]:
        seen: set[Node] = set()

        def visit(node: Node) -> Iterator[Node]:
            if node not in seen:
                seen.add(node)
                # The largest operand goes first, so that the others hold no register meanwhile.
                for each in sorted(self._tile_inputs(node), key=lambda each: -len(each.walk())):
                    yield from visit(each)
                yield node

        for node in wanted:
            yield from visit(node)

    def _tile_inputs(self, node: Node) -> list[Node]:
        return [] if _broadcasts(node) else node.inputs

    def _input_number(self, node: Node) -> int:
        """Number the input of which this node is a tile, or return -1."""
        if node.stored is not None:
            return self.numbers[node, Use.VALUES]
        return self.numbers[node.inputs[0], Use.COLUMNS] if node.opcode is Opcode.COLUMNS else -1

    def _tile_instructions(
        self, node: Node, places: dict[Node, _Place], register: Callable[[], _Place], free: list[_Place]
    ) -> list[_Draft]:
        to = places[node]
        if (number := self._input_number(node)) >= 0:
            return [(Opcode.COLUMNS, to, [(_Area.HELD, number), 0, self.operands[number].size])]
        if node.opcode is Opcode.SPREAD:
            return [(Opcode.SPREAD, to, [self._table(node.inputs[0]), 0, node.detail])]
        operands = [
            places[each] if isinstance(each, Node) else self._constant(each) for each in node.operands
        ]
        if node.opcode is Opcode.NARROW:
            free.append(register())
            return _rounding(node, operands[0], free[-1], to)
        return [_elementwise(node.opcode, to, operands)]

    def _reduction(self, node: Node, source: _Place) -> _Draft:
        assert node.opcode is not None
        carry = self._new(_Area.CONSTANTS, VECTOR)
        if node.opcode is Opcode.PEAK:
            self._fill(node.operands[1])
        self.lasting[node] = self._new(_Area.TABLES, 4 * self.rows)
        return node.opcode, self.lasting[node], [source, carry, node.detail]

    # Tables and constants. Their instructions run once, before the tiles.

    def _table(self, node: Node) -> _Place:
        if node.stored is not None:
            return _Area.HELD, self.numbers[node, Use.ROWS]
        if _is_scalar(node):
            return self._scalar(node)
        if node not in self.lasting:
            operands = [
                self._table(each) if isinstance(each, Node) else self._constant(each)
                for each in node.operands
            ]
            to = self.lasting[node] = self._new(_Area.TABLES, 4 * self.rows)
            if node.opcode is Opcode.NARROW:
                self.first += _rounding(node, operands[0], self._new(_Area.TABLES, 4 * self.rows), to)
            else:
                # Rows are few, and a mean must be close for the differences from it to be.
                is_product = node.opcode is Opcode.MULTIPLY_ADD
                opcode = Opcode.CLOSE_MULTIPLY_ADD if is_product else node.opcode
                self.first.append(_elementwise(opcode, to, operands))
        return self.lasting[node]

    def _scalar(self, node: Node) -> _Place:
        key = node.inputs[0], Use.SCALAR
        if key not in self.lasting:
            self.lasting[key] = self._new(_Area.CONSTANTS, VECTOR)
            self.first.append((Opcode.FILL, self.lasting[key], [(_Area.HELD, self.numbers[key]), 0, 0]))
        return self.lasting[key]

    def _constant(self, value: int | Computed) -> _Place:
        if value not in self.lasting:
            self.lasting[value] = self._fill(value)
        return self.lasting[value]

    def _fill(self, value: Value) -> _Place:
        assert not isinstance(value, Node)
        place = self._new(_Area.CONSTANTS, VECTOR)
        self.first.append((Opcode.FILL, place, [0, 0, self.word(value)]))
        return place

    def _new(self, area: _Area, nbytes: int) -> _Place:
        self.used[area] += nbytes
        return area, self.used[area] - nbytes


def _elementwise(opcode: Opcode | None, to: _Place, operands: Sequence[_Place]) -> _Draft:
    assert opcode is not None
    padded: list[_Place | Int] = [*operands, 0, 0]
    return opcode, to, padded[:3]


def _rounding(node: Node, source: _Place, between: _Place, to: _Place) -> list[_Draft]:
    return [(Opcode.NARROW, between, [source, 0, node.detail]), (Opcode.WIDEN, to, [between, 0, node.detail])]

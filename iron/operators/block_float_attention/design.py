"""Attention as a guest on the cores of npu2's GEMM, so that a prompt needs no image of its own for it.

A round is some tokens' queries for one head of the cache. The tokens are dealt out to all the cores in turn,
so that each has early and late ones. Keys take the way of the activations, to every core at once. Queries
and values take the way of the weights.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from iron.dataflow import Acquire, Call, Design, Kernel, Loop, ObjectFifo, Release, Rtp
from iron.dataflow.expression import Int, evaluate
from iron.dataflow.model import Statement
from iron.dataflow.patterns.matmul import GuestCore, WiredMatmul, guest_command, used_grid, wire_matmul
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid, apply
from iron.formats.packing import ceil_div
from iron.operators.attention.design import AttentionTask, float_word
from iron.operators.common.kernels import source
from iron.operators.matmul.unit import MatmulUnit, spec
from iron.program import Task, Unit
from iron.program.lower import SLACK

_SIZES = (64, 128)  # of a head
_VALUES_BYTES, _KEYS_BYTES = 8192, 2048  # that count, of an object of each
_LARGEST_OBJECT = 17408  # of weights, beside which the guest has room
_SAMPLE_POSITIONS = 8192
_Q, _K, _V, _Y = range(4)
# A command begins with the `Job` of attention/bfp.cc. Each of these then has a word for each column.
_QUERY_OBJECTS, _VALUE_OBJECTS, _RESULTS = 8, 16, 24


@dataclass(frozen=True)
class AttentionGuest:
    size: int  # of a head

    work_bytes: ClassVar[int] = 21696
    least_w_bytes: ClassVar[int] = _VALUES_BYTES
    # These are for the estimate of the program's size, to which tests/bench/test_size.py holds them.
    operations: ClassVar[int] = 1035
    functions: ClassVar[int] = 7

    @property
    def queries(self) -> int:
        """Count those that a core has sums for."""
        return 4096 // self.size

    def statements(self, core: GuestCore) -> tuple[Statement, ...]:
        code = source("attention/bfp", size=self.size, object=core.w.nbytes, work_bytes=self.work_bytes)
        begin, collect, arrange, keys, span, give = (
            Kernel(f"bfp_attention_{name}", code)
            for name in ("begin", "collect", "arrange", "keys", "span", "give")
        )

        def times(word: int, *body: Statement) -> Loop:
            return Loop(Rtp(core.command, word + core.column), body)

        one_span = Loop(2, apply(keys, core.x, core.work)), Call(span, (core.w, core.work, core.sums))
        return (
            Call(begin, (core.command, core.work, core.column, core.member)),
            times(_QUERY_OBJECTS, *apply(collect, core.w, core.work, core.sums)),
            Call(arrange, (core.work, core.sums)),
            times(_VALUE_OBJECTS, Acquire(core.w), Loop(2, one_span), Release(core.w)),
            times(_RESULTS, *apply(give, core.work, core.sums, core.y)),
        )


def fits(heads: int, kv_heads: int, size: int) -> bool:
    has_room = size in _SIZES and heads <= AttentionGuest(size).queries * kv_heads
    return has_room and _is_near(size, 2 * size * kv_heads)


def reaches(task: AttentionTask) -> bool:
    return _is_near(task.unit.head.size, max(task.problem.pitches[_K:]))


def _is_near(size: int, pitch: int) -> bool:
    """Tell whether the rows that are read past the end of the cache stay within the room behind it."""
    return _LARGEST_OBJECT // (2 * size) * pitch <= SLACK


def in_block_floats(task: AttentionTask, grids: Sequence[Grid]) -> "BlockAttentionTask":
    unit = MatmulUnit("npu2", True, "bf16", frozenset(), AttentionGuest(task.unit.head.size))
    return BlockAttentionTask(unit, tuple(dict.fromkeys(used_grid(grid, True) for grid in grids)), task)


@dataclass(frozen=True)
class BlockAttentionTask(Task):
    unit: MatmulUnit
    grids: tuple[Grid, ...]
    in_bf16: AttentionTask

    slowdown: ClassVar[float] = 16

    def design(self, unit: Unit, grid: Grid) -> Design:
        assert isinstance(unit, MatmulUnit)
        wired, script, own = wire_matmul(spec(unit), grid), Script(), self.in_bf16.problem
        room = AttentionGuest(self.in_bf16.unit.head.size).queries // (own.heads // own.kv_heads)
        turns = ceil_div(own.tokens, grid.cores)
        run = grid.cores * ceil_div(turns, ceil_div(turns, room))
        for first in range(0, own.tokens, run):
            for head in range(own.kv_heads):
                self._write_round(script, wired, grid, head, first, min(run, own.tokens - first))
                script.end_wave()
        return Design(wired.image, script.sequence(_Y + 1))

    def portable(self) -> AttentionTask:
        return self.in_bf16

    def sample(self, values: Sequence[int]) -> "BlockAttentionTask":
        """Take one head of the cache."""
        own = self.in_bf16.problem
        positions = min(evaluate(own.positions, values), max(_SAMPLE_POSITIONS, own.tokens))
        small = replace(own, heads=own.heads // own.kv_heads, kv_heads=1, positions=positions)
        return replace(self, in_bf16=replace(self.in_bf16, problem=small))

    def most_cycles(self, nbytes: int) -> float:
        own = self.in_bf16.problem
        return 4 * nbytes + own.tokens * own.heads * own.most_positions * self.in_bf16.unit.head.size / 16

    def _write_round(
        self, script: Script, wired: WiredMatmul, grid: Grid, head: int, first: int, tokens: int
    ) -> None:
        own, head_bytes = self.in_bf16.problem, 2 * self.in_bf16.unit.head.size
        group, w_bytes = own.heads // own.kv_heads, wired.w[0].nbytes
        position = own.positions - own.tokens + first
        rows = _VALUES_BYTES // head_bytes
        value_objects = (position + tokens + rows - 1) // rows
        key_objects = value_objects * (_VALUES_BYTES // _KEYS_BYTES)
        # In each turn a column takes a token for each of its cores.
        turns = [len(range(column * grid.channels, tokens, grid.cores)) for column in range(grid.columns)]
        token_bytes, y_pitch = group * head_bytes, own.heads * head_bytes

        words: list[Int] = [0] * (_RESULTS + grid.columns)
        factor = float_word(own.scale * math.log2(math.e))
        words[:6] = position, tokens, group, grid.channels, grid.columns, factor
        query_objects = [ceil_div(count * grid.channels * token_bytes, w_bytes) for count in turns]
        for column, count in enumerate(turns):
            words[_QUERY_OBJECTS + column] = query_objects[column]
            words[_VALUE_OBJECTS + column] = value_objects if count else 0
            words[_RESULTS + column] = count * token_bytes // 64
        for x in wired.x:
            script.command(x, guest_command(words, [0 if count else key_objects for count in turns]))

        for column, count in enumerate(turns):
            if not count:
                continue
            token, pitch = first + column * grid.channels, own.pitches[_Q]
            dims = (grid.channels, pitch), (count, grid.cores * pitch)
            script.send(wired.w[column], _Q, token * pitch + head * token_bytes, token_bytes, dims)
            if padding := query_objects[column] * w_bytes - count * grid.channels * token_bytes:
                script.send(wired.w[column], _Q, 0, padding)
            self._send_cache(script, wired.w[column], _V, head, _VALUES_BYTES, value_objects)
            at, dims = (
                token * y_pitch + head * token_bytes,
                ((grid.channels, y_pitch), (token_bytes // 64, 64)),
            )
            script.receive(wired.y[column], _Y, at, 64, dims, count, grid.cores * y_pitch)
        for x in wired.x:
            self._send_cache(script, x, _K, head, _KEYS_BYTES, key_objects)

    def _send_cache(
        self, script: Script, fifo: ObjectFifo, argument: int, head: int, used_bytes: int, objects: Int
    ) -> None:
        """An object is filled up with the first rows of the next, which the cores ignore."""
        head_bytes, pitch = 2 * self.in_bf16.unit.head.size, self.in_bf16.problem.pitches[argument]
        dims = (fifo.nbytes // head_bytes, pitch), (objects, used_bytes // head_bytes * pitch)
        script.send(fifo, argument, head * head_bytes, head_bytes, dims)

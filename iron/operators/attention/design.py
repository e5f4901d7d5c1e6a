"""The steps of attention, and the commands and transfers of each.

A block of queries takes one step, in which each team of cores gets some of the queries. A decoded token takes
two: each team attends to a range of the cache, and then their partial results are merged.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from iron.dataflow import Design, ObjectFifo, RuntimeSequence
from iron.dataflow.device import QUEUE_DEPTH
from iron.dataflow.expression import Int, maximum, minimum
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Grid
from iron.dataflow.query import WORD
from iron.formats.dtypes import BF16, U8
from iron.formats.packing import ceil_div, round_up
from iron.operators.attention.layout import AttentionJob
from iron.operators.attention.unit import AttentionUnit, Team, wired
from iron.program import Array, Plan, Task, Unit

NO_WINDOW = 1 << 30

_Q, _K, _V, _OUT = range(4)  # the arguments of a step that attends
_PARTS, _MERGED = range(2)  # and of one that merges
_LEAST_BYTES = 96 << 10  # of the cache: less is not worth a further team


@dataclass(frozen=True)
class AttentionProblem:
    """Holds the sizes and scales of one call."""

    tokens: int
    heads: int
    kv_heads: int
    positions: Int
    most_positions: int  # whatever the program's int arguments
    window: int
    scale: float
    value_scale: float
    pitches: tuple[int, ...] = ()  # bytes from token to token of q, k and v

    def constants(self, value_scale: float) -> tuple[int, ...]:
        """Give the words of a command from `factor` to `value_scale`, which attention.h describes."""
        factor = self.scale * math.log2(math.e)
        floor, margin = np.array([-126.75 / factor, 8 / factor], np.float32).view(np.int32).tolist()
        return (*_limbs(factor), floor, margin, *_limbs(value_scale))


@dataclass(frozen=True)
class AttentionTask(Task):
    """Goes from q, k and v to the result or to partial results. With `merges`, it goes from those on."""

    unit: AttentionUnit
    grids: tuple[Grid, ...]
    problem: AttentionProblem
    merges: bool = False

    def design(self, unit: Unit, grid: Grid) -> Design:
        return _design(self, grid)

    @property
    def partial_bytes(self) -> int:
        return max(_DecodeWriter(self.unit, grid, self.problem).partial_bytes for grid in self.grids)


def attend(
    plan: Plan,
    unit: AttentionUnit,
    grids: tuple[Grid, ...],
    problem: AttentionProblem,
    q: Array,
    k: Array,
    v: Array,
    y: Array,
) -> None:
    """Declare the steps. In a block, heads that are no multiple of 32 values take host steps for q and y."""
    if unit.head.size * k.itemsize % WORD:  # the DMA cannot find the start of such a head
        size = unit.head.size + 2
        k, v = plan.padded(k, size), plan.padded(v, size)
        unit = replace(unit, head=replace(unit.head, size=size))
    width = unit.head.size if unit.decodes else unit.head.depth
    inputs, pitches = zip(*(plan.pitched(x, axes=2) for x in (plan.padded(q, width), k, v)), strict=True)
    task = AttentionTask(unit, grids, replace(problem, pitches=pitches))
    y = plan.cropped(y, width)
    if unit.decodes:
        parts = plan.scratch((task.partial_bytes,), U8)
        plan.step(task, inputs, (parts,))
        plan.step(replace(task, merges=True), (parts,), (y,))
    else:
        plan.step(task, inputs, (y,))


@lru_cache(maxsize=256)
def _design(task: AttentionTask, grid: Grid) -> Design:
    if task.merges:
        sequence = _DecodeWriter(task.unit, grid, task.problem).merge()
    elif task.unit.decodes:
        sequence = _DecodeWriter(task.unit, grid, task.problem).attend(task.partial_bytes)
    else:
        sequence = _BlockWriter(task.unit, grid, task.problem).attend()
    return Design(task.unit.image(grid), sequence)


def _limbs(value: float) -> list[int]:
    """Give the bits of two bf16 whose sum is nearest to the value."""
    high = np.array(value).astype(BF16)
    low = np.array(value - float(high)).astype(BF16)
    return [int(high.view(np.int16)), int(low.view(np.int16))]


def _covering(a: Int, b: Int) -> Int:
    """Divide and round up, where either number may depend on a program's int argument."""
    return (a + b - 1) // b


class _TeamWriter:
    """Has what the sequences of a block and of a token share."""

    def __init__(self, unit: AttentionUnit, grid: Grid, problem: AttentionProblem) -> None:
        self.grid, self.problem = grid, problem
        self.layout, self.head = unit.layout(grid), unit.head
        self.teams = wired(unit, grid).teams
        self.script = Script()

    def team(self, job: int) -> Team:
        """Jobs go to the teams in turn, and each wave of them awaits the one before."""
        if job % len(self.teams) == 0:
            self.script.wait()
        return self.teams[job % len(self.teams)]

    def send_cache(self, team: Team, kv_head: int, first: Int, count: Int, awaited: bool = False) -> None:
        """Send `count` positions of one slab. A head that is no multiple of 32 goes with what follows it."""
        head_bytes = self.head.size * self.head.cache_itemsize
        sent_bytes = self.head.depth * self.head.cache_itemsize
        for fifo, argument in ((team.keys, _K), (team.values, _V)):
            pitch = self.problem.pitches[argument]
            offset = first * pitch + kv_head * head_bytes
            dims = ((self.layout.slab, head_bytes), (count, pitch))
            self.script.send(fifo, argument, offset, sent_bytes, dims, token=awaited)
            if awaited:
                self.script.wait(keep=2)

    def drop(self, fifo: ObjectFifo, argument: int, nbytes: int) -> None:
        """The rest of the last objects goes past the result's end, to a place of the column's own."""
        end = 2 * self.problem.tokens * self.problem.heads * self.head.depth
        if nbytes:
            self.script.receive(fifo, argument, end + fifo.consumers[0].column * fifo.nbytes, nbytes)


class _BlockWriter(_TeamWriter):
    """A job is a run of tokens, with the query heads that share a key or as many of them as fit."""

    def attend(self) -> RuntimeSequence:
        problem = self.problem
        room = self.layout.group * self.layout.sharers  # queries of a team
        sharing = problem.heads // problem.kv_heads
        heads = next(n for n in range(min(sharing, room), 0, -1) if sharing % n == 0)
        runs = ceil_div(problem.tokens, room // heads)
        run = ceil_div(problem.tokens, runs)
        jobs = [(t, head) for t in range(0, problem.tokens, run) for head in range(0, problem.heads, heads)]
        for number, (token, head) in enumerate(jobs):
            self._job(self.team(number), token, min(run, problem.tokens - token), head, heads)
        return self.script.sequence(_OUT + 1)

    def _job(self, team: Team, token: int, tokens: int, head: int, heads: int) -> None:
        problem, layout, script = self.problem, self.layout, self.script
        query_bytes, queries = self.head.query_bytes, tokens * heads
        position = problem.positions - problem.tokens + token
        first_key = 0 if problem.window == NO_WINDOW else maximum(position + 1 - problem.window, 0)
        keys = position + tokens - first_key
        job = AttentionJob(
            query_objects=ceil_div(queries * query_bytes, layout.object_bytes),
            spans=_covering(keys, layout.block),
            pieces=ceil_div(queries, layout.piece * layout.sharers),
            keys=keys,
            distance=position - first_key,
            window=problem.window,
            oldest=tokens - problem.window,
            queries=queries,
            queries_a_token=heads,
        )
        script.command(team.keys, (*job, *problem.constants(problem.value_scale)))

        pitch = problem.pitches[_Q]
        offset = token * pitch + head * query_bytes
        script.send(team.values, _Q, offset, heads * query_bytes, [(tokens, pitch)])
        if padding := job.query_objects * layout.object_bytes - queries * query_bytes:
            script.send(team.values, _Q, 0, padding)
        self.send_cache(team, head * problem.kv_heads // problem.heads, first_key, job.spans * layout.block)

        (results,) = team.results
        size = 2 * self.head.depth
        offset = (token * problem.heads + head) * size
        script.receive(results, _OUT, offset, heads * size, [(tokens, problem.heads * size)])
        self.drop(results, _OUT, job.pieces * results.nbytes - queries * size)


class _DecodeWriter(_TeamWriter):
    """A job is one range of positions, for one slab of heads.

    Partial results lie slab by slab, range by range, and then way by way if a team's columns share out the
    positions of each object.
    """

    def __init__(self, unit: AttentionUnit, grid: Grid, problem: AttentionProblem) -> None:
        super().__init__(unit, grid, problem)
        layout = self.layout
        self.slabs = problem.kv_heads // layout.slab
        self.ways = layout.block // layout.share
        self.queries = layout.slab * layout.group  # of a slab
        self.most_keys = min(problem.most_positions, problem.window)
        self.keys = problem.positions
        if problem.window != NO_WINDOW:
            self.keys = minimum(problem.positions, problem.window)
        even_ranges = len(self.teams) // math.gcd(len(self.teams), self.slabs)  # so many fill whole waves
        least_keys = round_up(ceil_div(_LEAST_BYTES, 2 * layout.position_bytes), layout.block)
        self.ranges = min(even_ranges, ceil_div(self.most_keys, least_keys))
        self.range_keys = maximum(_covering(self.keys, self.ranges * layout.block) * layout.block, least_keys)
        self.slab_bytes = self.ranges * self.ways * layout.part_bytes
        self.partial_bytes = self.slabs * self.slab_bytes

    def attend(self, end: int) -> RuntimeSequence:
        """Write the first step. `end` is the size of the array of partial results."""
        for number in range(self.slabs * self.ranges):
            self._job(self.team(number), number % self.slabs, number // self.slabs, end)
        sequence = self.script.sequence(_OUT + 1)
        if isinstance(sequence.arguments[_OUT], int):
            return sequence
        sizes = list(sequence.arguments)
        sizes[_OUT] = 2 * end  # the most that idle teams can reach, whatever the position
        return replace(sequence, arguments=tuple(sizes))

    def _job(self, team: Team, slab: int, number: int, end: int) -> None:
        """No transfer may be empty, so a team whose range has no keys gets a block that it ignores.

        Such a team writes past the end, which tells `cpu` to leave it out.
        """
        problem, layout, script, head = self.problem, self.layout, self.script, self.head
        before = minimum(number * self.range_keys, self.keys - 1) if number else 0
        keys = minimum(maximum(self.keys - number * self.range_keys, 0), self.range_keys)
        live = minimum(keys, 1) if number else 1  # 0 for a team without keys
        blocks = maximum(_covering(keys, layout.block), 1)
        first = problem.positions - self.keys + before
        spans = 1
        if layout.fifos == 1:
            spans = ceil_div(ceil_div(self.most_keys, layout.block), layout.span)
        junk_bytes: Int = 0
        junk_objects: Int = 0
        if spans > 1:
            junk_bytes = 2 * layout.position_bytes * (spans - _covering(blocks, layout.span))
            junk_objects = junk_bytes // layout.object_bytes + 1
        job = AttentionJob(
            query_objects=ceil_div(self.queries * head.query_bytes, layout.object_bytes),
            spans=blocks // layout.span,
            tail=blocks % layout.span,
            junk=junk_objects,
            reports=1,
            keys=keys,
            distance=self.keys - 1 - before,
            window=NO_WINDOW,
            oldest=-NO_WINDOW,
            queries=self.queries * live,
            queries_a_token=self.queries,
        )
        script.command(team.keys, (*job, *problem.constants(1)))

        # Each head is sent with what follows it, up to a multiple of 32 values.
        heads = [(job.query_objects * layout.object_bytes // head.query_bytes, head.query_pitch)]
        offset = slab * self.queries * head.query_pitch
        script.send(team.values, _Q, offset, head.query_bytes, heads, token=spans > 1)
        if spans == 1:
            self.send_cache(team, slab * layout.slab, first, blocks * layout.block)
        else:
            self._send_spans(team, slab, first, blocks, spans)
            script.send(team.keys, _Q, 0, junk_objects * layout.object_bytes - junk_bytes)
            script.wait()

        for column, results in enumerate(team.results):
            start = slab * self.slab_bytes + number * self.ways * layout.part_bytes
            start += column * (layout.part_bytes if self.ways > 1 else results.nbytes)
            reports = start + layout.sharers * layout.result_bytes
            for offset in (start, reports):
                script.receive(results, _OUT, offset + (1 - live) * end, results.nbytes)

    def _send_spans(self, team: Team, slab: int, first: Int, blocks: Int, spans: int) -> None:
        """On one fifo, keys and values take turns. A span past the end is one position of junk."""
        block, span = self.layout.block, self.layout.span
        for done in range(0, spans * span, span):
            count = maximum(minimum(blocks - done, span) * block, 1)
            start = first + minimum(done, blocks - 1) * block
            self.send_cache(team, slab * self.layout.slab, start, count, awaited=True)

    def merge(self) -> RuntimeSequence:
        """Write the second step, in which one team merges all the parts of a slab."""
        layout, script = self.layout, self.script
        parts = self.ways * (_covering(self.keys, self.range_keys) if self.ranges > 1 else 1)
        job = AttentionJob(
            parts=parts,
            part_objects=layout.part_bytes // layout.object_bytes,
            queries=self.queries,
            queries_a_token=self.queries,
        )
        for slab in range(self.slabs):
            team = self.team(slab)
            script.command(team.keys, (*job, *self.problem.constants(self.problem.value_scale)))
            script.send(team.keys, _PARTS, slab * self.slab_bytes, parts * layout.part_bytes)
            for column, results in enumerate(team.results):
                self._receive(results, slab, column)
        return script.sequence(_MERGED + 1)

    def _receive(self, results: ObjectFifo, slab: int, column: int) -> None:
        """Each core's results begin its part of the object. They fill it, unless heads were padded."""
        head, cores = self.head, self.grid.channels
        runs = 1 if head.size == head.depth else cores
        slab_bytes = 2 * head.size * self.queries
        run_bytes = 2 * head.size * self.layout.piece * cores // runs
        is_repeat = column > 0 and self.ways > 1  # every way merges the same heads
        for i in range(runs):
            start = (column * runs + i) * run_bytes
            real = 0 if is_repeat else min(max(slab_bytes - start, 0), run_bytes)
            if 2 * i >= QUEUE_DEPTH:
                self.script.wait(keep=QUEUE_DEPTH - 2)
            if real:
                self.script.receive(results, _MERGED, slab * slab_bytes + start, real)
            self.drop(results, _MERGED, results.nbytes // runs - real)

"""The steps of attention, and the commands and transfers of each.

A job is some tokens' queries for one slab of heads, and goes to one team of cores. In a pass of a few tokens
there may be too few jobs for the teams. Those then share out the positions too, and a second step merges
their partial results.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import zip_longest
from typing import NamedTuple

import numpy as np

from iron.dataflow import Design, ObjectFifo, RuntimeSequence
from iron.dataflow.device import MAX_STRIDE, QUEUE_DEPTH
from iron.dataflow.expression import Int, evaluate, maximum, minimum
from iron.dataflow.patterns.script import Dims, Script
from iron.dataflow.patterns.wiring import Grid
from iron.dataflow.query import WORD
from iron.formats.dtypes import U8
from iron.formats.packing import ceil_div
from iron.operators.attention.layout import AttentionJob, Extra
from iron.operators.attention.unit import AttentionUnit, Team, wired
from iron.program import Array, Plan, Task
from iron.program.steps import AnyTask

NO_WINDOW = 1 << 30
_SAMPLE_TOKENS, _SAMPLE_POSITIONS, _SAMPLE_SCORES = 256, 2048, 1 << 20
_LOG2_E = math.log2(math.e)

_Q, _K, _V = range(3)  # the first arguments of a step that attends
_PARTS = 0  # and of one that merges. In both the extras come next, and then the outputs


def float_word(value: float) -> int:
    return int(np.float32(value).view(np.int32))


@dataclass(frozen=True)
class AttentionProblem:
    """Holds the sizes and scales of one call."""

    tokens: int
    heads: int
    kv_heads: int
    positions: Int
    most_positions: int  # whatever the program's int arguments
    window: int
    causal: bool
    scale: float
    softcap: float | None
    key_scale: Int  # this and the next are words of a command, and count unless an extra replaces them
    value_scale: Int
    extras: tuple[Extra, ...] = ()
    shared_extras: int = 0  # the scales among those that are one number for all heads
    pitches: tuple[int, ...] = ()  # bytes from token to token of q, k and v


@dataclass(frozen=True)
class AttentionTask(Task):
    """Goes from q, k and v to the result or to partial results. With `merges`, it goes from those on."""

    unit: AttentionUnit
    grids: tuple[Grid, ...]
    problem: AttentionProblem
    merges: bool = False

    @property
    def slowdown(self) -> float:
        if not self.unit.decodes:
            return 64
        return 8 if self.problem.tokens == 1 else 16

    def design(self, unit: AttentionUnit, grid: Grid) -> Design:
        return _design(replace(self, unit=unit), grid)

    def sample(self, values: Sequence[int]) -> "AttentionTask | None":
        """Take the middle queries of one head of the cache. They see as many keys as the mean query does."""
        own = self.problem
        if Extra.BOUNDS in own.extras:  # Not any values will do for those.
            return None
        tokens, positions = min(own.tokens, _SAMPLE_TOKENS), evaluate(own.positions, values)
        if own.causal:
            positions -= (own.tokens - tokens) // 2
        if positions > _SAMPLE_POSITIONS:  # The last object stays as full as it is.
            positions = _SAMPLE_POSITIONS + positions % (_SAMPLE_POSITIONS // 2)
        small = replace(own, tokens=tokens, positions=positions, most_positions=positions)
        if not self.unit.decodes and own.heads * tokens * positions > _SAMPLE_SCORES:
            small = replace(small, heads=own.heads // own.kv_heads, kv_heads=1)
        return replace(self, problem=small)

    def most_cycles(self, nbytes: int) -> float:
        own = self.problem
        scores = 0 if self.merges else own.tokens * own.heads * min(own.most_positions, 2 * own.window)
        return 4 * nbytes + scores * self.unit.head.depth / 2

    def host_grid(self, largest: Grid) -> Grid:
        """Lone cores give a pass the bits of a block. Their queries are neighbours too, so skip more keys."""
        is_lone = self.unit.decodes or Extra.BOUNDS in self.problem.extras
        return replace(largest, channels=1) if is_lone else largest


def attend(
    plan: Plan,
    task: AttentionTask,
    q: Array,
    k: Array,
    v: Array,
    extras: dict[Extra, Array],
    y: Array,
    block_task: Callable[[AttentionTask], AnyTask],
) -> None:
    """Declare the steps. In a block, heads that are no multiple of 32 values take host steps for q and y.

    `block_task` may put another task in the place of a block's.
    """
    unit = task.unit
    if unit.head.size * k.itemsize % WORD:  # the DMA cannot find the start of such a head
        size = unit.head.size + 2
        k, v = plan.padded(k, size), plan.padded(v, size)
        unit = replace(unit, head=replace(unit.head, size=size))
    width = unit.head.size if unit.decodes else unit.head.depth
    inputs, pitches = zip(*(plan.pitched(x, axes=2) for x in (plan.padded(q, width), k, v)), strict=True)
    shared = sum(extra for extra, array in extras.items() if array.size == 1)
    problem = replace(task.problem, pitches=pitches, extras=tuple(extras), shared_extras=shared)
    task = replace(task, unit=unit, problem=problem)
    y = plan.cropped(y, width)
    if not unit.decodes:
        plan.step(block_task(task), (*inputs, *extras.values()), (y,))
        return
    # The grid is chosen later. On one that needs no merging, the first step writes y and the second is empty.
    parts = plan.scratch((max(_JobsWriter(task, grid).partial_bytes for grid in task.grids),), U8)
    plan.step(task, (*inputs, *extras.values()), (y, parts))
    plan.step(replace(task, merges=True), (parts, *extras.values()), (y,))


@lru_cache(maxsize=256)
def _design(task: AttentionTask, grid: Grid) -> Design:
    writer = _JobsWriter(task, grid)
    return Design(task.unit.image(grid), writer.merge() if task.merges else writer.attend())


def _covering(a: Int, b: int) -> Int:
    """Divide and round up, where the first number may depend on a program's int argument."""
    return (a + b - 1) // b


class _Queries(NamedTuple):
    """The queries of a job: `heads` heads from `head`, of `tokens` tokens from `token`."""

    token: int
    tokens: int
    head: int
    heads: int


class _Receipt(NamedTuple):
    """A transfer from a column, as `Script.receive` takes it."""

    fifo: ObjectFifo
    argument: int
    offset: int
    length: int
    dims: Dims = ()
    repeat: int = 1


class _JobsWriter:
    """Writes the sequence of one step.

    The objects of the cache are numbered from position 0. Where teams share them out, each takes a lane:
    every `lanes`-th object. So which core adds which key does not depend on the length of the cache.
    """

    def __init__(self, task: AttentionTask, grid: Grid) -> None:
        self.grid, self.problem, self.head = grid, task.problem, task.unit.head
        self.may_merge = task.unit.merges(grid)
        self.layout = task.unit.layout(grid)
        self.teams = wired(task.unit, grid).teams
        self.script = Script()
        self.first_extra = _PARTS + 1 if task.merges else _V + 1
        self.out = self.first_extra + len(self.problem.extras)  # partial results are the next argument
        self.jobs = list(self._share_queries())
        self.lanes = self._count_lanes()
        self.parts = self.lanes * self.layout.ways  # of a job's result
        self.job_bytes = self.parts * self.layout.part_bytes(self.jobs[0].tokens) if self.parts > 1 else 0
        self.partial_bytes = len(self.jobs) * self.job_bytes

    def attend(self) -> RuntimeSequence:
        numbers = range(len(self.jobs))
        self._in_waves([partial(self._attend, n, lane) for lane in range(self.lanes) for n in numbers])
        return self.script.sequence(self.out + 2 if self.layout.by_head else self.out + 1)

    def merge(self) -> RuntimeSequence:
        if self.parts > 1:
            self._in_waves([partial(self._merge, n) for n in range(len(self.jobs))])
        return self.script.sequence(self.out + 1)

    # How the work is shared out.

    def _share_queries(self) -> Iterator[_Queries]:
        problem, layout = self.problem, self.layout
        if layout.by_head:
            heads, room = layout.slab * layout.run, layout.group // layout.run
        else:  # All the heads that share a key, or as many as fit. One object holds a job's sinks, or bounds.
            sharing, queries = problem.heads // problem.kv_heads, layout.group * layout.sharers
            most = min(sharing, queries, layout.object_bytes // WORD)
            heads = next(n for n in range(most, 0, -1) if sharing % n == 0)
            room = min(queries // heads, layout.object_bytes // (2 * WORD))
        run = ceil_div(problem.tokens, ceil_div(problem.tokens, room))
        for token in range(0, problem.tokens, run):
            for head in range(0, problem.heads, heads):
                yield _Queries(token, min(run, problem.tokens - token), head, heads)

    def _count_lanes(self) -> int:
        """Take as many as fill whole waves of teams, if the DMA can step from object to object."""
        layout = self.layout
        is_ragged = layout.slab > 1 and self.head.size != self.head.depth  # that takes the spare dimension
        if not self.may_merge or is_ragged:
            return 1
        slabs = self.problem.heads // self.jobs[0].heads
        lanes = len(self.teams) // math.gcd(len(self.teams), slabs)
        return lanes if lanes * layout.block * max(self.problem.pitches[_K:]) <= MAX_STRIDE else 1

    def _in_waves(self, jobs: Sequence[Callable[[Team], Iterator[_Receipt]]]) -> None:
        """Give each team a job. Its results are queued once all have their inputs, as that may take waits."""
        for first in range(0, len(jobs), len(self.teams)):
            queues: dict[ObjectFifo, list[_Receipt]] = defaultdict(list)
            for job, team in zip(jobs[first:], self.teams, strict=False):
                for result in job(team):
                    queues[result.fifo].append(result)
            for queued, results in enumerate(zip_longest(*queues.values())):
                if queued >= QUEUE_DEPTH:
                    self.script.wait(keep=QUEUE_DEPTH - 1)
                for result in filter(None, results):
                    self.script.receive(*result)
            self.script.end_wave()

    # The two kinds of job.

    def _attend(self, number: int, lane: int, team: Team) -> Iterator[_Receipt]:
        problem, layout, queries = self.problem, self.layout, self.jobs[number]
        position = problem.positions - problem.tokens + queries.token
        first, objects, keys = self._objects(queries, position, lane)
        job = self._job(queries)
        job = job._replace(
            query_objects=ceil_div(job.queries * self.head.query_bytes, layout.object_bytes),
            spans=objects,
            start=first * layout.block,
            stride=self.lanes * layout.block,
            keys=keys,
            first_key=position + 1 - problem.window,
            end_key=position + (1 if problem.causal else problem.window),
        )
        extras = problem.extras
        if self.parts > 1:  # what applies to the whole result is left to the merge
            job = job._replace(reports=layout.reports, value_scale=float_word(1))
            extras = tuple(extra for extra in extras if extra is Extra.KEY_SCALES)
        if layout.fifos == 1:
            self._send_in_spans(team, queries, job, extras, first)
        else:
            self._begin(team, queries, job, extras)
            self._send_cache(team, queries, first, objects, layout.block)
        return self._partial(team, number, lane) if self.parts > 1 else self._whole(team, queries, job)

    def _merge(self, number: int, team: Team) -> Iterator[_Receipt]:
        queries = self.jobs[number]
        part_bytes = self.layout.part_bytes(queries.tokens)
        job = self._job(queries)._replace(
            parts=self.parts, part_objects=part_bytes // self.layout.object_bytes
        )
        self._begin(team, queries, job, self.problem.extras)
        self.script.send(team.keys, _PARTS, number * self.job_bytes, self.parts * part_bytes)
        return self._whole(team, queries, job)

    def _job(self, queries: _Queries) -> AttentionJob:
        """Cores with heads of their own get a piece each of every token, even if they have too few heads."""
        problem, dealt = self.problem, self.layout.piece * self.layout.sharers
        each = dealt if self.layout.by_head else queries.heads
        factor = 2 * problem.scale / problem.softcap if problem.softcap else problem.scale  # tanh takes e^2x
        return AttentionJob(
            pieces=ceil_div(queries.tokens * each, dealt),
            shared_extras=problem.shared_extras,
            queries=queries.tokens * each,
            queries_a_token=each,
            factor=float_word(factor * _LOG2_E),
            key_scale=problem.key_scale,
            value_scale=problem.value_scale,
            cap=float_word((problem.softcap or 0) * _LOG2_E),
        )

    def _objects(self, queries: _Queries, position: Int, lane: int) -> tuple[Int, Int, Int]:
        """Find a lane's first object that the queries may see, count them, and give the end of the real keys.

        No transfer may be empty, so a lane that has none gets object 0, and is told that no key is real.
        """
        problem, block, lanes = self.problem, self.layout.block, self.lanes
        end = position + queries.tokens
        if not problem.causal:
            end = minimum(end + problem.window - 1, problem.positions)
        stop = _covering(end, block)
        start = 0 if problem.window == NO_WINDOW else maximum(stop - self._objects_in_window(queries), 0)
        if lanes == 1:
            return start, stop - start, end
        passed = _covering(start - lane, lanes)
        objects = _covering(stop - lane, lanes) - passed
        is_live = minimum(objects, 1)
        return (lane + lanes * passed) * is_live, maximum(objects, 1), end * is_live

    def _objects_in_window(self, queries: _Queries) -> int:
        """Count the most objects that the queries' windows can lie in."""
        sides = 1 if self.problem.causal else 2
        return ceil_div(sides * (self.problem.window - 1) + queries.tokens - 1, self.layout.block) + 1

    # Inputs.

    def _begin(self, team: Team, queries: _Queries, job: AttentionJob, extras: Sequence[Extra]) -> None:
        """Send the command, the extras, and the queries if the job takes them."""
        script, head, nbytes = self.script, self.head, self.layout.object_bytes
        script.command(team.keys, job._replace(extra_objects=len(extras), extras=sum(extras)))
        for extra in extras:  # Each is awaited, which leaves the queue free.
            argument = self.first_extra + self.problem.extras.index(extra)
            script.send(team.keys, argument, WORD * self._first_word(extra, queries), nbytes, token=True)
            script.wait()
        if not job.query_objects:
            return
        # Each head is sent with what follows it, up to a multiple of 32 values, and so is the last object.
        pitch = self.problem.pitches[_Q]
        head_pitch = head.query_pitch if self.layout.by_head else head.query_bytes
        dims = [(job.queries_a_token, head_pitch), (queries.tokens, pitch)]
        padding = job.query_objects * nbytes - job.queries * head.query_bytes
        is_awaited = self.layout.fifos == 1
        offset = queries.token * pitch + queries.head * head_pitch
        script.send(team.values, _Q, offset, head.query_bytes, dims, token=is_awaited)
        if padding:
            script.send(team.values, _Q, 0, padding, token=is_awaited)

    def _first_word(self, extra: Extra, queries: _Queries) -> int:
        if extra is Extra.BOUNDS:
            return 2 * queries.token
        if extra & self.problem.shared_extras:
            return 0
        return queries.head if extra is Extra.SINKS else self._kv_head(queries)

    def _kv_head(self, queries: _Queries) -> int:
        return queries.head * self.problem.kv_heads // self.problem.heads

    def _send_cache(self, team: Team, queries: _Queries, first: Int, runs: Int, positions: Int) -> None:
        """From object `first` of a lane on, send `runs` runs of positions: of the keys, then of the values.

        A head that is no multiple of 32 goes with what follows it.
        """
        layout = self.layout
        head_bytes = self.head.size * self.head.cache_itemsize
        sent_bytes = self.head.depth * self.head.cache_itemsize
        for fifo, argument in ((team.keys, _K), (team.values, _V)):
            pitch = self.problem.pitches[argument]
            offset = first * layout.block * pitch + self._kv_head(queries) * head_bytes
            dims: Dims = [(runs * positions, pitch)]
            if self.lanes > 1:
                dims = [(positions, pitch), (runs, self.lanes * layout.block * pitch)]
            if layout.fifos == 1:
                self.script.wait(keep=2)
            dims = [(layout.slab, head_bytes), *dims]
            self.script.send(fifo, argument, offset, sent_bytes, dims, token=layout.fifos == 1)

    def _send_in_spans(
        self, team: Team, queries: _Queries, job: AttentionJob, extras: Sequence[Extra], first: Int
    ) -> None:
        """On one fifo, keys and values take turns. A span past the end is one position of junk."""
        layout, span = self.layout, self.layout.span
        objects, end = job.spans, first + job.spans
        spans = ceil_div(ceil_div(self.problem.most_positions, layout.block), span)
        lead: Int = 0
        if self.problem.window != NO_WINDOW:
            spans = min(spans, ceil_div(self._objects_in_window(queries) - 1, span) + 1)
            lead = minimum(-first % span, objects)
        junk_bytes = 2 * layout.position_bytes * (spans - _covering(end, span) + first // span)
        junk = junk_bytes // layout.object_bytes + 1 if spans > 1 else 0
        job = job._replace(lead=lead, spans=(objects - lead) // span, tail=(objects - lead) % span, junk=junk)
        self._begin(team, queries, job, extras)
        for number in range(spans):
            boundary = (first // span + number) * span
            start = boundary if number else first
            positions = maximum((minimum(boundary + span, end) - start) * layout.block, 1)
            self._send_cache(team, queries, minimum(start, end - 1), 1, positions)
        if spans > 1:
            self.script.send(team.keys, _Q, 0, junk * layout.object_bytes - junk_bytes)
        self.script.wait()

    # Results.

    def _partial(self, team: Team, number: int, lane: int) -> Iterator[_Receipt]:
        """Partial results lie job by job, lane by lane, and then way by way."""
        layout, tokens = self.layout, self.jobs[number].tokens
        part_bytes = layout.part_bytes(tokens)
        start = number * self.job_bytes + lane * layout.ways * part_bytes
        objects = [(tokens + layout.reports, layout.sharers * layout.result_bytes)]
        for column, fifo in enumerate(team.results):
            offset = start + column * (part_bytes if layout.ways > 1 else fifo.nbytes)
            yield _Receipt(fifo, self.out + 1, offset, fifo.nbytes, objects)

    def _whole(self, team: Team, queries: _Queries, job: AttentionJob) -> Iterator[_Receipt]:
        size = 2 * (self.head.size if self.layout.by_head else self.head.depth)
        pitch, token_bytes = self.problem.heads * size, queries.heads * size
        offset = queries.token * pitch + queries.head * size
        if not self.layout.by_head:
            (fifo,) = team.results
            yield _Receipt(fifo, self.out, offset, token_bytes, [(queries.tokens, pitch)])
            yield from self._dropped(fifo, job.pieces * fifo.nbytes - queries.tokens * token_bytes)
            return
        # Each core's results begin its part of a column's object. They fill it, unless heads were padded.
        runs = 1 if self.head.size == self.head.depth else self.grid.channels
        run_bytes = size * self.layout.piece * self.grid.channels // runs
        for column, fifo in enumerate(team.results):
            starts = [(column * runs + run) * run_bytes for run in range(runs)]
            if starts[0] >= token_bytes:  # it has no heads, or it is a second way, which merges the same ones
                yield from self._dropped(fifo, fifo.nbytes, queries.tokens)
            elif min(token_bytes - starts[0], run_bytes) == fifo.nbytes:
                yield _Receipt(fifo, self.out, offset + starts[0], fifo.nbytes, [(queries.tokens, pitch)])
            else:
                for token in range(queries.tokens):
                    for start in starts:
                        if real := min(max(token_bytes - start, 0), run_bytes):
                            yield _Receipt(fifo, self.out, offset + token * pitch + start, real)
                        yield from self._dropped(fifo, fifo.nbytes // runs - real)

    def _dropped(self, fifo: ObjectFifo, nbytes: int, repeat: int = 1) -> Iterator[_Receipt]:
        """The rest of an object goes past the result's end, to a place of the column's own."""
        end = 2 * self.problem.tokens * self.problem.heads * self.head.depth
        if nbytes:
            yield _Receipt(fifo, self.out, end + fifo.consumers[0].column * fifo.nbytes, nbytes, (), repeat)

"""The runtime sequences for one token."""

import math
from dataclasses import replace

from iron.dataflow import ObjectFifo, RuntimeSequence
from iron.dataflow.device import QUEUE_DEPTH
from iron.dataflow.expression import Int, maximum, minimum
from iron.dataflow.patterns.wiring import Grid
from iron.formats.packing import ceil_div, round_up
from iron.operators.attention.layout import Job
from iron.operators.attention.unit import AttentionUnit, Team
from iron.operators.attention.writer import NO_WINDOW, OUT, Problem, Q, Writer, covering

_LEAST_BYTES = 96 << 10  # of the cache: less is not worth a further team


class TokenWriter(Writer):
    """Partial results lie slab by slab, range by range, and then way by way if columns share positions."""

    def __init__(self, unit: AttentionUnit, grid: Grid, problem: Problem) -> None:
        super().__init__(unit, grid, problem)
        layout = self.layout
        self.slabs, self.ways = problem.kv_heads // layout.slab, layout.block // layout.share
        self.queries = layout.slab * layout.group
        self.most_keys = min(problem.most_positions, problem.window)
        even = self.team_count // math.gcd(self.team_count, self.slabs)
        least = round_up(ceil_div(_LEAST_BYTES, 2 * layout.position_bytes), layout.block)
        self.ranges = min(even, ceil_div(self.most_keys, least))
        self.slab_bytes = self.ranges * self.ways * layout.part_bytes
        self.partial_bytes = self.slabs * self.slab_bytes
        self.keys = (
            problem.positions if problem.window == NO_WINDOW else minimum(problem.positions, problem.window)
        )
        self.range_keys = maximum(covering(self.keys, self.ranges * layout.block) * layout.block, least)

    def attend(self, end: int) -> RuntimeSequence:
        """`end` is the size of the array of partial results."""
        for number in range(self.slabs * self.ranges):
            self._job(self.team(number), number % self.slabs, number // self.slabs, end)
        sequence = self.script.sequence(OUT + 1)
        if isinstance(sequence.arguments[OUT], int):
            return sequence
        return replace(
            sequence, arguments=(*sequence.arguments[:OUT], 2 * end, *sequence.arguments[OUT + 1 :])
        )

    def _job(self, team: Team, slab: int, number: int, end: int) -> None:
        """No transfer may be empty, so a team whose range has no keys gets a block that it ignores.
        It writes past the end, for which `cpu` leaves it out."""
        problem, layout, script = self.problem, self.layout, self.script
        before = minimum(number * self.range_keys, self.keys - 1) if number else 0
        keys = minimum(maximum(self.keys - number * self.range_keys, 0), self.range_keys)
        is_live = minimum(keys, 1) if number else 1
        blocks, first = maximum(covering(keys, layout.block), 1), problem.positions - self.keys + before
        query_bytes = self.queries * layout.of.query_bytes
        spans = ceil_div(ceil_div(self.most_keys, layout.block), layout.span) if layout.fifos == 1 else 1
        junk = 2 * layout.position_bytes * (spans - covering(blocks, layout.span)) if spans > 1 else 0
        job = Job(
            query_objects=ceil_div(query_bytes, layout.object_bytes),
            spans=blocks // layout.span,
            tail=blocks % layout.span,
            junk=junk // layout.object_bytes + 1 if spans > 1 else 0,
            reports=1,
            keys=keys,
            distance=self.keys - 1 - before,
            window=NO_WINDOW,
            oldest=-NO_WINDOW,
            queries=self.queries * is_live,
            queries_a_token=self.queries,
        )
        script.command(team.keys, (*job, *problem.constants(1)))
        of = layout.of  # each head is sent with what follows it, up to a multiple of 32 values
        heads = [(job.query_objects * layout.object_bytes // of.query_bytes, of.query_pitch)]
        script.send(
            team.values, Q, slab * self.queries * of.query_pitch, of.query_bytes, heads, token=spans > 1
        )
        if spans == 1:
            self.send_cache(team, slab * layout.slab, first, blocks * layout.block)
        else:
            self._send_spans(team, slab, first, blocks, spans)
            script.send(team.keys, Q, 0, job.junk * layout.object_bytes - junk)
            script.wait()
        for column, results in enumerate(team.results):
            way, place = (column, 0) if self.ways > 1 else (0, column * results.nbytes)
            start = slab * self.slab_bytes + (number * self.ways + way) * layout.part_bytes + place
            for offset in (start, start + layout.sharers * layout.result_bytes):
                script.receive(results, OUT, offset + (1 - is_live) * end, results.nbytes)

    def _send_spans(self, team: Team, slab: int, first: Int, blocks: Int, spans: int) -> None:
        """On one fifo, keys and values take turns. A span past the end is one position of junk."""
        block, span = self.layout.block, self.layout.span
        for done in range(0, spans * span, span):
            count = maximum(minimum(blocks - done, span) * block, 1)
            self.send_cache(
                team, slab * self.layout.slab, first + minimum(done, blocks - 1) * block, count, True
            )

    def merge(self) -> RuntimeSequence:
        layout, script = self.layout, self.script
        parts = self.ways * (covering(self.keys, self.range_keys) if self.ranges > 1 else 1)
        objects = layout.part_bytes // layout.object_bytes
        job = Job(parts=parts, part_objects=objects, queries=self.queries, queries_a_token=self.queries)
        for slab in range(self.slabs):
            team = self.team(slab)
            script.command(team.keys, (*job, *self.problem.constants(self.problem.value_scale)))
            script.send(team.keys, 0, slab * self.slab_bytes, parts * layout.part_bytes)
            for column, results in enumerate(team.results):
                self._receive(results, slab, column)
        return script.sequence(2)

    def _receive(self, results: ObjectFifo, slab: int, column: int) -> None:
        """Each core's results begin its part of the object. They fill it, unless heads were padded."""
        of, cores = self.layout.of, self.grid.channels
        runs = 1 if of.size == of.depth else cores
        size, run = 2 * of.size * self.queries, 2 * of.size * self.layout.piece * cores // runs
        for i in range(runs):
            start = (column * runs + i) * run
            real = 0 if column and self.ways > 1 else min(max(size - start, 0), run)
            if 2 * i >= QUEUE_DEPTH:
                self.script.wait(keep=QUEUE_DEPTH - 2)
            if real:
                self.script.receive(results, 1, slab * size + start, real)
            self.drop(results, 1, results.nbytes // runs - real)

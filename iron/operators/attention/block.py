"""The runtime sequence for a block of queries."""

from iron.dataflow import RuntimeSequence
from iron.dataflow.expression import maximum
from iron.formats.packing import ceil_div
from iron.operators.attention.layout import Job
from iron.operators.attention.unit import Team
from iron.operators.attention.writer import NO_WINDOW, OUT, Q, Writer, covering


class BlockWriter(Writer):
    def attend(self) -> RuntimeSequence:
        """A job is a run of tokens, and the query heads that share a key, or as many of them as fit."""
        problem, rows = self.problem, self.layout.group * self.layout.sharers
        whole = problem.heads // problem.kv_heads
        group = next(n for n in range(min(whole, rows), 0, -1) if whole % n == 0)
        run = ceil_div(problem.tokens, ceil_div(problem.tokens, rows // group))
        jobs = [(t, head) for t in range(0, problem.tokens, run) for head in range(0, problem.heads, group)]
        for number, (token, head) in enumerate(jobs):
            self._job(self.team(number), token, min(run, problem.tokens - token), head, group)
        return self.script.sequence(OUT + 1)

    def _job(self, team: Team, token: int, tokens: int, head: int, group: int) -> None:
        problem, layout, script, of = self.problem, self.layout, self.script, self.layout.of
        position = problem.positions - problem.tokens + token
        first = 0 if problem.window == NO_WINDOW else maximum(position + 1 - problem.window, 0)
        keys, queries = position + tokens - first, tokens * group
        job = Job(
            query_objects=ceil_div(queries * of.query_bytes, layout.object_bytes),
            spans=covering(keys, layout.block),
            pieces=ceil_div(queries, layout.piece * layout.sharers),
            keys=keys,
            distance=position - first,
            window=problem.window,
            oldest=tokens - problem.window,
            queries=queries,
            queries_a_token=group,
        )
        script.command(team.keys, (*job, *problem.constants(problem.value_scale)))
        pitch = problem.pitches[Q]
        script.send(
            team.values, Q, token * pitch + head * of.query_bytes, group * of.query_bytes, [(tokens, pitch)]
        )
        if padding := -queries * of.query_bytes % layout.object_bytes:
            script.send(team.values, Q, 0, padding)
        self.send_cache(team, head * problem.kv_heads // problem.heads, first, job.spans * layout.block)
        (results,), size = team.results, 2 * of.depth
        script.receive(
            results,
            OUT,
            (token * problem.heads + head) * size,
            group * size,
            [(tokens, problem.heads * size)],
        )
        self.drop(results, OUT, job.pieces * results.nbytes - queries * size)

"""The pass that turns a plan's arithmetic into steps of the rows unit.

It goes through the steps in order. The result of arithmetic stays *pending*, as a graph, until some other
step or the caller needs it in memory. Only then is its whole graph declared, as one step if that fits.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from iron.backends import base
from iron.backends.buffers import Role, Store, View
from iron.dataflow import Int
from iron.dataflow.device import LIMITS
from iron.dataflow.patterns.wiring import Grid
from iron.errors import DesignError
from iron.formats.dtypes import F32, U8
from iron.operators.formula import graph
from iron.operators.formula.assemble import FormulaWork, StoreFirstError, assemble, strided
from iron.operators.formula.dense import dense_product
from iron.operators.formula.graph import BROADCASTING, Node, Value
from iron.operators.formula.task import FormulaTask
from iron.operators.formula.trials import FormulaOrigin
from iron.operators.rows.interpreter import Opcode
from iron.operators.rows.task import RowsOperator, all_grids
from iron.program import Array, CoreStep, HostStep, Plan, Step, add_pass
from iron.program.arithmetic import BOOL, REDUCTIONS, Operation
from iron.program.parameters import Computed
from iron.program.views import broadcast, identity, is_whole

_MOST_NODES = 60  # No step holds a larger graph, so a longer chain is cut before it grows further.
_MANY_VALUES = 1 << 18  # From here on, a further step costs less than the many short jobs of a held input.


@add_pass
def fuse_formulas(plan: Plan) -> Plan:
    if not any(map(_is_arithmetic, plan.steps)):
        return plan
    with plan.rewriting() as fused:
        _Fuser(fused, plan.steps).run()
    return fused


def _is_arithmetic(step: Step) -> bool:
    return isinstance(step, CoreStep) and isinstance(step.task, Operation)


def _is_fusible(step: Step) -> bool:
    return isinstance(step, CoreStep) and isinstance(step.task, Operation) and step.task.name != "matmul"


class _Unwritten(NamedTuple):
    """`view` is all of a store, and should hold the values of `node`. `caller` is the operator, if any."""

    node: Node
    view: View
    caller: Any


class _Fuser:
    def __init__(self, plan: Plan, steps: list[Step]) -> None:
        self.plan, self.steps = plan, steps
        self.pending: dict[Store, _Unwritten] = {}
        self.leaves: dict[Store, dict[Any, Node]] = {}
        self.words: dict[Computed, Int] = {}
        self.last_use = {view.store: i for i, step in enumerate(steps) for view in step.views}
        self.needed_in_memory = {view.store for s in steps if not _is_fusible(s) for view in s.inputs}
        self.settling: set[Store] = set()
        self.index = 0

    def run(self) -> None:
        for self.index, step in enumerate(self.steps):  # noqa: B020
            if isinstance(step, CoreStep) and isinstance(step.task, Operation):
                self._take(step, step.task)
            elif not self._takes_copy(step):
                self._prepare_for(step.inputs, step.outputs)
                self.plan.keep(step)
            self.pending = {store: each for store, each in self.pending.items() if self._is_used_later(store)}
        while self.pending:
            self._settle(next(iter(self.pending)))

    def _is_used_later(self, store: Store) -> bool:
        return store.role is not Role.SCRATCH or self.last_use[store] > self.index

    # Building graphs.

    def _take(self, step: CoreStep, operation: Operation) -> None:
        (out,) = step.outputs
        if operation.name == "matmul":
            self._multiply(step)
            return
        node = self._node(operation, step.inputs, out)
        pending = self.pending[out.store] = _Unwritten(node, out, getattr(step.origin, "op", None))
        if len(node.walk()) > _MOST_NODES and (part := self._part_to_store(node, None)):
            self._store(part, pending.caller)

    def _multiply(self, step: CoreStep) -> None:
        x, w, out = step.views
        stored = self.pending[x.store].node.stored if x.store in self.pending and is_whole(x) else None
        if stored is None or (stored.shape, stored.dtype) != (x.shape, x.dtype):
            self._settle(x.store)
            stored = Array.of(x)
        result = dense_product(self.plan, stored, Array.of(w), Array.of(out), self.steps)
        if result.where.store is not out.store:
            self.pending[out.store] = _Unwritten(self._read(result.where), out, None)

    def _node(self, operation: Operation, inputs: tuple[View, ...], out: View) -> Any:
        name, numbers = operation.name, operation.numbers
        if name in REDUCTIONS:
            (x,) = inputs
            return graph.reduced(name, self._read(x), x.shape[-1]) if x.size else graph.filled(out.size, 0)
        nodes = iter([self._broadcast(view, out.shape) for view in inputs])
        if name == "astype":
            return next(nodes) if out.dtype == F32 else graph.rounded(next(nodes), out.dtype)
        if name == "power":
            base, exponent = numbers
            return (
                graph.power(next(nodes), exponent) if base is None else graph.exponential(base, next(nodes))
            )
        if name == "add" and out.dtype == BOOL:
            name = "logical_or"
        operands: list[Value] = [next(nodes) if each is None else graph.number(each) for each in numbers]
        return graph.ELEMENTWISE[name](*operands)

    def _read(self, view: View) -> Node:
        if pending := self.pending.get(view.store):
            if is_whole(view) and view.dtype == pending.view.dtype:
                return pending.node
            self._settle(view.store)
        known, key = self.leaves.setdefault(view.store, {}), identity(view)
        if key not in known:
            array = Array.of(view)
            known[key] = graph.leaf(array if strided(view) else self.plan.dense(array))
        return known[key]

    def _broadcast(self, view: View, shape: tuple[int, ...]) -> Node:
        """Repeat each value along the last axes, and then all of them along the first."""
        own = (1,) * (len(shape) - view.ndim) + view.shape
        kept = [axis for axis, count in enumerate(own) if count > 1]
        start, stop = (kept[0], kept[-1] + 1) if kept else (0, 0)
        if own[start:stop] != shape[start:stop]:  # It is repeated along an axis in the middle.
            self._settle(view.store)
            return self._read(self.plan.dense(Array.of(broadcast(view, shape))).where)
        node = self._read(view)
        if (length := math.prod(shape[stop:])) > 1:
            node = Node(Opcode.SPREAD, node.size * length, (node,), length)
        if (times := math.prod(shape[:start])) > 1:
            node = Node(Opcode.COLUMNS, node.size * times, (node,))
        return node

    def _takes_copy(self, step: Step) -> bool:
        """Let a formula write where its result would be copied to. Say whether this step was such a copy."""
        if not (isinstance(step, HostStep) and step.function is base.copy):
            return False
        source, to = step.views
        pending = self.pending.get(source.store)
        if not (pending and is_whole(source) and source.dtype == pending.view.dtype and to.is_contiguous):
            return False
        if to.store.role is Role.SCRATCH and is_whole(to):  # After `h += y`, the chain goes on.
            self.pending[to.store] = pending._replace(view=to)
        else:
            self._settle(to.store)
            self._write(pending.node, Array.of(to), pending.caller)
        return True

    # Declaring steps.

    def _prepare_for(self, reads: Iterable[View], writes: tuple[View, ...]) -> None:
        for view in (*reads, *writes):
            self._settle(view.store)
        for view in writes:
            self._save_readers_of(view.store)

    def _save_readers_of(self, store: Store) -> None:
        """Before a store is written, compute all that is pending and needs its old values."""
        for pending in reversed(list(self.pending.values())):
            if any(_is_in(node, store) for node in pending.node.walk()):
                self._store(pending.node, pending.caller)
        self.leaves.pop(store, None)

    def _settle(self, store: Store) -> None:
        """Put a pending result in its store."""
        if (pending := self.pending.get(store)) and store not in self.settling:
            result = Array.of(pending.view)
            self.settling.add(store)
            self._write(pending.node, result, pending.caller)
            self.settling.remove(store)
            del self.pending[store]
            if pending.node.stored is None:
                pending.node.stored = result

    def _store(self, node: Node, caller: Any) -> None:
        """Compute a node into scratch, unrounded, so that its users need only read it."""
        result = self.plan.scratch((node.size,), F32)
        self._write(node, result, caller)
        node.stored = result

    def _write(self, root: Node, out: Array, caller: Any) -> None:
        self._store_shared_parts(root)
        self._save_readers_of(out.where.store)
        work, inputs = self._assemble(root, out.dtype, caller)
        task = FormulaTask(_grids(caller, self.plan.target), work)
        label = type(caller).__name__ if caller else "Formula"
        origin = FormulaOrigin(label, self.plan.backend, self.plan.target)
        reads = tuple(_spanned(each.where) for each in inputs)
        self.plan.keep(CoreStep(task, reads, (out.where, self.plan.scratch((0,), U8).where), origin))

    def _store_shared_parts(self, root: Node) -> None:
        """Compute first, and so only once, the parts of this graph that later steps need too."""
        for node in root.walk()[:-1]:
            for store, pending in list(self.pending.items()):
                if pending.node is node and node.stored is None and self._is_used_later(store):
                    if store.role is not Role.SCRATCH or store in self.needed_in_memory:
                        self._settle(store)
                    else:
                        self._store(node, pending.caller)

    def _assemble(self, root: Node, dtype: np.dtype, caller: Any) -> tuple[FormulaWork, list[Array]]:
        """Store parts of the graph until the rest fits one step."""
        while True:
            try:
                assembled = assemble(root, dtype, self._word)
            except StoreFirstError as error:
                self._store(error.node, caller)
                continue
            part = self._part_to_store(root, assembled[0] if assembled else None)
            if part is None:
                assert assembled is not None
                return assembled
            self._store(part, caller)

    def _part_to_store(self, root: Node, work: FormulaWork | None) -> Node | None:
        """If the whole does not fit a step, or would be slow, choose the part that leaves least to do."""
        if work and not _is_slow(work):
            return None
        parts = sorted(root.walk()[:-1], key=lambda part: len(root.walk(without=part)))
        for part in parts:
            if part.stored is None and part.opcode not in BROADCASTING:
                own = self._work_alone(part)
                if own and not _is_slow(own) and (work is None or len(own.operands) > 1):
                    return part
        if work:
            return None
        # One operation is left, on inputs that are awkward to hold. Plain f32 values always fit.
        parts.sort(key=lambda part: part.stored is not None)
        return next(part for part in parts if not _is_plain(part))

    def _work_alone(self, node: Node) -> FormulaWork | None:
        try:
            assembled = assemble(node, F32, self._word)
        except StoreFirstError:
            return None
        return assembled[0] if assembled else None

    def _word(self, value: int | Computed) -> Int:
        if isinstance(value, Computed) and value not in self.words:
            self.words[value] = self.plan.parameter(value)
        return self.words[value] if isinstance(value, Computed) else value


def _grids(caller: Any, target: str) -> tuple[Grid, ...]:
    if not isinstance(caller, RowsOperator):
        return all_grids(target)
    # The interpreter has one size of tile, but what no core could hold is a mistake as for any operator.
    if (tile := caller.tile_size or 0) * F32.itemsize > LIMITS["core"].memory:
        raise DesignError(f"a tile of {tile:,} values does not fit a core; choose a smaller tile_size")
    return caller.grids


def _is_slow(work: FormulaWork) -> bool:
    return work.holds_values and work.size >= _MANY_VALUES


def _is_in(node: Node, store: Store) -> bool:
    return node.stored is not None and node.stored.where.store is store


def _is_plain(node: Node) -> bool:
    return node.stored is not None and node.stored.dtype == F32 and node.stored.where.is_contiguous


def _spanned(view: View) -> View:
    """Return all the bytes from a view's first to its last, over which the transfers then stride."""
    return view if view.is_contiguous else View.of(view.store, view.offset, view.span)

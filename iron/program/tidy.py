"""Making recorded steps fewer, and keeping the host's away from between those of the cores."""

from collections.abc import Collection, Sequence

import numpy as np

from iron.backends.buffers import Resident
from iron.backends.schedule import BYTE, Host, Role, Store, View
from iron.dataflow import Expression
from iron.program.tasks import Recorded, Work


def tidy(steps: Sequence[Recorded], results: Collection[Store]) -> list[Recorded]:
    steps = _folded(_pruned(steps, results), results)
    return _outward(_outward(steps, spare_state=True)[::-1], spare_state=False)[::-1]


def _stores(views: Sequence[View]) -> set[Store]:
    return {view.store for view in views}


def _pruned(steps: Sequence[Recorded], results: Collection[Store]) -> list[Recorded]:
    """Without the steps and the outputs that nobody reads."""
    needed, kept = set(results), []
    for step in steps[::-1]:
        unused = frozenset(
            i for i, v in enumerate(step.outputs) if v.store.role is Role.SCRATCH and v.store not in needed
        )
        if len(unused) == len(step.outputs):
            continue
        if unused and isinstance(step, Work):
            outputs = (
                View.of(Store(Role.SCRATCH, 0)) if i in unused else v for i, v in enumerate(step.outputs)
            )
            step = step._replace(task=step.task.without(unused), outputs=tuple(outputs))
        needed |= _stores(step.inputs)
        kept.append(step)
    return kept[::-1]


def _folded(steps: Sequence[Recorded], results: Collection[Store]) -> list[Recorded]:
    """Scratch that only the host writes, and only from constants, is a constant too."""
    varying: set[Store] = set(results)

    def is_constant(step: Recorded) -> bool:
        return (
            isinstance(step, Host)
            and not step.designs
            and all(v.store.role in (Role.CONSTANT, Role.SCRATCH) for v in step.views)
            and not any(v.store in varying or isinstance(v.offset + v.size, Expression) for v in step.views)
        )

    read: set[Store] = set()
    for step in steps:
        varying |= read & _stores(step.outputs)
        read |= _stores(step.inputs)
    while more := {v.store for step in steps if not is_constant(step) for v in step.outputs} - varying:
        varying |= more
    made: dict[Store, np.ndarray] = {}
    kept = []
    for step in steps:
        if not (isinstance(step, Host) and is_constant(step)):
            kept.append(step)
            continue
        made |= {s: np.zeros(s.nbytes, BYTE) for s in _stores(step.views) if not s.buffer and s not in made}
        step.function(*(v.over(v.store.buffer.data if v.store.buffer else made[v.store]) for v in step.views))
    for store, data in made.items():
        store.role, store.buffer = Role.CONSTANT, Resident(data)
    return kept


def _outward(steps: Sequence[Recorded], spare_state: bool) -> list[Recorded]:
    """Host steps go first, where nothing before them stands in the way.

    With `spare_state`, not those that write an Array, since a later one may yet refuse its input.
    """
    first, rest = [], []
    written, touched = set[Store](), set[Store]()
    for step in steps:
        outputs = _stores(step.outputs)
        is_free = not (written & _stores(step.inputs) or touched & outputs)
        if (
            isinstance(step, Host)
            and is_free
            and not (spare_state and any(s.role is Role.STATE for s in outputs))
        ):
            first.append(step)
        else:
            rest.append(step)
            written |= outputs
            touched |= _stores(step.views)
    return [*first, *rest]

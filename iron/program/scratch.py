"""A program's own arrays lie in one store, where those that are never live together overlap."""

from collections.abc import Sequence
from dataclasses import replace

from iron.backends.layout import aligned
from iron.backends.schedule import Cores, Role, Step, Store, View
from iron.program.edges import extent


def share_scratch(steps: Sequence[Step]) -> list[Step]:
    sizes: dict[Store, int] = {}
    last: dict[Store, int] = {}
    for index, step in enumerate(steps):
        reaches = step.design.sequence.arguments if isinstance(step, Cores) else [0] * len(step.views)
        for view, nbytes in zip(step.views, reaches, strict=True):
            if (store := view.store).role is Role.SCRATCH:
                sizes[store] = aligned(max(sizes.get(store, store.nbytes), extent(view, nbytes)))
                last[store] = index
    whole, offsets = Store(Role.SCRATCH, 0), dict[Store, int]()
    live: list[Store] = []

    def move(views: tuple[View, ...]) -> tuple[View, ...]:
        for store in (view.store for view in views if view.store in sizes and view.store not in offsets):
            offsets[store] = _first_gap([(offsets[other], sizes[other]) for other in live], sizes[store])
            whole.nbytes = max(whole.nbytes, offsets[store] + sizes[store])
            live.append(store)
        return tuple(
            replace(v, store=whole, offset=offsets[v.store] + v.offset) if v.store in sizes else v
            for v in views
        )

    moved: list[Step] = []
    for index, step in enumerate(steps):
        if isinstance(step, Cores):
            moved.append(Cores(step.design, move(step.views)))
        else:
            moved.append(step._replace(inputs=move(step.inputs), outputs=move(step.outputs)))
        live[:] = [store for store in live if last[store] > index]
    return moved


def _first_gap(taken: list[tuple[int, int]], nbytes: int) -> int:
    start = 0
    for offset, size in sorted(taken):
        if offset - start >= nbytes:
            break
        start = max(start, offset + size)
    return start

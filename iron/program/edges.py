"""On the NPU nothing stops a DMA at the end of an array, and it moves only whole words.

An array gets room behind it for what steps read and write there. A slice has neighbours instead.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from iron.backends.schedule import Cores, Host, Role, Step, Store, View, copy
from iron.dataflow import Design, Expression, Int, RuntimeSequence, Transfer, Wait, check_step
from iron.dataflow.device import WORD
from iron.dataflow.expression import same
from iron.dataflow.patterns.script import numbered
from iron.dataflow.query import bind, written_arguments
from iron.errors import DesignError
from iron.program.views import may_overlap

SLACK = 256 << 10  # for a step whose reach beyond its input depends on the parameters


def extent(view: View, nbytes: Int) -> int:
    """How large the store must be, if a step takes `nbytes` from the start of this view."""
    if isinstance(end := view.offset + nbytes, int):
        return end
    beyond = nbytes - view.nbytes
    return view.store.nbytes + (SLACK if isinstance(beyond, Expression) else max(beyond, 0))


def exact(step: Cores, values: Sequence[int]) -> list[Step]:
    """The step, so that it writes nothing beside its outputs. Where its DMAs cannot, the host copies."""
    before: list[Step] = []
    after: list[Step] = []
    written = written_arguments(step.design.sequence)
    spans = list(zip(step.views, step.design.sequence.arguments, strict=True))
    reads = [
        View.of(view.store, view.offset, size) for i, (view, size) in enumerate(spans) if i not in written
    ]
    for i, (view, nbytes) in enumerate(spans):
        is_aligned = same(view.offset % WORD, 0) or same(nbytes, 0)
        if is_aligned and i not in written:
            continue
        if is_aligned and not any(may_overlap(view, read) for read in reads):
            stays_within = isinstance(beyond := nbytes - view.nbytes, int) and beyond <= 0
            if stays_within or same(view.offset + view.nbytes, view.store.nbytes):
                continue
            if clipped := _clipped(step, i, values):
                step = clipped
                continue
        own = Store(Role.SCRATCH, view.store.nbytes if isinstance(view.nbytes, Expression) else view.nbytes)
        between = replace(view, store=own, offset=0)
        if i in written:
            after.append(Host(copy, (between,), (view,)))
        else:
            before.append(Host(copy, (view,), (between,)))
        step = Cores(step.design, (*step.views[:i], between, *step.views[i + 1 :]))
    return [*before, step, *after]


def _clipped(step: Cores, argument: int, values: Sequence[int]) -> Cores | None:
    """With all that goes beyond this output sent to scratch."""
    limit, sequence = step.views[argument].nbytes, step.design.sequence
    steps: list[Transfer | Wait] = []
    pieces: dict[str, deque[int]] = {}  # of each transfer that has yet to be awaited
    dumped: Counter[int] = Counter()
    for each in sequence.steps:
        if isinstance(each, Wait):
            steps += [each] * pieces[each.fifo.name].popleft()
        elif isinstance(each, Transfer):
            parts = _cut(each, limit, len(step.views), dumped) if each.argument == argument else [each]
            if parts is None:
                return None
            pieces.setdefault(each.fifo.name, deque()).extend([len(parts)] * each.token)
            steps += parts
        else:
            steps.append(each)
    sizes = (*sequence.arguments[:argument], limit, *sequence.arguments[argument + 1 :], dumped[0])
    design = Design(step.design.image, RuntimeSequence(sizes, tuple(numbered(steps))))
    try:
        check_step(bind(design, values))
    except DesignError:  # the queue is full, or the output is no whole number of words
        return None
    return Cores(design, (*step.views, View.of(Store(Role.SCRATCH, dumped[0]))))


def _cut(transfer: Transfer, limit: Int, dump: int, dumped: Counter[int]) -> list[Transfer] | None:
    over, length = transfer.end - limit, transfer.length
    if isinstance(over, int) and over <= 0:
        return [transfer]
    if not (isinstance(over, int) and isinstance(length, int) and same(transfer.nbytes, length)):
        return None
    rest = replace(transfer, argument=dump, offset=dumped[0], length=min(over, length))
    dumped[0] += min(over, length)
    return [replace(transfer, length=length - over), rest] if over < length else [rest]

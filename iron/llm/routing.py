"""Running a model with experts: a program from each router to the next, and the host's choice between them.

For one token, a program takes the chosen experts as int arguments, which only move where it reads their
weights. For more, the tokens are grouped by expert, so that each expert's weights are read once.
"""

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import Any

import numpy as np

from iron.dataflow import Design
from iron.errors import NonFiniteError
from iron.formats.dtypes import BF16, F32
from iron.formats.packing import round_up
from iron.llm.cache import CacheInput
from iron.llm.experts import Choice, ExpertMLP, RoutedBlock, Routing
from iron.llm.layers import TokenContext
from iron.llm.network import DecoderNetwork
from iron.operators import Combine
from iron.program import Array, Cost, MeasuredStep, Program, SharedImages

_EXPERTS_A_CALL = 4  # So many with the same number of rows share a call. Each size is recorded once.
_MOST_GEMV_ROWS = 8

_Call = Callable[..., Any]  # This calls a program with some arguments, or only notes them down.
_Chooser = Callable[[ExpertMLP, np.ndarray], Choice]


class RoutedProgram:
    """This is called and costed as a Program is. Without `has_head` it only fills the cache."""

    def __init__(
        self,
        network: DecoderNetwork,
        context: Callable[[Any, CacheInput], TokenContext],
        combine: Combine,
        has_head: bool,
    ) -> None:
        self._network, self._context, self._combine, self._has_head = network, context, combine, has_head
        self._routed = network.routed
        if not has_head and self._routed[-1][0] == len(network.blocks) - 1:
            self._routed = self._routed[:-1]  # No cache depends on what the last layer's experts give.
        # One token's programs share an image. Those of a block switch images anyway.
        self._images = SharedImages()
        self._for_one, self._for_many = self._programs(self._images), self._programs(None)
        self._has_images = False

    def __call__(self, *inputs: Any) -> Any:
        self._share_images(inputs)
        is_cpu = self._combine.backend == "cpu"
        return self._walk(lambda program, *arguments: program(*arguments), _choose, *inputs, is_cpu=is_cpu)

    def cost(self, *inputs: Any) -> Cost:
        """Assume that the tokens spread evenly over the experts."""
        return reduce(operator.add, (program.cost(*arguments) for program, arguments in self._calls(inputs)))

    def verify(self, *inputs: Any) -> bool:
        """Verify each program, and run it too, since the next one needs its results."""

        def verified(program: Program, *arguments: Any) -> Any:
            program.verify(*arguments)
            return program(*arguments)

        self._share_images(inputs)
        self._walk(verified, _choose, *inputs)
        return False  # Nothing is left to run.

    def measure(self, *inputs: Any) -> list[MeasuredStep]:
        return [step for program, arguments in self._calls(inputs) for step in program.measure(*arguments)]

    @property
    def has_left_npu(self) -> bool:
        return all(program.has_left_npu for program in self._for_one)

    def designs(self, *inputs: Any) -> list[Design]:
        return [each for program, arguments in self._calls(inputs) for each in program.designs(*arguments)]

    def all_designs(self, *inputs: Any) -> list[Design]:
        calls = self._calls(inputs)
        if len(inputs[0]) > 1:  # An expert may get few tokens or many, which need different cores.
            for _, block in self._routed:
                shapes = ((1, rows, block.experts.hidden) for rows in (1, 2 * _MOST_GEMV_ROWS))
                calls += [(block.experts.program, (np.zeros(shape, BF16), (0,))) for shape in shapes]
        return [each for program, arguments in calls for each in program.all_designs(*arguments)]

    def _programs(self, images: SharedImages | None) -> list[Program]:
        stages = [Program(partial(self._to_next_router, *each), images=images) for each in self._routed]
        return [Program(self._to_first_router, images=images), *stages]

    def _share_images(self, inputs: Sequence[Any]) -> None:
        """Threads that race here add the same units, which does no harm."""
        if len(inputs[0]) == 1 and not self._has_images:
            for program, arguments in self._trace(inputs):
                self._images.add(program.plan(*arguments))
            self._has_images = True

    def _calls(self, inputs: Sequence[Any]) -> list[tuple[Program, tuple[Any, ...]]]:
        self._share_images(inputs)
        return self._trace(inputs)

    def _trace(self, inputs: Sequence[Any]) -> list[tuple[Program, tuple[Any, ...]]]:
        calls = []

        def note(program: Program, *arguments: Any) -> Any:
            calls.append((program, arguments))
            results = program.plan(*arguments).results
            zeros = [None if each is None else Array.zeros(each.shape, each.dtype) for each in results]
            return zeros if len(zeros) > 1 else zeros[0]

        self._walk(note, _spread_evenly, *inputs)
        return calls

    def _walk(
        self,
        call: _Call,
        choose: _Chooser,
        x: np.ndarray,
        angles: Any,
        cache: CacheInput,
        out: Array | None,
        *,
        is_cpu: bool = False,
    ) -> Any:
        start, *stages = self._for_one if len(x) == 1 else self._for_many
        result = call(start, x, angles, cache)
        for (_, block), stage in zip(self._routed, stages, strict=True):
            routing = Routing(*result)
            chosen, shares = choose(block.experts, routing.logits.numpy()[: cache.tokens])
            weights = np.zeros((len(x), chosen.shape[1]), F32)
            weights[: len(shares)] = shares
            rows: Array | np.ndarray
            if len(x) == 1:
                rows, numbers = routing.inputs, tuple(chosen[0].tolist())
            else:
                rows, numbers = _by_expert(call, block.experts, routing.inputs.numpy(), chosen, is_cpu), ()
            result = call(stage, rows, numbers, weights, routing.x, routing.beside, angles, cache, out)
        return result

    def _to_first_router(self, x: Array, angles: Any, cache: CacheInput) -> Any:
        return self._ending(self._network.start(x, self._context(angles, cache)), 0, None)

    def _to_next_router(
        self,
        layer: int,
        block: RoutedBlock,
        rows: Array,
        chosen: tuple[int, ...],
        weights: Array,
        x: Array,
        beside: Array | None,
        angles: Any,
        cache: CacheInput,
        out: Array | None,
    ) -> Any:
        """`rows` is the input of the `chosen` experts, or with none their results, [T * used, hidden]."""
        results = block.experts(rows, chosen).reshape(len(chosen), -1) if chosen else rows
        h, x = block.finish(self._combine(results, weights), x, beside)
        return self._ending(
            self._network.resume(layer + 1, h, x, self._context(angles, cache)), layer + 1, out
        )

    def _ending(self, result: Array | Routing, layer: int, out: Array | None) -> Any:
        """Give what the program that began at `layer` returns."""
        if any(at >= layer for at, _ in self._routed):
            return tuple(result)
        return (
            self._network.logits(result, out) if self._has_head and not isinstance(result, Routing) else None
        )


def _choose(experts: ExpertMLP, logits: np.ndarray) -> Choice:
    if not np.isfinite(logits).all():
        raise NonFiniteError(
            "a router's logits are not finite: the weights may be damaged, or a value overflowed"
        )
    return experts.choose(logits)


def _spread_evenly(experts: ExpertMLP, logits: np.ndarray) -> Choice:
    chosen = np.arange(len(logits) * experts.sizes.used).reshape(len(logits), -1) % experts.sizes.total
    return Choice(chosen, np.zeros(chosen.shape, F32))


def _by_expert(
    call: _Call, experts: ExpertMLP, inputs: np.ndarray, chosen: np.ndarray, is_cpu: bool
) -> np.ndarray:
    """Give each token's results from its experts, [T * used, hidden]. Those of padding rows are zeros."""
    used = chosen.shape[1]
    results = np.zeros((len(inputs) * used, inputs.shape[1]), BF16)
    # A token's bits in a block must not depend on how many others chose its expert.
    needs_gemm = (experts.gate_up.takes_bf16 or experts.down.takes_bf16) and not is_cpu
    least = _MOST_GEMV_ROWS + 1 if needs_gemm and len(inputs) > _MOST_GEMV_ROWS else 1
    for rows, group in _groups(chosen.ravel(), least):
        x = np.zeros((len(group), rows, inputs.shape[1]), BF16)
        for own, slots in zip(x, group.values(), strict=True):
            own[: len(slots)] = inputs[slots // used]
        y = np.asarray(call(experts.program, x, tuple(group)))
        for own, slots in zip(y, group.values(), strict=True):
            results[slots] = own[: len(slots)]
    return results


def _groups(chosen: np.ndarray, least_rows: int) -> Iterator[tuple[int, dict[int, np.ndarray]]]:
    """Yield the padded rows of a call, and for each of its experts the places in `chosen` that name it."""
    places = np.split(np.argsort(chosen, kind="stable"), np.cumsum(np.bincount(chosen))[:-1])
    # In this order, the NPU switches only once from the cores for few rows to those for many.
    busy = sorted(
        ((expert, own) for expert, own in enumerate(places) if len(own)), key=lambda each: len(each[1])
    )
    for rows, run in groupby(busy, lambda each: _padded(max(len(each[1]), least_rows))):
        alike = list(run)
        while alike:
            count = _EXPERTS_A_CALL if len(alike) >= _EXPERTS_A_CALL else 1
            yield rows, dict(alike[:count])
            del alike[:count]


def _padded(rows: int) -> int:
    if rows <= _MOST_GEMV_ROWS:
        return 1 << (rows - 1).bit_length()
    return round_up(rows, max(16, 1 << (rows - 1).bit_length() >> 3))

"""What a call costs on the NPU: its counts are exact, and its time is modelled."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from iron.backends.schedule import Cores, Host
from iron.dataflow import Design, ObjectFifo, Transfer
from iron.dataflow.query import bind, known
from iron.program.cycles import busiest_core
from iron.program.dispatches import prefetches
from iron.program.linking import Linked, Placed
from iron.program.model import COMPUTE_FACTOR, NPUS, gap_seconds, moving_seconds, shim_bytes


@dataclass(frozen=True)
class StepCost:
    """`dispatch` counts from 1, and is None for a step of the host, whose time is not modelled."""

    operator: str
    unit: str
    dispatch: int | None
    dram_bytes: int = 0
    seconds: float = 0
    limit: str = ""


class Cost:
    """Nothing runs to count. For `seconds` and `steps`, `sim` first times each kind of kernel on a sample."""

    def __init__(
        self, calls: Sequence[tuple[Linked, Sequence[int]]], designs: Sequence[Design], target: str
    ) -> None:
        self.target, self._calls, self._designs = target, calls, designs
        self.dispatches = len(designs)
        # When calls repeat, the step from the last image back to the first counts too.
        self.image_switches = sum(
            design.image is not designs[i - 1].image for i, design in enumerate(designs)
        )
        self.host_steps = sum(isinstance(step, Host) for linked, _ in calls for step in linked.steps)
        self.dram_bytes = sum(sum(shim_bytes(design).values()) for design in designs)
        self._steps: list[StepCost] | None = None

    def __add__(self, other: "Cost") -> "Cost":
        """Of one call and then the other."""
        return Cost([*self._calls, *other._calls], [*self._designs, *other._designs], self.target)

    @property
    def steps(self) -> list[StepCost]:
        if self._steps is None:
            self._steps = list(self._model())
        return self._steps

    @property
    def seconds(self) -> float:
        npu = NPUS[self.target]
        fixed = self.dispatches * npu.dispatch_seconds + self.image_switches * npu.switch_seconds
        return fixed + sum(step.seconds for step in self.steps)

    def __repr__(self) -> str:
        counts = ("dispatches", "image_switches", "host_steps", "dram_bytes")
        return f"Cost({', '.join(f'{name}={getattr(self, name)}' for name in counts)})"

    def __str__(self) -> str:
        """Steps that are alike share a row."""
        alike = Counter((s.operator, s.unit, s.dram_bytes, s.limit) for s in self.steps)
        rows = [("Operator", "Runs on", "Steps", "DRAM bytes", "Modelled µs", "Limit")]
        for key, count in alike.items():
            seconds = sum(s.seconds for s in self.steps if (s.operator, s.unit, s.dram_bytes, s.limit) == key)
            figures = (f"{count * key[2]:,}", f"{1e6 * seconds:,.1f}") if key[3] else ("", "")
            rows.append((*key[:2], str(count), *figures, key[3]))
        rows.append(
            ("Total", "", str(len(self.steps)), f"{self.dram_bytes:,}", f"{1e6 * self.seconds:,.1f}", "")
        )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join(
                f"{cell:{side}{width}}" for cell, side, width in zip(row, "<<>>><", widths, strict=True)
            )
            for row in rows
        ]
        notes = (
            f"Dispatches: {self.dispatches}. Image switches: {self.image_switches}. "
            f"Host steps: {self.host_steps}.",
            f"Modelled for {self.target}. The total has the dispatches and switches, but no host time.",
        )
        return "\n".join([*map(str.rstrip, lines), *notes])

    def _model(self) -> Iterator[StepCost]:
        number, npu = 0, NPUS[self.target]
        for linked, values, batch in ((*call, batch) for call in self._calls for batch in call[0].batches):
            placed = [linked.placed[i] for i in batch]
            if isinstance(host := placed[0].step, Host):
                yield StepCost(getattr(host.function, "__name__", "function"), "the host", None)
                for design in host.designs:
                    parts, nbytes = moving_seconds(design, npu), sum(shim_bytes(design).values())
                    number, limit = number + 1, max(parts, key=parts.__getitem__)
                    yield StepCost(
                        host.function.__name__, design.image.name, number, nbytes, parts[limit], limit
                    )
            else:
                yield from self._dispatch(placed, values, number := number + 1)

    def _dispatch(self, placed: list[Placed], values: Sequence[int], number: int) -> Iterator[StepCost]:
        """Within a step the cores, the channels and DRAM overlap fully. Steps overlap only by prefetching."""
        npu, steps = NPUS[self.target], [each.step for each in placed if isinstance(each.step, Cores)]
        designs = [bind(step.design, values) for step in steps]
        queued: list[list[tuple[Transfer, int]]] = [[] for _ in steps]
        for index, place, earlier in prefetches(steps):
            if isinstance(transfer := designs[index].sequence.steps[place], Transfer):
                queued[index].append((transfer, earlier))
        idle: list[float] = []  # how long DRAM is, in each step and the gap before it
        for each, design, waiting in zip(placed, designs, queued, strict=True):
            gap, early = gap_seconds(design, npu) * bool(idle), Counter[ObjectFifo]()
            for transfer, earlier in waiting:
                time = (sum(idle[earlier + 1 :]) + gap) / len(waiting)
                room = transfer.fifo.depth * transfer.fifo.nbytes
                early[transfer.fifo] = min(
                    known(transfer.nbytes), room, int(time * npu.dram_bytes_per_second)
                )
            parts = moving_seconds(design, npu, early)
            parts["compute"] = COMPUTE_FACTOR * busiest_core(each, design) / npu.clock_hz
            limit, nbytes = max(parts, key=parts.__getitem__), sum(shim_bytes(design).values())
            idle.append(max(gap + parts[limit] - nbytes / npu.dram_bytes_per_second, 0))
            assert each.work and each.group
            unit, grid = each.group.member(each.work.task) or each.group.members[0]
            image, label = unit.image(grid), each.work.origin.label if each.work.origin else ""
            where = f"{image.name}, {len(image.workers)} core{'s' * (len(image.workers) > 1)}"
            yield StepCost(label, where, number, nbytes, gap + parts[limit], limit)

"""Each operator's modelled cost on each NPU, against its targets."""

from dataclasses import dataclass

from iron.bench import SHAPE
from iron.bench.counts import busiest, extrapolate, sample_counts, slot_cycles
from iron.bench.model import NPUS, Estimate, estimate
from iron.bench.targets import most_cycles, must_wait_for_dram
from iron.operators import OPERATORS, Case

# Cases that have a target, but that the registry lacks.
_FURTHER_CASES = {
    "quantize_mx": (Case("e5m2", {"element": "e5m2"}), Case("e2m1", {"element": "e2m1"})),
    "convert_fp8": (
        Case("bf16 to e5m2", {"dtype": "e5m2"}),
        Case("e5m2 to bf16", {"dtype": "bf16"}, {"source": "e5m2"}),
    ),
    "dynamic_int8_matmul": (Case("int4 GEMV, groups of 32", variant={"group_size": 32}),),
}


@dataclass(frozen=True)
class Modelled:
    """Cycles are per element and core, padding included. A matmul's elements are multiply-adds."""

    operator: str
    case: str
    target: str
    cycles: float
    slots: dict[str, float]
    busiest: list[str]
    dram_bytes: int
    dispatches: int
    time: Estimate
    doubled: Estimate  # with the cycles doubled, as real loops take longer than their bound
    cycles_goal: float | None
    cycles_met: bool | None
    dram_limited_met: bool | None  # whether DRAM still limits `doubled`, where that is a goal


def cases(name: str) -> list[Case]:
    return list(
        {case.label: case for case in (*OPERATORS[name].cases, *_FURTHER_CASES.get(name, ()))}.values()
    )


def model(name: str, case: Case, target: str, shape: tuple[int, int]) -> Modelled:
    op = OPERATORS[name](**case.options, backend="sim", target=target)
    sample, inputs = sample_counts(op, case.variant, shape[1]), op.example(shape, **case.variant)
    runs = [extrapolate(sample, design) for design in op.designs(*inputs)]
    kernels = [kernel for run in runs for core in run.cores.values() for kernel in core.kernels.values()]
    elements, variant = op.elements(*inputs), op.variant(*inputs)
    cycles = sum(kernel.cycles for kernel in kernels) / elements
    slots = {slot: busy / elements for slot, busy in slot_cycles(kernels).items()}
    goal, doubled = most_cycles(op, variant).get(target), estimate(runs, NPUS[target], compute_factor=2)
    if shape != SHAPE:
        goal = None
    is_judged = (target, shape) == ("npu2", SHAPE) and must_wait_for_dram(op, variant)
    return Modelled(
        operator=type(op).__name__,
        case=case.label,
        target=target,
        cycles=cycles,
        slots=slots,
        busiest=busiest(slots),
        dram_bytes=sum(run.dram_read + run.dram_written for run in runs),
        dispatches=len(runs),
        time=estimate(runs, NPUS[target]),
        doubled=doubled,
        cycles_goal=goal,
        cycles_met=None if goal is None else cycles <= goal,
        dram_limited_met=doubled.limit == "DRAM" if is_judged else None,
    )

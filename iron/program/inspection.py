"""What can be done with a recording without running it. Programs and operators share this."""

from collections.abc import Sequence

from iron.backends import get_builder
from iron.backends.schedule import Cores
from iron.dataflow import Design, check, to_mlir
from iron.dataflow.query import bind
from iron.program.cost import Cost
from iron.program.recording import Recording
from iron.program.trials import trial_designs


def cost(recording: Recording, values: Sequence[int] | None = None) -> Cost:
    return Cost(
        [(recording.linked(), values or recording.values)], recording.designs(values), recording.target
    )


def mlir(recording: Recording, values: Sequence[int] | None = None) -> list[str]:
    """For each image, with the sequence of its first dispatch."""
    firsts = {design.image: design for design in recording.designs(values)[::-1]}
    designs = [firsts[image] for image in dict.fromkeys(d.image for d in recording.designs(values))]
    for design in designs:
        check(design)
    return [to_mlir(design) for design in designs]


def npu_designs(recording: Recording, values: Sequence[int] | None = None) -> list[Design]:
    """Those of the call, and of its first-run trials."""
    return list(dict.fromkeys([*recording.designs(values), *trial_designs(recording.linked())]))


def build(recording: Recording, values: Sequence[int] | None = None) -> None:
    builder = get_builder(recording.backend, recording.target)
    if builder.dispatches:
        designs = npu_designs(recording, values) if builder.name == "npu" else recording.designs(values)
    else:
        steps = recording.linked(builder).steps
        designs = [
            d
            for s in steps
            for d in ([bind(s.design, recording.values)] if isinstance(s, Cores) else s.designs)
        ]
    for design in {design.image: design for design in designs}.values():
        builder.compile(design)

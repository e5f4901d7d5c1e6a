"""The routines that a core of the rows unit may hold."""

import math
from dataclasses import dataclass

from iron.dataflow import Kernel, KernelSource
from iron.operators.common.kernels import source

# Each kernel of aie_kernels/generic/rows, in the order in which those of one stage run. The numbers are its
# operations on AIE2, with bf16, f32 and f16 inputs. docs/architecture.md has the method.
OPERATIONS = {
    "hold": (21, 34, 62),
    "add": (31, 33, 89),
    "trim": (30, 30, 30),
    "squares": (145, 178, 158),
    "peaks": (186, 188, 199),
    "roots": (69, 69, 69),
    "normalize": (118, 151, 132),
    "glu": (181, 228, 312),
    "rope": (136, 179, 264),
    "convert": (75, 110, 115),
    "groups": (203, 272, 281),
    "codes": (148, 166, 127),
}
_UNALIGNED = 300  # an allowance for RoPE's runs that begin anywhere: up to 10 loads of 18, and 3 stores of 40


@dataclass(frozen=True)
class Routine:
    """One kernel, specialised."""

    kind: str
    options: tuple[tuple[str, int | str], ...]

    @property
    def name(self) -> str:
        return "_".join(["rows", self.kind, *(str(value) for _, value in self.options)])

    @property
    def operations(self) -> int:
        inputs = {value for name, value in self.options if name != "y"}
        count = OPERATIONS[self.kind][2 if "f16" in inputs else "f32" in inputs]
        return count + _UNALIGNED * (("lanes", 1) in self.options)

    @property
    def kernel(self) -> Kernel:
        plain = source(f"rows/{self.kind}", **dict(self.options))
        return Kernel(self.name, KernelSource(plain.path, (*plain.defines, ("IRON_NAME", self.name))))


def lanes_for(*lengths: int) -> int:
    """How many values of such runs are aligned. A core loads at least 8, so 1 stands for all that is less."""
    lanes = math.gcd(32, *lengths)
    return lanes if lanes >= 8 else 1


def routine(kind: str, **options: int | str) -> Routine:
    return Routine(kind, tuple(options.items()))

"""Naming a kernel's source file and its -D values."""

from iron.dataflow import KernelSource
from iron.paths import KERNELS


def source(stem: str, **defines: int | str) -> KernelSource:
    """`tile=64` gives -DIRON_TILE=64. A string names an enumerator: `input="bf16"` is -DIRON_INPUT=kBf16."""
    values = {
        f"IRON_{name.upper()}": f"k{value.capitalize()}" if isinstance(value, str) else int(value)
        for name, value in defines.items()
    }
    return KernelSource(KERNELS / "generic" / f"{stem}.cc", tuple(sorted(values.items())))

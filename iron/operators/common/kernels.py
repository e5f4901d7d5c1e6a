"""Naming a kernel's source file and its -D values."""

from pathlib import Path

from iron.dataflow import KernelSource
from iron.paths import KERNELS


def source(stem: str | Path, **defines: int | str) -> KernelSource:
    """Name one of our kernels by its stem, or any file by its Path.

    `tile=64` gives -DIRON_TILE=64. A string names an enumerator: `input="bf16"` is -DIRON_INPUT=kBf16.
    """
    values = {
        f"IRON_{name.upper()}": f"k{value.capitalize()}" if isinstance(value, str) else int(value)
        for name, value in defines.items()
    }
    path = stem.absolute() if isinstance(stem, Path) else KERNELS / "generic" / f"{stem}.cc"
    return KernelSource(path, tuple(sorted(values.items())))

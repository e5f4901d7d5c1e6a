"""Where the C++ sources are."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent

# A wheel carries them inside the package; a checkout keeps them beside it.
KERNELS = _PACKAGE / "aie_kernels" if (_PACKAGE / "aie_kernels").is_dir() else _PACKAGE.parent / "aie_kernels"

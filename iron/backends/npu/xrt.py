"""Finding XRT and its Python binding, which a virtual environment usually does not see."""

import importlib
import importlib.util
import os
import shutil
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

from iron.backends.npu import hardware
from iron.backends.npu.hardware import Obstacle

INSTALL_XRT = (
    "install libxrt2 libxrt-npu2 libxrt-dev libxrt-utils libxrt-utils-npu python3-xrt from ppa:amd-team/xrt"
)


def _prefixes() -> list[Path]:
    chosen = os.environ.get("XILINX_XRT")
    return [*([Path(chosen)] if chosen else []), hardware.ROOT / "opt/xilinx/xrt"]


def find_program(name: str) -> Path | None:
    """One of XRT's programs, on PATH or in XRT's own folder."""
    folders = [os.environ.get("PATH", os.defpath), *(str(prefix / "bin") for prefix in _prefixes())]
    found = shutil.which(name, path=os.pathsep.join(folders))
    return Path(found).absolute() if found else None


def _binding_folders() -> list[Path]:
    system = ("usr/lib/python3*/dist-packages", "usr/lib*/python3.*/site-packages")
    return [
        *(prefix / "python" for prefix in _prefixes()),
        *(folder for pattern in system for folder in sorted(hardware.ROOT.glob(pattern))),
    ]


def _load(spec: ModuleSpec) -> ModuleType:
    # Only this module: the system's folder on sys.path would bring the system's NumPy along.
    module = importlib.util.module_from_spec(spec)
    assert spec.loader is not None
    spec.loader.exec_module(module)
    return sys.modules.setdefault("pyxrt", module)


def import_pyxrt() -> ModuleType | Obstacle:
    folders = _binding_folders()
    try:
        if "pyxrt" in sys.modules or importlib.util.find_spec("pyxrt"):
            return importlib.import_module("pyxrt")
        if (spec := PathFinder.find_spec("pyxrt", [str(folder) for folder in folders])) and spec.loader:
            return _load(spec)
    except (ImportError, OSError) as error:
        return Obstacle(
            f"pyxrt cannot be loaded ({error})",
            "run `source /opt/xilinx/xrt/setup.sh` if XRT is in that folder, or else reinstall XRT",
        )
    if foreign := next((path for folder in folders for path in sorted(folder.glob("pyxrt.*.so"))), None):
        return Obstacle(
            f"{foreign} was built for another Python than this {sys.version_info[0]}.{sys.version_info[1]}",
            "make the virtual environment with the Python in that file's name, usually /usr/bin/python3",
        )
    return Obstacle(
        "pyxrt, the Python binding of XRT, is not installed",
        f"{INSTALL_XRT} (pyxrt is in python3-xrt); if it is in an unusual folder, add that to PYTHONPATH",
    )

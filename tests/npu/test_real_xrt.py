"""Runs other tests of this folder again on Debian's XRT, with its real pyxrt and shim, over a mock driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.debian_xrt import PYTHON, DebianXrt, UnavailableError
from support.fake_toolchain import REAL_XCLBINUTIL

from iron.backends import cache

pytestmark = pytest.mark.extensive
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def xrt():
    try:
        return DebianXrt(ROOT / "build/debian-xrt").unpack()
    except UnavailableError as error:
        pytest.skip(f"Debian's XRT cannot be had: {error}")


def test_the_tests_marked_xrt_pass_on_the_real_one(xrt, tmp_path):
    mock = xrt.folder / "mock_driver.so"
    zig = [
        sys.executable,
        "-m",
        "ziglang",
        "cc",
        "-target",
        "x86_64-linux-gnu.2.36",
        "-shared",
        "-fPIC",
        "-O1",
    ]
    caches = dict.fromkeys(("ZIG_GLOBAL_CACHE_DIR", "ZIG_LOCAL_CACHE_DIR"), str(xrt.folder / "zig"))
    subprocess.run(
        [*zig, ROOT / "tests/support/mock_driver.c", "-o", mock], check=True, env=os.environ | caches
    )
    python = xrt.launcher(f"python{PYTHON}", preload=mock)
    ours = [folder for folder in sys.path if folder.endswith("site-packages")]
    env = {
        "PATH": os.defpath,
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests", xrt.wheels, *ours])),
        "PYTHONPYCACHEPREFIX": str(xrt.folder / "bytecode"),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "IRON_CACHE_DIR": str(cache.cache_dir()),
        REAL_XCLBINUTIL: str(xrt.launcher("xclbinutil")),
    }
    options = ["-p", "support.mock_driver", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'inner'}"]
    # Other files import packages that were built for our own Python.
    files = [file for file in (ROOT / "tests/npu").glob("test_*.py") if "mark.xrt" in file.read_text()]
    command = [python, "-m", "pytest", *options, "-m", "xrt", *files]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-2000:]

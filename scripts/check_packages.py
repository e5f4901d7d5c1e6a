"""Install the wheel, the sdist and the git URL into empty environments, and run `iron selftest` in each.

The self-test runs outside the checkout, with no torch, and with nothing on PATH, so with no system compiler.
The git URL installs the last commit.
"""

import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PROBE = """
import importlib.util, pathlib, iron
assert importlib.util.find_spec("torch") is None, "torch was installed"
assert (pathlib.Path(iron.__file__).parent / "py.typed").exists(), "py.typed is missing"
assert all(point.run().ok for point in iron.testing.sweep("unpack_int", sizes=[64], cases=1))
from iron.backends.doctor import diagnose
fixes = " ".join(finding.fix or "" for finding in diagnose())
assert "make " not in fixes and "requirements" not in fixes, f"a fix needs a checkout: {fixes}"
"""


def check(requirement: str) -> None:
    with tempfile.TemporaryDirectory(prefix="iron-package-") as name:
        folder = Path(name)
        venv.create(folder / "venv", with_pip=True)
        programs = folder / "venv" / "bin"
        subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", requirement], check=True)
        bare = {"PATH": str(programs), "IRON_CACHE_DIR": str(folder / "cache"), "IRON_BACKEND": "cpu"}
        for program, *arguments in (["python", "-c", PROBE], ["iron", "--version"], ["iron", "selftest"]):
            subprocess.run(
                [programs / program, *arguments], check=True, cwd=folder, env=bare, stdout=subprocess.PIPE
            )
    print(f"ok: {requirement}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="iron-dist-") as dist:
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", dist, ROOT], check=True, stdout=subprocess.PIPE
        )
        wheel, sdist = (next(Path(dist).glob(pattern)) for pattern in ("*.whl", "*.tar.gz"))
        for requirement in (str(wheel), str(sdist), f"git+{ROOT.as_uri()}"):
            check(requirement)


if __name__ == "__main__":
    main()

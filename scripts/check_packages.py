"""Install the wheel, the sdist and the git URL into empty environments, and run `iron selftest` in each.

The self-test runs outside the checkout, with no torch, and with nothing on PATH, so with no system compiler.
The git URL installs the last commit. The wheel then gets the `serve` extra, and must answer a request.
"""

import http.client
import json
import re
import subprocess
import sys
import tarfile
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


def check_server(programs: Path, folder: Path, env: dict[str, str]) -> None:
    with tarfile.open(ROOT / "tests" / "data" / "decoders.tar.xz") as archive:
        (folder / "tiny.gguf").write_bytes(archive.extractfile("gguf/llama-iq4_xs.gguf").read())
    command = [programs / "iron", "serve", "tiny.gguf", "--port", "0"]
    with subprocess.Popen(command, cwd=folder, env=env, stderr=subprocess.PIPE, text=True) as server:
        try:
            log = ""
            while not (found := re.search(r"http://(\S+)/v1", log)):
                line = server.stderr.readline()
                assert line, log
                log += line
            connection = http.client.HTTPConnection(found[1], timeout=300)
            ask = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4}
            connection.request("POST", "/v1/chat/completions", json.dumps(ask))
            answer = json.load(connection.getresponse())
            assert "usage" in answer and answer["usage"]["completion_tokens"] == 4, answer
        finally:
            server.terminate()
    assert server.returncode == 0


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
        if requirement.endswith(".whl"):
            extra = f"{requirement}[serve]"
            subprocess.run([programs / "pip", "install", "--quiet", "--no-compile", extra], check=True)
            check_server(programs, folder, bare)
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

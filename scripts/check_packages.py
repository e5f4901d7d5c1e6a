"""Install the wheel, the sdist and the git URL into empty environments, and use each.

The self-test, a sweep and a GGUF model run outside the checkout, with no torch, and with nothing on PATH, so
with no system compiler. The git URL installs the last commit. Then the `serve` extra must answer a request.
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
COMMANDS = (
    ["python", "-c", PROBE],
    ["iron", "--version"],
    ["iron", "selftest"],
    ["iron", "sweep", "unpack_int", "--sizes", "64", "--csv", "sweep.csv"],
    ["iron", "generate", "tiny.gguf", "Hello", "-n", "4"],
)


def check_server(programs: Path, folder: Path, env: dict[str, str]) -> None:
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


def check(source: str, cache: Path) -> None:
    with tempfile.TemporaryDirectory(prefix="iron-package-") as name:
        folder = Path(name)
        venv.create(folder / "venv", with_pip=True)
        programs = folder / "venv" / "bin"
        install = [programs / "pip", "install", "--quiet", "--no-compile"]
        subprocess.run([*install, f"iron-quant @ {source}"], check=True)
        with tarfile.open(ROOT / "tests" / "data" / "decoders.tar.xz") as archive:
            (folder / "tiny.gguf").write_bytes(archive.extractfile("gguf/llama-iq4_xs.gguf").read())
        bare = {"PATH": str(programs), "IRON_CACHE_DIR": str(cache), "IRON_BACKEND": "cpu"}
        for program, *arguments in COMMANDS:
            subprocess.run(
                [programs / program, *arguments], check=True, cwd=folder, env=bare, stdout=subprocess.PIPE
            )
        subprocess.run([*install, f"iron-quant[serve] @ {source}"], check=True)
        check_server(programs, folder, bare)
    print(f"ok: {source}", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="iron-dist-") as dist:
        subprocess.run(
            [sys.executable, "-m", "build", "--outdir", dist, ROOT], check=True, stdout=subprocess.PIPE
        )
        wheel, sdist = (next(Path(dist).glob(pattern)) for pattern in ("*.whl", "*.tar.gz"))
        git = ROOT.as_uri().replace("file://", "git+file://localhost", 1)  # older pips want a host
        # An entry's key covers its sources, so a package that lacks one finds nothing in the others' cache.
        for source in (wheel.as_uri(), sdist.as_uri(), git):
            check(source, Path(dist) / "cache")


if __name__ == "__main__":
    main()

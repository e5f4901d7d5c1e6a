"""Unpacks Debian's build of XRT into a folder, with the Python and the libc that it was built for.

Nothing is installed: apt keeps its lists and downloads in the folder too, and needs no root.
"""

import importlib.metadata
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

SUITE, PYTHON = "trixie", "3.13"
FROM_BACKPORTS = ("libxrt2", "libxrt-npu2", "libxrt-utils", "python3-xrt")
COMPILED_WHEELS = ("numpy", "ml-dtypes", "regex")  # This environment's other packages serve any Python.
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")


class UnavailableError(Exception):
    """The packages cannot be had on this machine."""


class DebianXrt:
    def __init__(self, folder):
        self.folder, self.root, self.wheels = folder, folder / "root", folder / "wheels"
        self.libraries = self.root / "usr/lib/x86_64-linux-gnu"

    def unpack(self):
        """Do it all, unless an earlier run has."""
        done = self.folder / "unpacked"
        if done.exists():
            return self
        if platform.machine() != "x86_64" or not shutil.which("apt-get") or not _KEYRING.exists():
            raise UnavailableError("it needs apt and Debian's keyring, on x86-64")
        shutil.rmtree(self.folder, ignore_errors=True)
        for package in self._download():
            subprocess.run(["dpkg-deb", "--extract", package, self.root], check=True)
        pins = [f"{name}=={importlib.metadata.version(name)}" for name in COMPILED_WHEELS]
        wanted = ["--no-deps", "--only-binary=:all:", f"--python-version={PYTHON}", f"--target={self.wheels}"]
        _fetch([sys.executable, "-m", "pip", "install", *wanted, *pins])
        done.touch()
        return self

    def _download(self):
        apt, mirror = self.folder / "apt", _mirror()
        for name in ("lists/partial", "archives/partial", "nothing"):
            (apt / name).mkdir(parents=True)
        (apt / "status").touch()
        lines = (
            f"deb [signed-by={_KEYRING}] {mirror} {suite} main\n" for suite in (SUITE, f"{SUITE}-backports")
        )
        (apt / "sources.list").write_text("".join(lines))
        # The system's settings hold its proxy, but also hooks that would tidy the system's own folders.
        settings = _run(["apt-config", "dump", "Acquire"]) + "".join(
            f'{name} "{value}";\n'
            for name, value in {
                "Dir::State": apt,
                "Dir::State::status": apt / "status",
                "Dir::Cache": apt,
                "Dir::Log": apt,
                "Dir::Etc::main": apt / "status",
                "Dir::Etc::parts": apt / "nothing",
                "Dir::Etc::sourcelist": apt / "sources.list",
                "Dir::Etc::sourceparts": apt / "nothing",
                "Dir::Etc::preferencesparts": apt / "nothing",
                "APT::Install-Recommends": "false",
            }.items()
        )
        (apt / "apt.conf").write_text(settings)
        apt_get = ["env", f"APT_CONFIG={apt / 'apt.conf'}", "apt-get", "--yes"]
        _fetch([*apt_get, "update", "--error-on=any"])
        wanted = [f"{name}/{SUITE}-backports" for name in FROM_BACKPORTS]
        _fetch([*apt_get, "install", "--download-only", *wanted, f"python{PYTHON}"])
        return sorted((apt / "archives").glob("*.deb"))

    def launcher(self, program, preload=None):
        """Write a script that runs one of the packages' programs on their own libc."""
        path = self.root / "usr/bin" / f"launch-{program}"  # Python finds its library from here.
        words = [self.libraries / "ld-linux-x86-64.so.2", "--library-path", self.libraries, "--argv0", path]
        if preload:
            words += ["--preload", preload]
        command = shlex.join(map(str, [*words, self.root / "usr/bin" / program]))
        path.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        path.chmod(0o755)
        return path


def _mirror():
    """Return the Debian mirror that this system's apt uses."""
    targets = _run(["apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)"])
    for address in targets.split():
        if address.rstrip("/").endswith("/debian"):
            return address
    raise UnavailableError("this system's apt has no Debian mirror")


def _run(command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _fetch(command):
    try:
        subprocess.run(command, check=True, capture_output=True, text=True, timeout=600)
    except subprocess.CalledProcessError as error:
        raise UnavailableError(error.stderr.strip()[-500:]) from None
    except subprocess.TimeoutExpired as error:
        raise UnavailableError(str(error)) from None

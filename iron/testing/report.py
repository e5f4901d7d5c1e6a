"""A sweep's results and its machine, as CSV or JSON. Each row is written at once, so a crash loses none."""

import csv
import json
import platform
from dataclasses import asdict, dataclass, fields
from typing import Any, TextIO

from iron.backends import get_backend
from iron.backends.host import get_num_threads
from iron.backends.host.build import find_compiler
from iron.backends.npu import build, hardware
from iron.backends.npu.backend import require_device
from iron.backends.npu.toolchain import ask
from iron.bench.measured import machine
from iron.testing.point import Result
from iron.version import __version__


@dataclass(frozen=True)
class Machine:
    backend: str  # It is never "auto".
    device: str
    driver: str
    firmware: str
    toolchain: str
    version: str = __version__  # This is the library's own.


def describe(backend: str | None, target: str) -> Machine:
    """Describe where a back end runs. This opens the NPU, and raises if "npu" cannot be used."""
    name = get_backend(backend, target).name
    if name == "npu":
        npu, used = hardware.find_npu(), "; ".join(build.usable_identities()) or "none"
        driver = f"amdxdna {hardware.driver_version()}"
        return Machine(name, require_device(target).name, driver, npu.firmware if npu else "", used)
    compiler = str(ask([*find_compiler().compiler, "--version"])).splitlines()[0]
    device = f"{machine()['cpu']}, threads: {get_num_threads()}"
    return Machine(name, device, f"Linux {platform.release()}", "", compiler)


def as_row(result: Result, machine: Machine) -> dict[str, Any]:
    return asdict(result) | asdict(machine)


class CsvReport:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        columns = dict.fromkeys(field.name for field in (*fields(Result), *fields(Machine)))
        self._writer = csv.DictWriter(file, list(columns))
        self._writer.writeheader()
        file.flush()

    def add(self, row: dict[str, Any]) -> None:
        self._writer.writerow({name: _cell(value) for name, value in row.items()})
        self._file.flush()


def _cell(value: Any) -> Any:
    """Put text on one line, which a spreadsheet does not take for a formula."""
    if not isinstance(value, str):
        return value
    text = " ".join(value.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


class JsonReport:
    """Writes one object, as the other commands do, with a line for each row."""

    def __init__(self, file: TextIO, machine: Machine, target: str) -> None:
        self._file, self._separator = file, "\n"
        head = json.dumps(asdict(machine) | {"target": target})
        print(f'{head[:-1]}, "results": [', end="", file=file, flush=True)

    def add(self, row: dict[str, Any]) -> None:
        print(self._separator + json.dumps(row), end="", file=self._file, flush=True)
        self._separator = ",\n"

    def close(self, ok: bool) -> None:
        print(f'\n], "ok": {json.dumps(ok)}}}', file=self._file, flush=True)

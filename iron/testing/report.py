"""The results of a sweep as CSV or JSON. Each row is written at once, so a crash loses none."""

import csv
import json
from dataclasses import asdict, fields
from typing import Any, TextIO

from iron.testing.machine import Machine
from iron.testing.point import Result


def as_row(result: Result, machine: Machine) -> dict[str, Any]:
    return asdict(result) | asdict(machine)


class CsvReport:
    def __init__(self, file: TextIO) -> None:
        self._file = file
        self._writer = csv.DictWriter(file, list({f.name: f for f in (*fields(Result), *fields(Machine))}))
        self._writer.writeheader()
        file.flush()

    def add(self, row: dict[str, Any]) -> None:
        self._writer.writerow({name: _cell(value) for name, value in row.items()})
        self._file.flush()


def _cell(value: Any) -> Any:
    """One line, which a spreadsheet does not take for a formula."""
    if not isinstance(value, str):
        return value
    text = " ".join(value.split())
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


class JsonReport:
    """One object, as the other commands print, with a line for each row."""

    def __init__(self, file: TextIO, machine: Machine, target: str) -> None:
        self._file, self._separator = file, "\n"
        head = json.dumps(asdict(machine) | {"target": target})
        print(f'{head[:-1]}, "results": [', end="", file=file, flush=True)

    def add(self, row: dict[str, Any]) -> None:
        print(self._separator + json.dumps(row), end="", file=self._file, flush=True)
        self._separator = ",\n"

    def close(self, ok: bool) -> None:
        print(f'\n], "ok": {json.dumps(ok)}}}', file=self._file, flush=True)

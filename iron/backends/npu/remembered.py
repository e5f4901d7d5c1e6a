"""Concessions that outlast the process. Each is an entry of the cache.

Those that the compilers caused hold for that toolchain, and travel in bundles. The others hold only for this
toolchain, device, driver, firmware and XRT together.
"""

import json
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path

from iron.backends import cache
from iron.backends.npu import hardware
from iron.backends.npu.build import usable_identities
from iron.backends.npu.concessions import Concession, Rung
from iron.errors import CacheError
from iron.version import __version__

BUILD_FAULT, DEVICE_FAULT = "npu-build-fault", "npu-device-fault"

_FILE = "concession.json"
_BY_THE_COMPILERS = (Rung.RECOMPILE, Rung.CROWDED, Rung.APART)


def remember(concession: Concession, target: str) -> Path | None:
    """Return its entry, or None if the cache cannot be written, which only costs the same climb again."""
    kind = BUILD_FAULT if concession.rung in _BY_THE_COMPILERS else DEVICE_FAULT
    record = {"setting": _settings(kind, target)[0], "concession": asdict(concession)}

    def write(folder: Path) -> None:
        (folder / _FILE).write_text(json.dumps(record, indent=1), "utf-8")

    key = record["setting"], concession.rung, concession.subject, concession.level
    with suppress(CacheError):
        return cache.get_or_build(kind, key, write, concession.what)
    return None


def recall(target: str) -> dict[Concession, Path]:
    """Return those that hold here, with their entries. A subject's lower levels come first."""
    found = {}
    for kind in (BUILD_FAULT, DEVICE_FAULT):
        folders = cache.sound_entries(kind)
        settings = _settings(kind, target) if folders else []
        for folder in folders:
            with suppress(OSError):  # Another process may be forgetting it.
                record = json.loads((folder / _FILE).read_bytes())
                if record["setting"] in settings:
                    read = Concession(**record["concession"])
                    sizes = tuple((kernel, size) for kernel, size in read.sizes)
                    found[replace(read, rung=Rung(read.rung), sizes=sizes)] = folder
    return dict(sorted(found.items(), key=lambda item: item[0].level))


def forget() -> int:
    """Remove every concession, and the trials' verdicts. Return the number of concessions."""
    faults = [*cache.sound_entries(BUILD_FAULT), *cache.sound_entries(DEVICE_FAULT)]
    for folder in (*faults, *cache.sound_entries("npu-verdict")):
        cache.discard(folder)
    return len(faults)


def _settings(kind: str, target: str) -> list[list[str]]:
    """List the settings whose concessions hold here. Without a toolchain, each imported one counts."""
    identities = usable_identities() or [""]
    if kind == BUILD_FAULT:
        return [[__version__, target, identity] for identity in identities]
    return [[__version__, target, *identities, *hardware.fingerprint()]]

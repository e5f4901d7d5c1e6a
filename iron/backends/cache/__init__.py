"""The content-addressed cache of everything that a back end builds."""

from iron.backends.cache.bundle import export, import_bundle
from iron.backends.cache.compiler import run_compiler, stop_compilers
from iron.backends.cache.entry import Entry
from iron.backends.cache.sources import copy_sources, define_flags, source_digest
from iron.backends.cache.store import cache_dir, clear, entries, get_or_build, lookup, verify

__all__ = [
    "Entry",
    "cache_dir",
    "clear",
    "copy_sources",
    "define_flags",
    "entries",
    "export",
    "get_or_build",
    "import_bundle",
    "lookup",
    "run_compiler",
    "source_digest",
    "stop_compilers",
    "verify",
]

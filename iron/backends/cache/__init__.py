"""The content-addressed cache of everything that a back end builds."""

from iron.backends.cache.compiler import (
    copy_sources,
    define_flags,
    run_compiler,
    source_digest,
    stop_compilers,
)
from iron.backends.cache.store import (
    Entry,
    cache_dir,
    clear,
    discard,
    entries,
    export,
    get_or_build,
    import_bundle,
    lookup,
    sound_entries,
    verify,
)

__all__ = [
    "Entry",
    "cache_dir",
    "clear",
    "copy_sources",
    "define_flags",
    "discard",
    "entries",
    "export",
    "get_or_build",
    "import_bundle",
    "lookup",
    "run_compiler",
    "sound_entries",
    "source_digest",
    "stop_compilers",
    "verify",
]

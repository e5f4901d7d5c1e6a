"""The folder that a transformers model came from: saving copies its tokenizer, and spares its weights."""

from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache

from iron.checkpoints.staging import Fingerprint, fingerprints


def remember(model: Any, name_or_path: str) -> None:
    """Note the files now, since by the time of saving a relative path may mean another folder."""
    if not hasattr(model, "_iron_source") and (folder := _find(model, name_or_path)):
        model._iron_source, model._iron_source_files = str(folder), fingerprints(folder)


def recall(model: Any) -> tuple[Path | None, frozenset[Fingerprint]]:
    """Return the folder, if it is still on this machine, and the files that were or are in it."""
    files: frozenset[Fingerprint] = getattr(model, "_iron_source_files", frozenset())
    if folder := _find(model, getattr(model, "_iron_source", model.name_or_path)):
        files |= fingerprints(folder)
    return folder, files


def _find(model: Any, name_or_path: str) -> Path | None:
    if not name_or_path:
        return None
    if Path(name_or_path, "config.json").is_file():
        return Path(name_or_path).absolute()
    commit = getattr(model.config, "_commit_hash", None)
    try:
        found = try_to_load_from_cache(str(name_or_path), "config.json", revision=commit)
    except ValueError:  # It is no Hub id either.
        return None
    return Path(found).parent if isinstance(found, str) else None

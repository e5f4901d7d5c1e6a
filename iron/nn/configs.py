"""Handing transformers the config files that we read and it cannot."""

import json
import os
import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from iron.checkpoints import Checkpoint
from iron.checkpoints.companions import plain_bytes
from iron.errors import CheckpointError


@contextmanager
def plain_folder(checkpoint: Checkpoint, *files: str, hidden: Collection[str] = ()) -> Iterator[Path]:
    """Its folder, or a stand-in that lacks the `hidden` files, and has `files` in plain UTF-8 and keys."""
    if checkpoint.gguf:
        raise CheckpointError(
            f"{checkpoint.gguf} is a GGUF file, but a transformers model needs a folder of safetensors"
        )
    folder = checkpoint.folder
    plain = {name: _plain(checkpoint, folder / name) for name in files if os.path.lexists(folder / name)}
    mended = {name: data for name, data in plain.items() if data != (folder / name).read_bytes()}
    if not mended and not any(os.path.lexists(folder / name) for name in hidden):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="iron-configs-") as name:
        for path in folder.absolute().iterdir():
            if path.name in mended:
                Path(name, path.name).write_bytes(mended[path.name])
            elif path.name not in hidden:
                Path(name, path.name).symlink_to(path)
        yield Path(name)


def _plain(checkpoint: Checkpoint, path: Path) -> bytes:
    data = plain_bytes(path)
    if path.name != "config.json":
        return data
    values = json.loads(data)  # both spellings stay, since a few models have capitals in their keys
    return (
        data if checkpoint.config.keys() <= values.keys() else json.dumps(checkpoint.config | values).encode()
    )

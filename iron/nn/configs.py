"""Handing transformers the config files that we read and it cannot."""

import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import read_object
from iron.errors import CheckpointError


@contextmanager
def plain_folder(checkpoint: Checkpoint, *files: str) -> Iterator[Path]:
    """Its folder, or a mended stand-in if one of `files` has a BOM, another encoding or odd keys."""
    if checkpoint.gguf:
        raise CheckpointError(
            f"{checkpoint.gguf} is a GGUF file, but a transformers model needs a folder of safetensors"
        )
    folder = checkpoint.folder
    configs = {name: read_object(folder / name) for name in files if (folder / name).exists()}
    if "config.json" in configs:  # both spellings stay, since a few models have capitals in their keys
        configs["config.json"] = checkpoint.config | configs["config.json"]
    mended = {name: values for name, values in configs.items() if not _holds(folder / name, values)}
    if not mended:
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="iron-configs-") as name:
        for path in folder.absolute().iterdir():
            if path.name in mended:
                Path(name, path.name).write_text(json.dumps(mended[path.name]))
            else:
                Path(name, path.name).symlink_to(path)
        yield Path(name)


def _holds(file: Path, values: dict[str, Any]) -> bool:
    try:
        return json.loads(file.read_text("utf-8")).keys() == values.keys()
    except ValueError:
        return False

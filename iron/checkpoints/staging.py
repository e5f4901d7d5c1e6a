"""Writing a model's folder so that it appears whole or not at all."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from iron.errors import CheckpointError, IronValueError


@contextmanager
def staged_folder(destination: str | os.PathLike[str], overwrite: bool, option: str) -> Iterator[Path]:
    """An empty folder that becomes `destination` if all goes well. `option` is how users ask to overwrite."""
    if not os.fspath(destination):
        raise IronValueError("the output folder needs a name, but got an empty one")
    folder = Path(os.path.realpath(os.path.expanduser(destination)))
    staging, old = (folder.parent / f".iron-{os.urandom(6).hex()}.{end}" for end in ("partial", "replaced"))
    try:
        _check_free(folder, overwrite, option)
        staging.mkdir(parents=True)
        yield staging
        _flush(staging)
        if _check_free(folder, overwrite, option):  # again, since quantizing takes a while
            folder.rename(old)
        try:
            staging.rename(folder)
        except BaseException:
            if old.exists():
                old.rename(folder)
            raise
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise CheckpointError(f"cannot write {folder}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def _check_free(folder: Path, overwrite: bool, option: str) -> bool:
    """Whether there is a model to replace."""
    if not folder.exists():
        return False
    if not folder.is_dir():
        raise IronValueError(f"{folder} is a file; name a new folder")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise IronValueError(f"{folder} is in use, and cannot be replaced; name a new folder inside it")
    if not any(folder.iterdir()):
        return False
    if not ((folder / "config.json").exists() and any(folder.glob("*.safetensors"))):
        raise IronValueError(f"{folder} already exists, and holds files that are no model; name a new folder")
    if not overwrite:
        raise IronValueError(f"{folder} already exists; name a new folder, or replace it with {option}")
    return True


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

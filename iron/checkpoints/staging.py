"""Saving a model into a folder, so that it appears whole and harms nothing else.

The files are first written to a hidden staging folder, which is locked for as long as its run lives. For a
new destination that lies beside it, and one rename makes the destination. For one that exists it lies inside:

    new/    The files are written here. It is renamed to ready/ once the old ones are out of the way.
    old/    The files of the model that is replaced are moved here.

So however a run ends, `_settle` can leave a whole model: the one in ready/, or else the one in old/.
config.json leaves first and arrives last, so in between the folder is no model, rather than a mixture.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from iron.checkpoints.companions import OWN_COMPANIONS, TOKENIZER_FILES, companions
from iron.checkpoints.files import read_object, warn
from iron.errors import CheckpointError, IronValueError

# These make a folder a model. Weights under other names, such as pickles, are never touched.
_CORE_FILES = re.compile(
    r"(generation_|quant_|quantize_|quantization_)?config\.json"
    r"|model(-[0-9]+-of-[0-9]+)?\.safetensors|model\.safetensors\.index\.json"
)
_MODEL_KEYS = {"model_type", "architectures", "quantization_config"}

Fingerprint = tuple[int, ...]


def fingerprints(folder: Path) -> frozenset[Fingerprint]:
    """Identify a model's files, and each link on the way to them, by whatever path they are later reached."""
    found: set[Fingerprint] = set()
    for path in {*folder.iterdir(), *companions(folder), *_shards(folder)}:
        with suppress(OSError):  # A link may lead nowhere.
            while _fingerprint(path) not in found:
                found.add(_fingerprint(path))
                if path.is_symlink():
                    path = path.parent / path.readlink()
    return frozenset(found)


def _shards(folder: Path) -> Iterator[Path]:
    """An index may name files in other folders."""
    for index in folder.glob("*.index.json"):
        with suppress(CheckpointError, LookupError, AttributeError, TypeError):
            yield from {folder / name for name in read_object(index)["weight_map"].values()}


def _fingerprint(path: Path) -> Fingerprint:
    """The size and time tell a file from a later one that was given its inode."""
    status = path.lstat()
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns


@dataclass(frozen=True)
class Destination:
    """A folder to save a model in, and what may be replaced there."""

    name: str | os.PathLike[str]
    overwrite: bool
    overwrite_option: str  # Messages show this way to ask for `overwrite`.
    source_files: Collection[Fingerprint] = ()  # The model was made from these.
    # transformers' users save the tokenizer themselves, and may have changed it.
    keeps_fresh_tokenizer: bool = False

    @property
    def folder(self) -> Path:
        return Path(os.path.realpath(os.path.expanduser(self.name)))

    def check(self) -> None:
        """Refuse a destination where saving would lose something."""
        folder = self.folder
        if not os.fspath(self.name):
            raise IronValueError("the output folder needs a name, but got an empty one")
        if not folder.exists():
            return
        if not folder.is_dir():
            raise IronValueError(f"{folder} is a file; name a new folder")
        core = _core_files(folder)
        self._check_spares_source(core)
        if os.path.lexists(folder / "config.json") and not _is_model_config(folder / "config.json"):
            raise IronValueError(f"{folder} has a config.json that is no model's; name a new folder")
        if os.path.lexists(folder / "adapter_config.json"):
            raise IronValueError(
                f"{folder} holds an adapter, which would change the model; name a new folder"
            )
        if core and not self.overwrite:
            raise IronValueError(
                f"{folder} holds a model; name a new folder, or replace it with {self.overwrite_option}"
            )

    @contextmanager
    def staged(self) -> Iterator[Path]:
        """Give an empty folder, whose files go to the destination if all goes well."""
        folder = self.folder
        try:
            _clear_killed_runs(folder.parent)
            _clear_killed_runs(folder)
            self.check()
            is_new = not folder.exists()
            with _staging_folder(folder.parent if is_new else folder, folder) as staging:
                new = staging / "new"
                new.mkdir()
                yield new
                _flush(new)
                if is_new:
                    new.rename(folder)
                else:
                    self.check()  # Writing took a while, so the folder may have changed.
                    self._make_room(staging)
        except OSError as error:
            raise CheckpointError(f"cannot write {folder}: {error.strerror or error}") from error

    def _make_room(self, staging: Path) -> None:
        folder, new = self.folder, staging / "new"
        replaced = self._replaced_files(new)
        self._check_spares_source(replaced)
        for file in _files(new):
            present = folder / file.relative_to(new)
            if present in replaced or present.parent in replaced:
                if present.is_file():
                    shutil.copymode(present, file)
            elif os.path.lexists(present):
                if present.is_file() and present.read_bytes() != file.read_bytes():
                    warn(f"{present} is there already, so it stays in place of the source's")
                file.unlink()
        for path in sorted(replaced, key=lambda path: path.name != "config.json"):
            _move(path, staging / "old" / path.relative_to(folder))
        new.rename(staging / "ready")

    def _replaced_files(self, new: Path) -> list[Path]:
        """List the old model's own files. A tokenizer is several files, which stay or go together."""
        core = _core_files(self.folder)
        own = _matching(self.folder, OWN_COMPANIONS) if core else []
        tokenizer = _matching(self.folder, TOKENIZER_FILES)
        new_tokenizer = _matching(new, TOKENIZER_FILES)
        if not tokenizer or not new_tokenizer:
            return core + own
        if self.overwrite and not self._is_users_tokenizer(core, new):
            return core + own + tokenizer
        if _vocabulary(self.folder) != _vocabulary(new):
            warn(f"{self.folder} has another tokenizer already, which stays in place of the source's")
        for file in new_tokenizer:
            file.unlink()
        return core + own

    def _is_users_tokenizer(self, core: list[Path], new: Path) -> bool:
        """Tell whether the folder's tokenizer was saved for this model, rather than with the old one."""
        if not self.keeps_fresh_tokenizer:
            return False
        if not core:
            return True
        saved = max(path.lstat().st_mtime_ns for path in _matching(self.folder, TOKENIZER_FILES))
        is_fresh = all(path.lstat().st_mtime_ns < saved for path in core)
        return is_fresh and _vocabulary(self.folder) == _vocabulary(new)

    def _check_spares_source(self, paths: list[Path]) -> None:
        for path in paths:
            if _fingerprint(path) in self.source_files:
                raise IronValueError(
                    f"{path} is part of the model that this one is made from, and would be lost; "
                    "name a new folder"
                )


def _core_files(folder: Path) -> list[Path]:
    return _matching(folder, _CORE_FILES)


def _matching(folder: Path, names: re.Pattern[str]) -> list[Path]:
    """List the files with these relative names. A link to a folder counts as a file, and is not entered."""
    found = []
    for path in sorted(folder.iterdir()):
        if names.fullmatch(path.name):
            is_folder = path.is_dir() and not path.is_symlink()
            inner = sorted(path.iterdir()) if is_folder else []
            found += [each for each in inner if names.fullmatch(f"{path.name}/{each.name}")]
            if not is_folder:
                found.append(path)
    return found


def _is_model_config(file: Path) -> bool:
    try:
        return not _MODEL_KEYS.isdisjoint(read_object(file))
    except CheckpointError:
        return False


def _vocabulary(folder: Path) -> object:
    try:
        return read_object(folder / "tokenizer.json")["model"]["vocab"]
    except (CheckpointError, LookupError, TypeError):
        return None


@contextmanager
def _staging_folder(parent: Path, destination: Path) -> Iterator[Path]:
    """Its name follows from the destination's, so its lock also keeps a second run out."""
    digest = hashlib.sha256(os.fsencode(destination.name)).hexdigest()[:12]
    staging = parent / f".iron-{digest}.partial"
    staging.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(staging / "lock", timeout=0.2).acquire()
    except Timeout:
        raise IronValueError(f"another run is saving to {destination}") from None
    with lock:
        try:
            yield staging
        finally:
            _settle(staging)


def _clear_killed_runs(folder: Path) -> None:
    for staging in folder.glob(".iron-*.partial"):
        if not staging.is_symlink():
            # A run that lives holds its lock, and another user's folder may be closed to us.
            with suppress(Timeout, OSError), FileLock(staging / "lock", timeout=0):
                _settle(staging)


def _settle(staging: Path) -> None:
    """Move the new model into place if it is ready, and else put the old one back. Then remove the rest."""
    whole = staging / "ready" if (staging / "ready").exists() else staging / "old"
    for file in sorted(_files(whole), key=lambda file: file == whole / "config.json"):
        target = staging.parent / file.relative_to(whole)
        if not os.path.lexists(target):
            _move(file, target)
    # ready/ goes last: without it, a run after a kill here would bring the old files back.
    shutil.rmtree(staging / "old", ignore_errors=True)
    shutil.rmtree(staging, ignore_errors=True)


def _files(folder: Path) -> list[Path]:
    if folder.is_symlink():
        return []
    return [path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir()]


def _move(file: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    file.rename(target)


def _flush(folder: Path) -> None:
    for path in (*folder.rglob("*"), folder):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

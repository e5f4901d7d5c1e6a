"""Finding a checkpoint, and which of the files in its folder make up the model."""

import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from iron.checkpoints import gguf_names, hub
from iron.checkpoints.files import blaming, brief, read_object, warn
from iron.checkpoints.gguf_header import is_gguf
from iron.checkpoints.safetensors import StoredTensor, read_header
from iron.errors import CheckpointError, IronTypeError

_SUFFIX = ".safetensors"
_MODEL = "model.safetensors"
_INDEX = ".safetensors.index.json"
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl", ".pickle")
_SHARD = re.compile(r"(?P<stem>.+)-(?P<number>[0-9]+)-of-(?P<total>[0-9]+)\.safetensors")
_NO_PICKLES = "pickled weights can run code, so we never load them; convert them to safetensors"


def locate(
    source: str | os.PathLike[str],
    revision: str | None,
    check: Callable[[hub.Preview], None],
    headers: Path | None = None,
) -> Path:
    """Return the local folder or file that `source` names, after downloading it if it is a Hub id.

    With `headers`, only those are downloaded, into that folder.
    """
    if not isinstance(source, str | os.PathLike):
        raise IronTypeError(
            f"expected a folder, a safetensors or GGUF file, or a Hub id, but got {brief(source)}"
        )
    text = os.fsdecode(source)
    path = os.path.expanduser(text)
    if os.path.exists(path):
        if revision is not None:
            raise CheckpointError(f"revision is for Hub ids, but {text} is a local path")
        return Path(path).absolute()  # not resolved: in the Hub's cache, files link to nameless blobs
    hub_id = hub.parse_id(text) if isinstance(source, str) else None
    like_path = os.path.isdir(os.path.dirname(path)) or text.endswith((_SUFFIX, gguf_names.SUFFIX, *_PICKLES))
    if not hub_id or (like_path and not hub_id.tag):
        raise CheckpointError(
            f"{text!r}: no such folder or file (a Hub id looks like owner/name, or owner/name-GGUF:Q4_K_M)"
        )
    return hub.download(hub_id, revision, check, headers)


def find_gguf(path: Path) -> Path | None:
    """Return the GGUF file that a file or a folder stands for, or None if the model is in safetensors."""
    if not path.is_dir():
        return path if path.suffix.lower() == gguf_names.SUFFIX or is_gguf(path) else None
    names = _listing(path)
    stored = [name for name in names if name.lower().endswith(_SUFFIX)]
    if stored and ("config.json" in names or any(map(_is_model_name, stored))):
        return None
    files = [
        name
        for name in names
        if (Path(name).suffix.lower() == gguf_names.SUFFIX and not (path / name).is_dir())
        or ("." not in name and is_gguf(path / name))
    ]
    models = gguf_names.models(files)
    if not models:
        return None
    if len(models) + len(stored) > 1:
        raise _ambiguous(path, [*models, *stored])
    return path / models[0]


def _listing(folder: Path) -> list[str]:
    with blaming(folder):
        return sorted(name for name in os.listdir(folder) if not name.startswith("."))


def _is_model_name(name: str) -> bool:
    return "model" in name and not name.startswith("adapter")


def _ambiguous(folder: Path, names: list[str]) -> CheckpointError:
    return CheckpointError(
        f"{folder}: any of {', '.join(names)} could be the model; give the file's own path"
    )


def stored_tensors(path: Path, base_name: str | None, named: object = None) -> dict[str, StoredTensor]:
    """Return every tensor of the model at `path`.

    `base_name` is its file's name in the settings, and `named` is config.json's transformers_weights.
    """
    if not path.is_dir():
        if path.suffix.lower() in _PICKLES:
            raise CheckpointError(f"{path}: {_NO_PICKLES}")
        if path.suffix.lower() == ".json":
            raise CheckpointError(
                f"{path}: expected a model's file or its folder, but got a {path.suffix} file"
            )
        return read_header(path)
    names = _listing(path)
    if named is not None:
        if named not in names:
            raise CheckpointError(
                f"{path / 'config.json'}: transformers_weights is {brief(named)}, which is not beside it"
            )
        if not str(named).endswith(_INDEX):
            return read_header(path / str(named))
        names = [str(named)]
    indexes = [name for name in names if name.endswith(_INDEX)]
    if indexes:
        index = path / _choose(path, indexes, base_name)
        weight_map = _read_index(index)
        if _MODEL not in names or _MODEL in weight_map.values():
            return _merge([path / name for name in sorted(set(weight_map.values()))], weight_map, index)
        warn(f"{index} does not list {_MODEL}, which lies beside it; reading {_MODEL}, as transformers does")
    return _merge(_files_without_index(path, names, base_name), {}, path)


def _choose(folder: Path, names: list[str], base_name: str | None) -> str:
    """Return the one name, of several, that stands for the model."""
    stems = {name: name.partition(_SUFFIX)[0] for name in names}
    for matches in (
        [name for name in names if stems[name] == "model"],
        [name for name in names if stems[name] == base_name],
        [name for name in names if _is_model_name(name)],
        names,
    ):
        if len(matches) == 1:
            return matches[0]
    raise _ambiguous(folder, names)


def _files_without_index(folder: Path, names: list[str], base_name: str | None) -> list[Path]:
    models: dict[str, list[str]] = {}
    for name in names:
        if name.lower().endswith(_SUFFIX):
            shard = _SHARD.fullmatch(name)
            models.setdefault(shard["stem"] + _SUFFIX if shard else name, []).append(name)
    if not models:
        pickles = [name for name in names if name.lower().endswith(_PICKLES)]
        cause = f", only {pickles[0]}: {_NO_PICKLES}" if pickles else " (pickled weights are never loaded)"
        raise CheckpointError(f"{folder} holds no safetensors file and no GGUF model{cause}")
    model = _choose(folder, list(models), base_name)
    files = models[model]
    shard = None if model in files else _SHARD.fullmatch(files[0])
    if shard is None:
        return [folder / model]
    for number in range(1, max(int(shard["total"]), 1) + 1):
        name = f"{shard['stem']}-{number:0{len(shard['number'])}}-of-{shard['total']}{_SUFFIX}"
        if name not in files:
            raise CheckpointError(f"{folder / name}: this shard is missing")
    return [folder / name for name in files]


def _read_index(index: Path) -> dict[str, str]:
    weight_map = {key.lower(): value for key, value in read_object(index).items()}.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(f"{index}: weight_map must map tensors to files, but is {brief(weight_map)}")
    checked: dict[str, str] = {}
    for tensor, name in weight_map.items():
        if not isinstance(name, str):
            raise CheckpointError(f"{index}: the file of {tensor} must be a name, but is {brief(name)}")
        if name not in checked:
            shard = PurePosixPath(name)
            if shard.is_absolute() or ".." in shard.parts or "\\" in name:
                raise CheckpointError(f"{index}: the file of {tensor}, {brief(name)}, is outside the folder")
            if shard.suffix.lower() in _PICKLES:
                raise CheckpointError(f"{index}: {tensor} is in {brief(name)}: {_NO_PICKLES}")
            checked[name] = str(shard)
    return {tensor: checked[name] for tensor, name in weight_map.items()}


def _merge(files: list[Path], weight_map: dict[str, str], index: Path) -> dict[str, StoredTensor]:
    places = {name: index.parent / name for name in set(weight_map.values())}
    homes = {tensor: places[name] for tensor, name in weight_map.items()}
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        if homes and not os.path.exists(file):
            needed = next(tensor for tensor, home in homes.items() if home == file)
            raise CheckpointError(f"{file}: this shard is missing; {index.name} expects {needed} in it")
        for name, tensor in read_header(file).items():
            if homes.get(name, file) != file:
                continue  # a leftover copy: the index says which one counts
            if name in tensors:
                raise CheckpointError(f"{file}: tensor {name} is in {tensors[name].file.name} too")
            tensors[name] = tensor
    for name, home in homes.items():
        if name not in tensors:
            raise CheckpointError(f"{home}: tensor {name} is missing, though {index.name} places it there")
    return tensors

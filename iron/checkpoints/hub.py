"""Downloading a model from the Hugging Face Hub: its safetensors, or one of its GGUF files.

Files are fetched one by one, so that only a real download shows a progress bar, and so that a model can be
refused from its settings before its weights come.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from iron.checkpoints import gguf_names, sparse
from iron.checkpoints.files import blaming
from iron.errors import CheckpointError, IronValueError

_HUB_ID = re.compile(
    r"""(hf://|(https?://)?(hf|huggingface)\.co/)?
    (?P<repo>\w[\w.-]*/\w[\w.-]*)/?
    (:(?P<tag>.+))?""",
    re.ASCII | re.VERBOSE,
)
# Other folders, and Mistral's consolidated files, hold the same weights again for other runtimes.
_WANTED = re.compile(
    r"""(?!consolidated)
    (additional_chat_templates/|[0-9]+_\w+/)?
    [^/]+\.(safetensors|json|jinja|model|tiktoken|txt)""",
    re.VERBOSE,
)


class HubId(NamedTuple):
    repo: str
    tag: str | None


class Preview(NamedTuple):
    """This is all that is known of a model before its weights are downloaded."""

    path: Path  # the folder of its settings, or the name of its GGUF file
    architecture: str | None = None  # what the Hub says of a GGUF file


def parse_id(text: str) -> HubId | None:
    """Read owner/name or owner/name:TAG, also behind the host's name, as Ollama and browsers write it."""
    found = _HUB_ID.fullmatch(text)
    return HubId(found["repo"], found["tag"]) if found else None


def download(
    hub_id: HubId, revision: str | None, check: Callable[[Preview], None], headers: Path | None = None
) -> Path:
    """Return the folder of safetensors, or the GGUF file if there is a tag or no safetensors.

    Given a folder for `headers`, this downloads no weights, and returns a copy there with zeros for them.
    """
    import huggingface_hub as hub

    repo, tag = hub_id
    if tag and tag.lower() == "latest":  # Ollama's word for the default
        tag = None
    try:
        info = hub.model_info(repo, revision=revision)
    except Exception as failure:  # its errors have no common base, and change with its HTTP client
        return _from_cache(repo, tag, revision, failure)

    def fetch(names: list[str]) -> Path:
        """Return the snapshot. The first file records the revision's commit, and the others follow it."""
        with _asking(repo):
            first = Path(hub.hf_hub_download(repo, names[0], revision=revision))
            snapshot = first.parents[names[0].count("/")]
            for name in names[1:]:
                hub.hf_hub_download(repo, name, revision=snapshot.name)
        return snapshot

    def fetch_weights(names: list[str]) -> Path:
        if headers is None:
            return fetch(names)
        remote = hub.HfFileSystem(skip_instance_cache=True)
        with _asking(repo):
            for name in names:
                with remote.open(f"{repo}/{name}", revision=info.sha, cache_type="none") as file:
                    sparse.copy_header(file, file.size, _inside(headers, name))
        return headers

    files = [sibling.rfilename for sibling in info.siblings or []]
    with blaming(repo):
        model = _gguf_model(files, tag)
    if model:
        # The Hub describes one file of a repository, which need not be a model.
        architecture = (info.gguf or {}).get("architecture")
        if architecture not in (None, "clip") and not any(map(gguf_names.is_draft, files)):
            check(Preview(Path(repo, model), architecture))
        return fetch_weights(gguf_names.part_names(model)) / model

    wanted = [name for name in files if _WANTED.fullmatch(name)]
    weights = [name for name in wanted if name.endswith(".safetensors")]
    if not weights:
        raise CheckpointError(
            f"{repo} holds no safetensors file and no GGUF model (pickled weights are never loaded)"
        )
    if small := [name for name in wanted if name not in weights]:
        snapshot = fetch(small)
        check(Preview(snapshot))
        if headers:
            for name in small:
                if "/" not in name:
                    (headers / name).symlink_to(snapshot / name)
    return fetch_weights(weights)


def _inside(folder: Path, name: str) -> Path:
    if not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise IronValueError(f"its file {name!r} is outside the repository")
    return folder / name


def _has_safetensors(files: list[str]) -> bool:
    return any(name.endswith(".safetensors") and "/" not in name for name in filter(_WANTED.fullmatch, files))


def _gguf_model(files: list[str], tag: str | None) -> str | None:
    """Return the first part of the GGUF model that is meant, or None if safetensors are."""
    ggufs = [name for name in files if name.lower().endswith(gguf_names.SUFFIX)]
    if tag in ggufs:
        return gguf_names.part_names(tag)[0]
    models = gguf_names.models(ggufs)
    if tag and not models:
        raise IronValueError(f"it holds no GGUF model, so the tag {tag} picks nothing; leave it out")
    if not tag and (_has_safetensors(files) or not models):
        return None
    return gguf_names.tagged(models, tag)


def _from_cache(repo: str, tag: str | None, revision: str | None, failure: Exception) -> Path:
    """Take the model from the newest cached commit that has it."""
    snapshots = {
        snapshot: [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
        for snapshot in _snapshots(repo, revision)
    }
    files = sorted({name for names in snapshots.values() for name in names})
    with blaming(f"{repo}, as cached (the Hub did not answer: {failure})"):
        model = _gguf_model(files, tag) if files else None
    for snapshot, names in snapshots.items():
        if model and set(gguf_names.part_names(model)) <= set(names):
            return snapshot / model
        if not model and _has_safetensors(names):
            return snapshot
    with _asking(repo):
        raise failure


def _snapshots(repo: str, revision: str | None) -> list[Path]:
    """List the cached commits that may serve: that of the revision, and without one all others after it."""
    from huggingface_hub import constants

    root = Path(constants.HF_HUB_CACHE, f"models--{repo.replace('/', '--')}")
    reference = root / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    newest_first = sorted(root.glob("snapshots/*"), key=lambda path: path.stat().st_mtime, reverse=True)
    named = [path for path in newest_first if path.name == commit]
    others = [path for path in newest_first if path.name != commit]
    return named if revision else named + others


@contextmanager
def _asking(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise CheckpointError(f"{repo} is no local folder, and the Hub did not supply it: {error}") from error

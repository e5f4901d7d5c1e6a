"""Downloading a model from the Hugging Face Hub: its safetensors, or one of its GGUF files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from iron.checkpoints import gguf_names
from iron.checkpoints.files import blaming
from iron.errors import CheckpointError, IronValueError, MissingDependencyError

_FILES = ["*.safetensors", "*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt"]  # tokenizers too
# The same weights again, for other runtimes. Of folders, this spares additional_chat_templates and 1_Pooling.
_COPIES = ["consolidated*", "[!a0-9]*/*", "a[!d]*/*", "ad[!d]*/*", "[0-9][!_]*/*", "?/*"]


def download(repo: str, tag: str | None, revision: str | None) -> Path:
    """Return the folder of safetensors, or the GGUF file if there is a `tag` or no safetensors."""
    try:
        import huggingface_hub as hub
    except ImportError as error:
        raise MissingDependencyError(f"fetching {repo} needs `pip install huggingface-hub`") from error
    folder = None
    if tag is None:
        with _asking(repo):
            folder = _snapshot(hub, repo, revision)
        if any(folder.glob("*.safetensors")):
            return folder
    with _asking(repo):
        files, failure = _list_files(hub, repo, revision)
    models = gguf_names.models(name for name in files if name.lower().endswith(gguf_names.SUFFIX))
    if not models and folder:
        return folder
    with blaming(f"{repo}, as cached (the Hub did not answer: {failure})" if failure else repo):
        if not models:
            raise IronValueError(f"it holds no GGUF model, so the tag {tag} picks nothing; leave it out")
        first = gguf_names.tagged(models, tag)
    options: dict[str, Any] = {"revision": revision, "local_files_only": failure is not None}
    with _asking(repo):
        paths = [hub.hf_hub_download(repo, part, **options) for part in gguf_names.part_names(first)]
    return Path(paths[0])


def _snapshot(hub: Any, repo: str, revision: str | None) -> Path:
    """Offline, what transformers has cached will do, though it fetches only the files that it needs."""
    try:
        return Path(
            hub.snapshot_download(repo, revision=revision, allow_patterns=_FILES, ignore_patterns=_COPIES)
        )
    except Exception as error:
        cached = getattr(error, "snapshot_path", None)  # of IncompleteSnapshotError, which old clients lack
        if cached and any(Path(cached).glob("*.safetensors")):
            return Path(cached)
        raise


def _list_files(hub: Any, repo: str, revision: str | None) -> tuple[list[str], Exception | None]:
    """Return the repository's files, or those in the cache and why the Hub could not be asked."""
    try:
        return hub.list_repo_files(repo, revision=revision), None
    except Exception as failure:
        try:
            # No file matches, so this only finds the folder, and does not mind what is missing from it.
            folder = Path(
                hub.snapshot_download(repo, revision=revision, local_files_only=True, allow_patterns=[])
            )
        except Exception:
            raise failure from None
        return [path.relative_to(folder).as_posix() for path in folder.rglob("*")], failure


@contextmanager
def _asking(repo: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its errors have no common base, and change with its HTTP client
        raise CheckpointError(f"{repo} is no local folder, and the Hub did not supply it: {error}") from error

"""The files that go with a model's weights, in the plain UTF-8 that other programs expect."""

import json
import re
from collections.abc import Iterator
from pathlib import Path

from iron.checkpoints.files import blaming, read_bytes, read_object
from iron.errors import IronValueError

_KEPT = re.compile(r".+\.(json|jinja|model|tiktoken|txt|spm|codes|py)|(LICEN[CS]E|NOTICE|USE_POLICY).*")
_LEFT = re.compile(
    r"\..*|config\.json|.*\.index\.json|quant.*config\.json|adapter_.*|(trainer_.*|.*_results)\.json"
)
_FOLDERS = re.compile(r"additional_chat_templates|[0-9]+_\w+")  # the latter are sentence-transformers'
# These files are a model's own, so they go when it is replaced. Any other, such as a licence, is the user's.
TOKENIZER_FILES = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|tekken|chat_template)\.json"
    r"|(vocab|merges)\.txt|(tokenizer|spiece|sentencepiece\.bpe|spm)\.model|tokenization_\w+\.py"
    r"|chat_template\.jinja|additional_chat_templates(/.+\.jinja)?"
)
OWN_COMPANIONS = re.compile(
    r"((video_)?preprocessor_config|processor_config)\.json|(modeling|configuration)_\w+\.py"
    r"|(modules|sentence_bert_config|config_sentence_transformers)\.json"
    r"|[0-9]+_(Pooling|Dense|Normalize)(/config\.json|/model\.safetensors)?"
)
# transformers reads these JSON objects only in plain UTF-8.
_OBJECTS = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer.json",
    "vocab.json",
    "config.json",
    "generation_config.json",
    "chat_template.json",
    "preprocessor_config.json",
)


def _plain_bytes(path: Path) -> bytes:
    """Read a file, with no BOM if it is a template, and as UTF-8 if it is a JSON file that we know."""
    data = read_bytes(path)
    if path.name in _OBJECTS:
        values = read_object(path)
        return data if json.detect_encoding(data) == "utf-8" else json.dumps(values, indent=2).encode()
    if path.suffix != ".jinja":
        return data
    with blaming(path):
        try:
            return data.decode("utf-8-sig").encode()
        except UnicodeDecodeError as error:
            raise IronValueError(f"it is damaged, or was not saved as UTF-8: {error}") from None


def copy_companions(source: Path, destination: Path) -> None:
    """Copy the tokenizer, templates, generation settings, processors and licence, but not config.json."""
    for path in companions(source):
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(_plain_bytes(path))


def companions(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.is_dir():
            if _FOLDERS.fullmatch(path.name):
                inner = (
                    each for each in path.iterdir() if each.suffix in (".json", ".jinja", ".safetensors")
                )
                yield from sorted(inner)
        elif _KEPT.fullmatch(path.name) and not _LEFT.fullmatch(path.name):
            yield path

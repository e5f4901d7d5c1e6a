"""From a prompt to tokens, with transformers' tokenizers."""

import contextlib
import re
from typing import Any

import transformers

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import warn
from iron.errors import CheckpointError, IronValueError
from iron.nn.configs import plain_folder
from iron.nn.extra import require

_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
_TOKENIZER = re.compile(
    "|".join(
        [*_TOKENIZER_SETTINGS, r"(tokenizer|vocab|tekken|merges)\.(json|txt)|\w.*\.(model|tiktoken|spm)"]
    )
)
_TEMPLATES = ("chat_template.jinja", "additional_chat_templates")  # which we read ourselves


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    """With the model's chat template, from whichever file has it."""
    files = sorted(path.name for path in checkpoint.folder.iterdir() if _TOKENIZER.fullmatch(path.name))
    failure = f"{checkpoint.folder}: cannot load a tokenizer"
    side_files.special_tokens(checkpoint)  # it names the file and the key of an odd one
    loader = transformers.AutoTokenizer
    if _needs_remote_code(checkpoint):
        cause = (
            f"{checkpoint.folder / 'tokenizer_config.json'} names a tokenizer's own code, which we never run"
        )
        if "tokenizer.json" not in files:
            raise CheckpointError(f"{cause}; use a copy of the model that has tokenizer.json")
        warn(f"{cause}; using tokenizer.json alone")
        loader = transformers.PreTrainedTokenizerFast
    with plain_folder(checkpoint, "config.json", *files, hidden=_TEMPLATES) as folder:
        try:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise CheckpointError(_tokenizer_failure(failure, files, error)) from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:  # what transformers makes up from no files
        raise CheckpointError(_tokenizer_failure(failure, files, "it has no vocabulary"))
    tokenizer.chat_template, tokenizer.template_file = side_files.chat_template(checkpoint) or (None, None)
    return tokenizer


def _needs_remote_code(checkpoint: Checkpoint) -> bool:
    settings = side_files.side_file(checkpoint, "tokenizer_config.json")
    name, code = str(settings.get("tokenizer_class", "")), settings.get("auto_map", ())
    return (isinstance(code, list) or "AutoTokenizer" in str(code)) and not hasattr(transformers, name)


def _tokenizer_failure(failure: str, files: list[str], cause: object) -> str:
    vocabularies = [name for name in files if name not in _TOKENIZER_SETTINGS]
    if not vocabularies:
        return f"{failure}: there is no vocabulary file, such as tokenizer.json; copy the original model's"
    if "tokenizer.json" not in files and vocabularies[0].endswith(".model"):
        require(f"reading {vocabularies[0]}", "sentencepiece", "google.protobuf")
        cause = f"transformers does not read {vocabularies[0]} as a SentencePiece model, and says: {cause}"
    return f"{failure} from {', '.join(files)}: {cause}"


def encode(tokenizer: Any, prompt: str, system: str | None = None, chat: bool = True) -> list[int]:
    """The prompt's tokens, inside the chat template if `chat` is set and the model has one."""
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError:
        raise IronValueError("the prompt must be valid UTF-8 text, but holds other bytes") from None
    if chat and tokenizer.chat_template:
        turns = {"user": prompt} if system is None else {"system": system, "user": prompt}
        text, special = _render(tokenizer, turns), False
    elif system is not None:
        raise IronValueError("a system message needs a chat template, but none is in use")
    else:
        text, special = prompt, True
    try:
        tokens = tokenizer(text, add_special_tokens=special, verbose=False)["input_ids"]
    except Exception as error:
        raise CheckpointError(f"the tokenizer fails; check tokenizer_config.json: {error}") from error
    if not tokens:
        raise IronValueError(f"the prompt must make at least one token, but {prompt!r} makes none")
    return tokens


def _render(tokenizer: Any, turns: dict[str, str]) -> str:
    """The template of a multimodal model may want a list of parts, and drop plain text without a word."""
    texts, errors = [], []
    for content in (str, lambda text: [{"type": "text", "text": text}]):
        messages = [{"role": role, "content": content(text)} for role, text in turns.items()]
        try:
            texts.append(tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False))
        except Exception as error:  # a template can fail as any Python expression does
            errors.append(error)
            continue
        blank = [message | {"content": content("")} for message in messages]
        with contextlib.suppress(Exception):
            if texts[-1] == tokenizer.apply_chat_template(blank, add_generation_prompt=True, tokenize=False):
                continue
        return texts[-1]
    file = getattr(tokenizer, "template_file", None)
    template = f"the model's chat template{f', in {file},' if file else ''}"
    if texts:
        if any(turns.values()):
            warn(f"{template} leaves the prompt out; --raw uses no template")
        return texts[0]
    raise IronValueError(f"{template} refuses this conversation: {errors[0]}") from errors[0]

"""What a model's files say about text: its chat template, where an answer ends, and its context length.

Each function takes a folder of safetensors or a GGUF file, and names the file that it cannot make sense of.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from iron.checkpoints.checkpoint import Checkpoint
from iron.checkpoints.files import blaming, brief, check_not_stand_in, check_regular, read_object
from iron.checkpoints.settings import Settings
from iron.errors import CheckpointError, IronValueError
from iron.limits import MAX_HEADER_BYTES, check_limit

_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_GGUF_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
# Many files name only the base model's end token, so these count too, as they do in llama.cpp.
_TURN_ENDS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>")
_TEXT_ENDS = ("<|endoftext|>", "<|end_of_text|>")


class Template(NamedTuple):
    text: str
    file: Path


def side_file(checkpoint: Checkpoint, name: str) -> Settings:
    """A JSON file beside the safetensors. It is empty if there is none, and a GGUF model has none."""
    path = checkpoint.folder / name
    return Settings(read_object(path) if not checkpoint.gguf and os.path.lexists(path) else {}, path)


def model_settings(checkpoint: Checkpoint) -> Settings:
    """config.json, or the GGUF file's metadata."""
    return Settings(checkpoint.config, checkpoint.gguf or checkpoint.folder / "config.json")


def generation_settings(checkpoint: Checkpoint) -> Settings:
    """generation_config.json. Without it, transformers looks for the same keys in config.json."""
    own = side_file(checkpoint, "generation_config.json")
    return own if own.values else model_settings(checkpoint)


def read_bytes(path: Path) -> bytes:
    with blaming(path):
        check_regular(path)
        check_limit("its size in bytes", path.stat().st_size, MAX_HEADER_BYTES)
        data = path.read_bytes()
        check_not_stand_in(data)
        return data


def check_no_adapter(checkpoint: Checkpoint) -> None:
    """transformers applies an adapter that lies beside the weights, so without it they are another model."""
    path = checkpoint.folder / "adapter_config.json"
    if checkpoint.gguf and checkpoint.config.get("general.type") == "adapter":
        raise CheckpointError(
            f"{checkpoint.gguf}: this is a LoRA adapter, not a model; merge it with llama-export-lora"
        )
    if not checkpoint.gguf and os.path.lexists(path):
        raise CheckpointError(
            f"{path}: adapters, such as LoRA, are not supported; merge it into the weights with peft's "
            "merge_and_unload, or move this file away to run the base model"
        )


def chat_template(checkpoint: Checkpoint) -> Template | None:
    """The default template, from the first place that has one, in transformers' order. It has no BOM."""
    if checkpoint.gguf:
        return _template_in(model_settings(checkpoint), "tokenizer.chat_template")
    for name in ("chat_template.jinja", "additional_chat_templates/default.jinja"):
        if os.path.lexists(path := checkpoint.folder / name):
            try:
                text = read_bytes(path).decode("utf-8-sig")
            except UnicodeDecodeError as error:
                raise CheckpointError(f"{path}: it is damaged, or was not saved as UTF-8: {error}") from None
            if not text.strip():
                raise CheckpointError(f"{path}: the file is empty; restore it, or remove it")
            return Template(text, path)
    found = (_template_in(side_file(checkpoint, name), "chat_template") for name in _TEMPLATE_FILES)
    return next(filter(None, found), None)


def _template_in(settings: Settings, key: str) -> Template | None:
    value = settings.get(key, "")
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {str(item.get("name")): item.get("template") for item in value}
    if isinstance(value, dict):
        if value and "default" not in value:
            settings.refuse(f"of the chat templates {', '.join(value)}, none is named default")
        value = value.get("default", "")
    if not isinstance(value, str):
        settings.refuse(f"{key} must be text, or a list of named templates, but is {brief(value)}")
    return Template(value.removeprefix("\ufeff"), settings.file) if value else None


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """The text of `bos_token`, `eos_token` and the like, for those that the files name."""
    if checkpoint.gguf:
        metadata, found = model_settings(checkpoint), {}
        tokens = metadata.get("tokenizer.ggml.tokens", [])
        for role, name in _GGUF_ROLES.items():
            for token in metadata.integers(f"tokenizer.ggml.{name}_token_id"):
                if isinstance(tokens, list) and 0 <= token < len(tokens):  # -1 stands for none
                    found[f"{role}_token"] = tokens[token]
        return found
    config, older = (side_file(checkpoint, name) for name in _TOKEN_FILES)
    if "added_tokens_decoder" in config.values:  # transformers' sign that this file is the newer one
        return _tokens_in(older) | _tokens_in(config)
    return _tokens_in(config) | _tokens_in(older)


def _tokens_in(settings: Settings) -> dict[str, str]:
    found = {}
    for key in (f"{role}_token" for role in _ROLES):
        value = settings.get(key, "")
        text = value.get("content") if isinstance(value, dict) else value
        if not isinstance(text, str):
            settings.refuse(f"{key} must be a token's text, but is {brief(value)}")
        if text:
            found[key] = text
    return found


def end_tokens(checkpoint: Checkpoint, token_id: Callable[[str], int | None]) -> frozenset[int]:
    """Every token that any file says ends an answer. `token_id` gives None for text that is no token."""
    config = model_settings(checkpoint)
    if checkpoint.gguf:
        keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
        ids = [token for key in (*keys, "tokenizer.ggml.eos_token_ids") for token in config.integers(key)]
        texts = [*_TURN_ENDS, *_TEXT_ENDS]
    else:
        owners = (generation_settings(checkpoint), config, config.section("text_config"))
        ids = [token for owner in owners for token in owner.integers("eos_token_id")]
        texts = [_tokens_in(side_file(checkpoint, name)).get("eos_token", "") for name in _TOKEN_FILES]
        if template := chat_template(checkpoint):
            texts += [text for text in _TURN_ENDS if text in template.text]
    named = [token_id(text) for text in texts if text]
    return frozenset(token for token in (*ids, *named) if token is not None and token >= 0)


def stop_strings(checkpoint: Checkpoint) -> tuple[str, ...]:
    settings = generation_settings(checkpoint)
    with blaming(settings.file):
        return as_stop_strings(settings.get("stop_strings"), "stop_strings")


def as_stop_strings(value: object, name: str) -> tuple[str, ...]:
    """From None, a string or a list of them. An empty one would stop every answer at once, and is dropped."""
    items = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise IronValueError(f"{name} must be a string or a list of strings, but is {brief(value)}")
    return tuple(filter(None, items))


def context_length(checkpoint: Checkpoint, stated: int | None = None) -> int | None:
    """How many tokens the model can attend to, with its RoPE scaling, or None if it states no limit.

    `stated` stands in for max_position_embeddings, where a family has a default or another name for it.
    """
    config = model_settings(checkpoint)
    if checkpoint.gguf:
        family = config.word("general.architecture")
        length = config.integer(f"{family}.context_length", stated or 0)
        scaling = f"{family}.rope.scaling."
        kind, factor = config.word(scaling + "type", "linear"), config.number(scaling + "factor", 1)
        original = config.integer(scaling + "original_context_length", length)
    else:
        family = config.word("model_type")
        config = config.section("text_config") if config.get("text_config") else config
        length = config.integer("max_position_embeddings", stated or 0)
        rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
        kind, factor = rope.word("rope_type", rope.word("type")), rope.number("factor", 1)
        key = "original_max_position_embeddings"
        original = config.integer(key, rope.integer(key, length))
    # Model cards tell users to add these scalings, and to leave the length alone. Gemma's has it already.
    if kind == "yarn" or (kind in ("linear", "dynamic") and not family.startswith("gemma3")):
        length = max(length, int(min(factor * original, 2**62)))
    return length if length > 0 else None

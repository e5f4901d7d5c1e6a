"""What a model's files say about text: its chat template, where an answer ends, and its context length.

Each function takes a folder of safetensors or a GGUF file, and names the file that it cannot make sense of.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from iron.checkpoints import ollama
from iron.checkpoints.checkpoint import Checkpoint
from iron.checkpoints.files import blaming, brief, read_bytes, read_object
from iron.checkpoints.markers import TEXT_ENDS, TURN_ENDS
from iron.checkpoints.named_templates import NAMED_TEMPLATES
from iron.checkpoints.settings import Settings
from iron.errors import CheckpointError, IronTypeError, IronValueError
from iron.formats.checks import either

_TOKEN_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_TEMPLATE_FILES = ("tokenizer_config.json", "chat_template.json", "processor_config.json")
_ROLES = ("bos", "eos", "unk", "pad", "sep", "cls", "mask")
_GGUF_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_GGUF_ENDS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_GGUF_CONTROL = 3  # the type of a control token


class Template(NamedTuple):
    text: str
    file: Path


def side_file(checkpoint: Checkpoint, name: str) -> Settings:
    """Read a JSON file beside the safetensors. It is empty if there is none, as for any GGUF model."""
    path = checkpoint.folder / name
    return Settings(read_object(path) if not checkpoint.gguf and os.path.lexists(path) else {}, path)


def model_settings(checkpoint: Checkpoint) -> Settings:
    """Return config.json, or the GGUF file's metadata in llama.cpp's keys."""
    if checkpoint.gguf:
        return ollama.translated(Settings(checkpoint.config, checkpoint.gguf), checkpoint.tensor_names)
    return Settings(checkpoint.config, checkpoint.folder / "config.json")


def generation_settings(checkpoint: Checkpoint) -> Settings:
    """Return generation_config.json. Without it, transformers looks for the same keys in config.json."""
    own = side_file(checkpoint, "generation_config.json")
    return own if own.values else model_settings(checkpoint)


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


def chat_template(checkpoint: Checkpoint, name: str = "default") -> Template | None:
    """Return the template from the first place that has one, in transformers' order.

    Some models have a second one for conversations with tools, which is named "tool_use".
    """
    if checkpoint.gguf:
        key = "tokenizer.chat_template" if name == "default" else f"tokenizer.chat_template.{name}"
        return _template_in(model_settings(checkpoint), key, "default")
    files = [checkpoint.folder / f"additional_chat_templates/{name}.jinja"]
    main = checkpoint.folder / "chat_template.jinja"
    if name == "default":
        files.insert(0, main)
    for path in files:
        if os.path.lexists(path):
            return _template_file(path)
    if os.path.lexists(main):  # it outranks all that the JSON files hold
        return None
    found = (_template_in(side_file(checkpoint, file), "chat_template", name) for file in _TEMPLATE_FILES)
    return next(filter(None, found), None)


def given_template(source: str | os.PathLike[str]) -> Template:
    """Return the template that a user asks for, by its file or by a name such as "chatml"."""
    if not isinstance(source, str | os.PathLike):
        raise IronTypeError(f"chat_template must be a file or a name, but is {brief(source)}")
    path = Path(os.path.expanduser(source))
    if os.path.lexists(path):
        if path.suffix != ".json":
            return _template_file(path)
        settings = Settings(read_object(path), path)
        return _template_in(settings, "chat_template", "default") or settings.refuse(
            "it has no chat_template"
        )
    if str(source) not in NAMED_TEMPLATES:
        raise IronValueError(
            f"the chat template {brief(str(source))} is no file, and none of the names "
            f"{either(list(NAMED_TEMPLATES))}"
        )
    return _template(str(source), path)


def _template(text: str, file: Path) -> Template:
    """Some converters write only the name of a template."""
    text = text.removeprefix("\ufeff")
    return Template(NAMED_TEMPLATES.get(text.strip(), text), file)


def _template_file(path: Path) -> Template:
    try:
        text = read_bytes(path).decode()
    except UnicodeDecodeError as error:
        raise CheckpointError(f"{path}: it is damaged, or was not saved as UTF-8: {error}") from None
    if not text.removeprefix("\ufeff").strip():
        raise CheckpointError(f"{path}: the file is empty; restore it, or remove it")
    return _template(text, path)


def _template_in(settings: Settings, key: str, name: str) -> Template | None:
    value = settings.get(key, {})
    if isinstance(value, list) and all(isinstance(item, dict) for item in value):
        value = {str(item.get("name")): item.get("template") for item in value}
    by_name = value if isinstance(value, dict) else {"default": value}
    if by_name and "default" not in by_name:
        settings.refuse(f"of the chat templates {', '.join(by_name)}, none is named default")
    text = by_name.get(name, "")
    if not isinstance(text, str):
        settings.refuse(f"{key} must be text, or a list of named templates, but is {brief(text)}")
    return _template(text, settings.file) if text else None


def special_tokens(checkpoint: Checkpoint) -> dict[str, str]:
    """Return the text of `bos_token`, `eos_token` and the like, for those that the files name."""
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
    # A model may name more, such as its image_token, and its template may use them.
    extra = settings.get("extra_special_tokens")
    own = settings.values | (extra if isinstance(extra, dict) else {})
    for key, text in own.items():
        if key.endswith("_token") and not key.startswith("add_") and text and isinstance(text, str):
            found[key] = text
    return found


def end_tokens(
    checkpoint: Checkpoint, token_id: Callable[[str], int | None], template: Template | None = None
) -> frozenset[int]:
    """Return every token that ends an answer.

    `token_id` gives None for text that is no token. `template` stands in for the model's own.
    """
    config = model_settings(checkpoint)
    if checkpoint.gguf:
        keys = [*(f"tokenizer.ggml.{name}_token_id" for name in _GGUF_ENDS), "tokenizer.ggml.eos_token_ids"]
        ids = [token for key in keys for token in config.integers(key)]
        texts = [*TURN_ENDS, *TEXT_ENDS]
        if _is_slash_s_an_end(config, token_id("</s>")) and token_id("<|tool_response>") is None:
            texts.append("</s>")
    else:
        owners = (generation_settings(checkpoint), config, config.section("text_config"))
        ids = [token for owner in owners for token in owner.integers("eos_token_id")]
        texts = [_tokens_in(side_file(checkpoint, name)).get("eos_token", "") for name in _TOKEN_FILES]
        if template := template or chat_template(checkpoint):
            texts += [text for text in (*TURN_ENDS, "</s>") if text in template.text]
    # Where a call or a return ends the answer, as in gpt-oss, <|end|> closes only the thought before it.
    if any(token_id(text) is not None for text in ("<|return|>", "<|flush|>")):
        texts = [text for text in texts if text != "<|end|>"]
    named = [token_id(text) for text in texts if text]
    return frozenset(token for token in (*ids, *named) if token is not None and token >= 0)


def _is_slash_s_an_end(metadata: Settings, token: int | None) -> bool:
    """Tell whether a GGUF file's token </s> is an end. In Qwen and Gemma it is only a tag of HTML."""
    kinds = metadata.get("tokenizer.ggml.token_type", [])
    is_control = token is not None and kinds[token : token + 1] == [_GGUF_CONTROL]
    return is_control or token == 2  # SentencePiece keeps its end there


def stop_strings(checkpoint: Checkpoint) -> tuple[str, ...]:
    settings = generation_settings(checkpoint)
    with blaming(settings.file):
        return as_stop_strings(settings.get("stop_strings"), "stop_strings")


def as_stop_strings(value: object, name: str) -> tuple[str, ...]:
    """Take None, a string or a list. An empty string would stop every answer at once, and is dropped."""
    if value is None:
        return ()
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple) or not all(isinstance(item, str) for item in items):
        raise IronValueError(f"{name} must be a string or a list of strings, but is {brief(value)}")
    return tuple(filter(None, items))


def context_length(checkpoint: Checkpoint, stated: int | None = None) -> int | None:
    """Return how many tokens the model can attend to, with its RoPE scaling, or None for no limit.

    `stated` stands in for max_position_embeddings, where a family has a default or another name for it.
    """
    config = model_settings(checkpoint)
    if checkpoint.gguf:
        family = config.word("general.architecture")
        length = config.integer(f"{family}.context_length", stated or 0)
        scaling = f"{family}.rope.scaling."
        kind, factor = config.word(scaling + "type", "linear"), config.number(scaling + "factor", 1)
        original = config.integer(scaling + "original_context_length", 0) or length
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

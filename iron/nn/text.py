"""From a prompt to streamed, timed text."""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jinja2
import torch
import transformers

from iron.checkpoints import Checkpoint
from iron.errors import CheckpointError, IronError, IronValueError
from iron.nn.configs import plain_folder
from iron.nn.linear import Linear


class Speed(NamedTuple):
    """The first new token comes out of the prefill; each of the others is one decode step."""

    prompt_tokens: int
    prefill_seconds: float
    new_tokens: int
    decode_seconds: float

    @property
    def prefill_rate(self) -> float:
        return self.prompt_tokens / self.prefill_seconds

    @property
    def decode_rate(self) -> float | None:
        return (self.new_tokens - 1) / self.decode_seconds if self.new_tokens > 1 else None


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    failure = f"{checkpoint.folder}: cannot load a tokenizer"
    with plain_folder(
        checkpoint, "config.json", "tokenizer_config.json", "special_tokens_map.json"
    ) as folder:
        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise CheckpointError(f"{failure}: {error}") from error
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):  # what transformers makes up from no files
        raise CheckpointError(f"{failure}: there is no vocabulary file")
    template = tokenizer.chat_template  # transformers keeps a file's BOM, which would become a token
    if isinstance(template, dict):
        tokenizer.chat_template = {name: text.removeprefix("\ufeff") for name, text in template.items()}
    elif isinstance(template, str):
        tokenizer.chat_template = template.removeprefix("\ufeff")
    return tokenizer


def encode(tokenizer: Any, prompt: str, system: str | None = None, chat: bool = True) -> list[int]:
    """The prompt's tokens, inside the chat template if `chat` is set and the model has one."""
    try:
        (prompt + (system or "")).encode()
    except UnicodeEncodeError:
        raise IronValueError("the prompt must be valid UTF-8 text, but holds other bytes") from None
    if chat and tokenizer.chat_template:
        messages = [{"role": "system", "content": system}] if system is not None else []
        messages.append({"role": "user", "content": prompt})
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except jinja2.TemplateError as error:
            raise IronValueError(f"the model's chat template refuses this conversation: {error}") from error
        tokens = tokenizer(text, add_special_tokens=False)["input_ids"]
    elif system is not None:
        raise IronValueError("a system message needs a chat template, but none is in use")
    else:
        tokens = tokenizer(prompt)["input_ids"]
    if not tokens:
        raise IronValueError(f"the prompt must make at least one token, but {prompt!r} makes none")
    return tokens


def room_after(model: Any, prompt: list[int]) -> int | None:
    """How many tokens fit after `prompt`, if the model's context has a limit."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(prompt) >= vocabulary:
        raise CheckpointError(f"the tokenizer gave token {max(prompt)}, but the model has only {vocabulary}")
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if not context or context < 0:
        return None
    if len(prompt) >= context:
        raise IronValueError(f"the prompt has {len(prompt)} tokens, but the model's context holds {context}")
    return context - len(prompt)


@torch.inference_mode()
def warm_up(model: Any, rows: int) -> None:
    """Runs each kind of layer on `rows` rows and on one, so that compiling stays out of the timings."""
    kinds = {
        (layer.projection.stack.packed.shape, layer.extra_repr()): layer
        for layer in model.modules()
        if isinstance(layer, Linear)
    }
    for layer in kinds.values():
        for count in (rows, 1):
            layer(torch.zeros(count, layer.in_features, dtype=layer.dtype))


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, write: Callable[[str], None]) -> None:
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._write = write
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._write(text)


@torch.inference_mode()
def stream(
    model: Any, tokenizer: Any, prompt: list[int], write: Callable[[str], None], **settings: Any
) -> Speed:
    """Continues `prompt`, passing the text to `write` as it comes. `settings` go to `model.generate`."""
    streamer, tokens = _Streamer(tokenizer, write), torch.tensor([prompt])
    config = model.generation_config
    settings = {"use_cache": True, "num_beams": 1, "num_return_sequences": 1, **settings}
    if config.eos_token_id is None:
        settings.setdefault("eos_token_id", tokenizer.eos_token_id)
    if config.pad_token_id is None:
        settings.setdefault("pad_token_id", tokenizer.eos_token_id)
    if settings.get("temperature", config.temperature) == 0:  # greedy, which transformers will not infer
        settings |= {"do_sample": False, "temperature": None}
    try:
        model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=streamer, **settings)
    except IronError:
        raise
    except (RuntimeError, ValueError) as error:
        raise IronValueError(
            f"cannot generate: {error}\nCheck the temperature, generation_config.json, and any warning about "
            "the weights."
        ) from error
    start, *times = streamer.times
    return Speed(len(prompt), times[0] - start, len(times), times[-1] - times[0])

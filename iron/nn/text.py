"""From a prompt's tokens to streamed, timed text."""

import time
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
import transformers

from iron.checkpoints import Checkpoint, side_files
from iron.errors import CheckpointError, IronError, IronValueError
from iron.nn import architecture
from iron.nn.linear import Linear
from iron.nn.overflow import OVERFLOW, is_spoilt
from iron.nn.prompt import encode as encode
from iron.nn.prompt import load_tokenizer as load_tokenizer
from iron.nn.surgery import output_heads

# These overrule what a generation_config.json may ask for: several sequences, or code from the Hub.
_ONE_STREAM = {
    "use_cache": True,
    "num_beams": 1,
    "num_return_sequences": 1,
    "token_healing": False,
    "return_dict_in_generate": False,
    **dict.fromkeys(["penalty_alpha", "dola_layers", "force_words_ids", "prompt_lookup_num_tokens"]),
    **dict.fromkeys(["cache_implementation", "max_length"]),
}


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


def check_generates(checkpoint: Checkpoint) -> None:
    """Refuses, before any weight is read, a model that does not continue text."""
    side_files.check_no_adapter(checkpoint)
    model = architecture.skeleton(checkpoint, architecture.read_config(checkpoint), torch.float32)
    if not model.can_generate() or model.main_input_name != "input_ids":
        raise CheckpointError(
            f"{checkpoint.folder} holds a {type(model).__name__}, which does not make text from text"
        )


def stopping(checkpoint: Checkpoint, tokenizer: Any) -> dict[str, Any]:
    """Settings for `stream`: every end token and stop string that the model's files name."""
    ends = side_files.end_tokens(checkpoint, tokenizer.get_vocab().get) | {tokenizer.eos_token_id}
    return {"eos_token_id": sorted(ends - {None}), "stop_strings": side_files.stop_strings(checkpoint)}


def room_after(model: Any, prompt: list[int], checkpoint: Checkpoint | None = None) -> int | None:
    """How many tokens fit after `prompt`, if the context has a limit. `checkpoint` tells of RoPE scaling."""
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(prompt) >= vocabulary:
        raise CheckpointError(f"the tokenizer gave token {max(prompt)}, but the model has only {vocabulary}")
    config = model.config.get_text_config()
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    if checkpoint is not None:
        context = side_files.context_length(checkpoint, context)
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
    heads = output_heads(model)  # generating needs only the last row of logits
    for layer in kinds.values():
        for count in (1,) if layer in heads else (rows, 1):
            layer(torch.zeros(count, layer.in_features, dtype=layer.dtype))


class _Streamer(transformers.TextStreamer):
    """It writes neither an end token nor a stop string, and is the criterion that stops at the latter."""

    def __init__(
        self, tokenizer: Any, write: Callable[[str], None], ends: Collection[int], stops: Collection[str]
    ) -> None:
        super().__init__(tokenizer, skip_special_tokens=True)
        self._write, self._ends, self._stops = write, ends, stops
        self._held, self._stopped = "", False
        self.times: list[float] = []  # of the prompt, then of each new token

    def put(self, value: torch.Tensor) -> None:
        self.times.append(time.perf_counter())
        if len(self.times) > 1 and int(value) not in self._ends:
            super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        if self._stopped:
            return
        text = self._held + text
        places = [text.find(stop) for stop in self._stops if stop in text]
        self._stopped = bool(places)
        held = 0 if stream_end else max(map(len, self._stops), default=1) - 1  # it may begin a stop string
        end = min(places, default=max(len(text) - held, 0))
        self._write(text[:end])
        self._held = text[end:]

    def __call__(self, tokens: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        if not self._stopped and self._stops:  # the parent holds a word back until the next begins
            pending = self.tokenizer.decode(self.token_cache, skip_special_tokens=True)[self.print_len :]
            if any(stop in self._held + pending for stop in self._stops):
                self.on_finalized_text(pending)
        return torch.tensor([self._stopped])


def _check_logits(model: Any, inputs: Any, output: Any) -> None:
    if not is_spoilt(output):
        return
    if model.dtype == torch.float16:
        raise IronValueError(f"{OVERFLOW}; try --dtype bf16")
    raise IronValueError(f"the logits are not finite in {model.dtype}: check the weights and config.json")


@torch.inference_mode()
def stream(
    model: Any, tokenizer: Any, prompt: list[int], write: Callable[[str], None], **settings: Any
) -> Speed:
    """Continues `prompt`, passing the text to `write` as it comes. `settings` go to `model.generate`."""
    config, tokens = model.generation_config, torch.tensor([prompt])
    settings = _ONE_STREAM | settings
    ends = settings.get("eos_token_id", config.eos_token_id)
    ends = tokenizer.eos_token_id if ends is None else ends
    ends = [ends] if isinstance(ends, int) else list(ends or [])
    stops = side_files.as_stop_strings(settings.get("stop_strings", config.stop_strings), "stop_strings")
    streamer = _Streamer(tokenizer, write, ends, stops)
    # One sequence is never padded. transformers would match stop strings itself, given a tokenizer.
    settings |= {"eos_token_id": ends or None, "pad_token_id": 0, "stop_strings": None}
    settings["stopping_criteria"] = [*settings.get("stopping_criteria", ()), streamer]
    if settings.get("temperature", config.temperature) == 0:  # greedy, which transformers will not infer
        settings |= {"do_sample": False, "temperature": None}
    if config.top_k == -1:  # vLLM's way to say "no limit"
        settings.setdefault("top_k", 0)
    try:
        with model.register_forward_hook(_check_logits, prepend=True):
            model.generate(tokens, attention_mask=torch.ones_like(tokens), streamer=streamer, **settings)
    except (IronError, OSError, MemoryError):
        raise
    except Exception as error:  # a setting of the wrong type can fail anywhere
        raise IronValueError(
            f"cannot generate: {error}\nCheck the temperature, generation_config.json and config.json."
        ) from error
    start, *times = streamer.times
    return Speed(len(prompt), times[0] - start, len(times), times[-1] - times[0])

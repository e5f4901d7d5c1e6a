"""From texts to the tokens that an encoder reads, and from those to batches."""

from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import brief, warn
from iron.errors import CheckpointError, ContextError, IronTypeError, IronValueError
from iron.formats.checks import either
from iron.formats.packing import round_up
from iron.llm.encoders.pipeline import Pipeline
from iron.llm.tokenizer import Tokenizer

# Attention streams all of a batch's keys past each query, so larger batches gain nothing.
BATCH_TOKENS, BATCH_TEXTS = 512, 128
_CUT_TOKENS = 128  # Cutting a text changes fewer tokens than this before the cut.
Overflow = Literal["warn", "cut", "refuse"]


class TextReader:
    def __init__(self, checkpoint: Checkpoint, pipeline: Pipeline) -> None:
        self._tokenizer, self._pipeline = Tokenizer(checkpoint), pipeline
        self._room = pipeline.max_tokens - len(self._tokenizer.prefix) - len(self._tokenizer.suffix)
        if self._room < 1:
            raise CheckpointError(
                f"{checkpoint.path}: its limit of {pipeline.max_tokens} tokens holds no text"
            )

    def tokenize(self, texts: Sequence[str], prompt_name: str | None, overflow: Overflow) -> list[list[int]]:
        prompt, tokenizer, result, cut = self._prompt(prompt_name), self._tokenizer, [], []
        for index, text in enumerate(texts):
            if not isinstance(text, str):
                raise IronTypeError(f"each text must be a string, but text {index} is {brief(text)}")
            ids = self._enough_tokens(prompt + text)
            if len(ids) > self._room:
                if overflow == "refuse":
                    raise ContextError(
                        f"the text that begins {brief(text[:40])} has over {self._pipeline.max_tokens} tokens"
                    )
                cut.append(index)
                ids = ids[-self._room :] if self._pipeline.cuts_start else ids[: self._room]
            result.append([*tokenizer.prefix, *ids, *tokenizer.suffix])
        if cut and overflow == "warn":
            warn(
                f"{len(cut)} of {len(texts)} texts had more than the model's {self._pipeline.max_tokens} "
                f"tokens, and were cut; the first begins {brief(texts[cut[0]][:40])}"
            )
        return result

    def prompt_tokens(self, prompt_name: str | None) -> int:
        """Count the tokens that come before the text's own."""
        prompt = self._prompt(prompt_name)
        return len(self._tokenizer.prefix) + len(self._encode(prompt)) if prompt else 0

    def _prompt(self, name: str | None) -> str:
        prompts, name = self._pipeline.prompts, self._pipeline.default_prompt if name is None else name
        if name is None:
            return ""
        if not isinstance(name, str) or name not in prompts:
            raise IronValueError(f"the model's prompts are named {either(list(prompts))}, not {brief(name)}")
        return prompts[name]

    def _enough_tokens(self, text: str) -> list[int]:
        """Tokenize all of a text, or of a huge one little more than will be kept."""
        size = 16 * (self._room + _CUT_TOKENS)
        while True:
            ids = self._encode(text[-size:] if self._pipeline.cuts_start else text[:size])
            if size >= len(text) or len(ids) > self._room + _CUT_TOKENS:
                return ids
            size *= 4

    def _encode(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.lower() if self._pipeline.lowercases else text)


def batches(lengths: Sequence[int]) -> Iterator[list[int]]:
    """Group texts by their indices. The longest go first, and the shortest fill what room is left."""
    left = deque(sorted(range(len(lengths)), key=lengths.__getitem__))
    while left:
        batch = [left.pop()]
        room = BATCH_TOKENS - lengths[batch[0]]
        for end, take in ((-1, left.pop), (0, left.popleft)):
            while left and lengths[left[end]] <= room and len(batch) < BATCH_TEXTS:
                batch.append(take())
                room -= lengths[batch[-1]]
        yield batch


def bucket(tokens: int) -> int:
    """Give the rows of a batch. Each number of rows is recorded once, so there are few."""
    if tokens <= 32:
        return round_up(tokens, 16)
    return round_up(tokens, max(64, 1 << (tokens - 1).bit_length() >> 3))

"""The generation loop: from a prompt to streamed text, on any decoder that keeps a state."""

import time
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError
from iron.llm.prompts import Prompter
from iron.llm.sampling import Sampler, check_number, model_sampling
from iron.llm.stream import TextStream
from iron.llm.tokenizer import Tokenizer
from iron.llm.tokens import as_ids, context_error

if TYPE_CHECKING:
    from iron.llm.template import Messages


class State(Protocol):
    """A decoder with its KV cache."""

    @property
    def ids(self) -> list[int]:
        """The tokens in the cache."""

    @property
    def context(self) -> int:
        """How many it can hold."""

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Appends at least one token, and returns the logits after the last, f32 [vocabulary]."""

    def truncate(self, length: int) -> None:
        """Keeps the first `length` tokens, or fewer if it must."""


class Generator(Prompter):
    """All that a model's files say about text. It keeps no state, so one serves any number of answers."""

    def __init__(self, checkpoint: Checkpoint, vocabulary: int, tokenizer: Tokenizer | None = None) -> None:
        super().__init__(checkpoint, tokenizer)
        self.sampling = model_sampling(checkpoint)
        self.stops = side_files.stop_strings(checkpoint)
        self.ends = side_files.end_tokens(checkpoint, self.tokenizer.token_id)
        if (end := self.tokenizer.token_id(self.tokenizer.named.get("eos_token", ""))) is not None:
            self.ends |= {end}  # the tokenizer's default, where no file names one
        self._vocabulary = vocabulary

    def generate(
        self,
        state: State,
        prompt: "str | Messages | Sequence[int]",
        *,
        max_tokens: int | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        min_p: float | None = None,
        repetition_penalty: float | None = None,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
        fit: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> "Generation":
        """Checks everything at once; the state is not touched until the answer is iterated.

        A setting of None is the model's own, and `stop` adds to the model's stop strings. An answer that
        fills the context ends in a ContextError or, with `fit`, as if at `max_tokens`. `variables` go to the
        chat template.
        """
        sampling = self.sampling.overridden(
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            min_p=min_p,
            repetition_penalty=repetition_penalty,
            seed=seed,
        )
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 1, whole=True)
        stops = self.stops + side_files.as_stop_strings(stop, "stop")
        if not isinstance(prompt, str | list | tuple | np.ndarray):
            raise IronTypeError(f"the prompt must be text, or a list of messages, but is {brief(prompt)}")
        given: Any = prompt
        is_chat = len(prompt) > 0 and isinstance(prompt[0], Mapping)
        ids = self.prompt(given, **variables or {}) if is_chat or isinstance(prompt, str) else as_ids(given)
        if not ids:
            raise IronValueError(f"the prompt must make at least one token, but {brief(prompt)} makes none")
        if max(ids) >= self._vocabulary:
            raise IronValueError(
                f"the prompt has token {max(ids)}, but the model has only {self._vocabulary}"
            )
        if len(ids) >= state.context:
            raise context_error(f"the prompt has {len(ids)} tokens", state.context)
        if fit:
            max_tokens = min(max_tokens or state.context, state.context - len(ids))
        continues = not is_chat and any(token not in self.tokenizer.special for token in ids)
        stream = TextStream(self.tokenizer, stops, continues)
        return Generation(state, ids, Sampler(sampling, ids), stream, self.ends, max_tokens)


class Generation(Iterator[str]):
    """One answer, as pieces of text, none of them empty. The attributes keep up as it goes."""

    def __init__(
        self,
        state: State,
        prompt: list[int],
        sampler: Sampler,
        stream: TextStream,
        ends: frozenset[int],
        max_tokens: int | None,
    ) -> None:
        self.prompt = prompt
        self.cached_tokens = 0  # of the prompt, which the state already held
        self.ids: list[int] = []  # the new tokens, with the one that ended the answer
        self.finish_reason: str | None = None  # "stop", "length" or "cancelled"
        self.prefill_seconds = 0.0  # for the first new token
        self.decode_seconds = 0.0  # for all the others
        self._state, self._sampler, self._stream = state, sampler, stream
        self._ends, self._max_tokens = ends, max_tokens
        self._overflows = False

    def cancel(self) -> None:
        """Ends the answer before its next token. Any thread may call it."""
        self.finish_reason = self.finish_reason or "cancelled"

    def __next__(self) -> str:
        while self.finish_reason is None:
            if text := self._step():
                return text
        if self._overflows:
            self._overflows = False
            what = f"the answer goes on after {len(self.prompt)} + {len(self.ids)} tokens"
            raise context_error(what, self._state.context)
        raise StopIteration

    def _step(self) -> str:
        start = time.perf_counter()
        token = self._sampler(self._logits())
        if self.ids:
            self.decode_seconds += time.perf_counter() - start
        else:
            self.prefill_seconds = time.perf_counter() - start
        self.ids.append(token)
        text = "" if token in self._ends else self._stream.add(token)
        if token in self._ends or self._stream.stopped:
            self.finish_reason = "stop"
        elif len(self.ids) == self._max_tokens:
            self.finish_reason = "length"
        elif len(self.prompt) + len(self.ids) >= self._state.context:
            self.finish_reason, self._overflows = "length", True
        return text + self._stream.flush() if self.finish_reason else text

    def _logits(self) -> np.ndarray:
        """Feeds what the state lacks: after the prompt one token, unless another answer has used it."""
        state, wanted = self._state, self.prompt + self.ids
        if state.ids != wanted[:-1]:
            pairs = enumerate(zip(state.ids, wanted[:-1], strict=False))
            shared = next((at for at, (held, new) in pairs if held != new), len(wanted) - 1)
            state.truncate(min(shared, len(state.ids)))
        if not self.ids:
            self.cached_tokens = len(state.ids)
        return state.feed(wanted[len(state.ids) :])

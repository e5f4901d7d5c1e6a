"""The generation loop: one answer, pass by pass, on any decoder that keeps a state."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from iron.errors import ContextError, NonFiniteError
from iron.llm.drafts import Drafter, PassTimes
from iron.llm.logprobs import TokenLogprob, token_logprob
from iron.llm.protocols import DecoderState, shared_length
from iron.llm.reading import AnswerReader, Piece, ToolCall
from iron.llm.sampling import Sampler
from iron.llm.stream import TextStream
from iron.llm.tokens import context_error
from iron.program import running_seconds

if TYPE_CHECKING:
    from iron.llm.grammar import Constraint

_SCORED_ROWS = 256  # The logits of so many of a prompt's tokens are held at a time.


@dataclass
class AnswerRules:
    """How the tokens of one answer are chosen, and what becomes of them. `Generator` makes it."""

    sampler: Sampler
    constraint: "Constraint | None"
    stream: TextStream
    reader: AnswerReader
    ends: frozenset[int]
    max_tokens: int | None
    top_logprobs: int | None
    echo: str | None  # This is the prompt's text, if the answer begins with it.
    new_drafter: Callable[[DecoderState, list[int]], Drafter] | None
    pass_times: PassTimes


class Generation(Iterator[str]):
    """One answer. Iterating runs the model, and yields the text in pieces, none of them empty.

    `pieces` does the same, but yields the thinking and the calls too. The attributes keep up with either.
    """

    def __init__(self, state: DecoderState, prompt: list[int], rules: AnswerRules) -> None:
        self.state = state  # Until the answer begins, another may take its place.
        self.prompt = prompt
        self.ids: list[int] = []  # These are the new tokens, with the one that ended the answer.
        self.text = ""
        self.thinking = ""
        self.calls: list[ToolCall] = []
        self.logprobs: list[TokenLogprob] = []  # If they were asked for, there is one for each of `ids`.
        self.finish_reason: str | None = None  # It becomes "stop", "tool_calls", "length" or "cancelled".
        self.cached_tokens = 0  # The state already held so many tokens of the prompt.
        self.thinking_tokens = 0
        self.prefill_seconds = 0.0  # The prompt and the first new token took this long, less any builds.
        self.passes = 0  # All further tokens took so many passes over the weights.
        self.decode_seconds = 0.0  # Those passes took this long.
        self.drafted = self.accepted = 0  # So many tokens were guessed, and so many guesses were right.
        # When the context fills, this may give a shorter prompt, behind which the answer goes on.
        self.shorter_prompt: Callable[[], list[int] | None] = lambda: None
        self.before_pass: Callable[[], None] = lambda: None  # It may raise, to give the answer up.
        self._rules = rules
        self._drafter: Drafter | None = None
        self._ready: deque[Piece] = deque()
        self._logprobs_given = 0
        self._overflow: ContextError | None = None

    def cancel(self) -> None:
        """End the answer before its next token. Any thread may call this."""
        self.finish_reason = self.finish_reason or "cancelled"

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if piece.kind == "text")

    def pieces(self) -> Iterator[Piece]:
        while self._ready or not self.finish_reason:
            if self._ready:
                yield self._ready.popleft()
            else:
                self._step()
        if overflow := self._overflow:
            self._overflow = None
            raise overflow

    def as_message(self) -> dict[str, object]:
        """Give the answer so far as a message, to add to the conversation."""
        message: dict[str, object] = {"role": "assistant", "content": self.text}
        if self.thinking:
            message["reasoning_content"] = self.thinking
        if self.calls:
            message["tool_calls"] = [call.as_dict() for call in self.calls]
        return message

    def _step(self) -> None:
        self.before_pass()
        start = running_seconds()
        if self.ids:
            self._decode()
            self.decode_seconds += running_seconds() - start
        else:
            self._begin()
            self.prefill_seconds = running_seconds() - start

    def _begin(self) -> None:
        rules = self._rules
        if rules.echo is not None:
            self._publish(Piece("text", rules.echo, logprobs=self._score_prompt()))
        else:
            self._rewind()
            self.cached_tokens = self.state.reusable
        if rules.max_tokens == 0:
            self._finish("length")
            return
        if rules.new_drafter:
            self._drafter = rules.new_drafter(self.state, self.prompt)
        self._sample(self._read_prompt())

    def _score_prompt(self) -> tuple[TokenLogprob, ...]:
        if (top := self._rules.top_logprobs) is None:
            return ()
        self.state.truncate(0)
        scores = [TokenLogprob(self.prompt[0], None, {})]
        for start in range(0, len(self.prompt) - 1, _SCORED_ROWS):
            following = self.prompt[start + 1 : start + 1 + _SCORED_ROWS]
            rows = self.state.feed_all(self.prompt[start : start + len(following)])
            scores += [token_logprob(row, token, top) for row, token in zip(rows, following, strict=True)]
            if self.state.progress:
                self.state.progress(len(scores), len(self.prompt))
        return tuple(scores)

    def _rewind(self) -> int:
        """Cut the state back to what the prompt can reuse. Its last token is always fed, for its logits."""
        shared = shared_length(self.state.ids, self.prompt[:-1])
        self.state.truncate(min(shared, self.state.reusable))
        self.state.truncate(self.state.reusable)  # A cut may leave the cache with fewer tokens still.
        return len(self.state.ids)

    def _read_prompt(self) -> np.ndarray:
        return self.state.feed_prompt(self.prompt[self._rewind() :])

    def _decode(self) -> None:
        """Make one pass, on the last token and any guesses, and sample for as long as the guesses hold."""
        state, prompt = self.state, self.prompt
        if state.ids != prompt + self.ids[:-1]:
            self._restore()
        guesses = self._guess()
        try:
            rows = self._forward([self.ids[-1], *guesses])
        except NonFiniteError:
            if not guesses:
                raise
            guesses = []  # A token that the model would never have chosen must not fail the answer.
            self._restore()
            rows = self._forward(self.ids[-1:])
        self.drafted += len(guesses)
        for logits, guess in zip(rows, [*guesses, None], strict=True):
            if self._sample(logits) != guess:
                break
            self.accepted += 1
            if self.finish_reason or self.prompt is not prompt:
                break
        state.truncate(len(prompt) + len(self.ids) - 1)

    def _restore(self) -> None:
        """Feed the prompt and the answer so far once more, just as they were first fed.

        Another answer may have used the state, or a shorter prompt may have taken this one's place.
        """
        self._read_prompt()
        fed, earlier = 0, self.ids[:-1]
        while fed < len(earlier):
            tokens = earlier[fed : fed + 1 + self.state.draft_room]
            self.state.feed_all(tokens)
            fed += len(tokens)

    def _guess(self) -> list[int]:
        most = self.state.draft_room
        if self._rules.max_tokens:
            most = min(most, self._rules.max_tokens - len(self.ids) - 1)
        return self._drafter.propose(most) if self._drafter and most > 0 else []

    def _forward(self, tokens: list[int]) -> np.ndarray:
        start = running_seconds()
        rows = self.state.feed_all(tokens)
        self._rules.pass_times.record(len(tokens) - 1, running_seconds() - start)
        self.passes += 1
        return rows

    def _sample(self, logits: np.ndarray) -> int:
        """Choose the next token, pass its text on, and end the answer if it should."""
        rules = self._rules
        token = rules.sampler(logits, rules.constraint.allowed(logits) if rules.constraint else None)
        self.ids.append(token)
        if rules.top_logprobs is not None:
            self.logprobs.append(token_logprob(logits, token, rules.top_logprobs))
        if token in rules.ends:
            self._finish("stop")
            return token
        if rules.constraint:
            rules.constraint.advance(token)
        if self._drafter:
            self._drafter.add(token)
        self._read(rules.stream.add(token), len(self.ids))
        if rules.stream.stopped or rules.reader.done:
            self._finish("stop")
        elif len(self.ids) == rules.max_tokens:
            self._finish("length")
        elif len(self.prompt) + len(self.ids) >= self.state.context:
            self._make_room()
        return token

    def _make_room(self) -> None:
        if shorter := self.shorter_prompt():
            self.prompt = shorter
            return
        what = f"the answer goes on after {len(self.prompt)} + {len(self.ids)} tokens"
        self._overflow = context_error(what, self.state.context)
        self._finish("length")

    def _finish(self, reason: str) -> None:
        has_end_token = bool(self.ids) and self.ids[-1] in self._rules.ends
        spoken = len(self.ids) - 1 if has_end_token else len(self.ids)
        self._read(self._rules.stream.flush(), spoken, last=True)
        self.finish_reason = "tool_calls" if self.calls and reason == "stop" else reason

    def _read(self, text: str, tokens: int, last: bool = False) -> None:
        """Hand the reader the newest text of the answer's first `tokens` tokens."""
        for piece in self._rules.reader.add(text, last):
            piece.logprobs = tuple(self.logprobs[self._logprobs_given : tokens])
            self._logprobs_given = tokens
            self._publish(piece)

    def _publish(self, piece: Piece) -> None:
        if piece.kind == "text":
            self.text += piece.text
        elif piece.kind == "thinking":
            self.thinking += piece.text
            self.thinking_tokens = len(self.ids)
        elif piece.kind == "call":
            self.calls.append(ToolCall(piece.call_id, piece.text))
        else:
            self.calls[-1].arguments += piece.text
        self._ready.append(piece)

"""A conversation that stays within the context, by forgetting its oldest turns."""

from collections import abc
from typing import Any, NamedTuple

from iron.errors import ContextError
from iron.llm.generation import Generator
from iron.llm.protocols import DecoderState
from iron.llm.reading import Piece


class Turn(NamedTuple):
    question: str
    answer: str


class Conversation:
    """Asks one question after another on one state. `settings` go to `Generator.generate`."""

    def __init__(self, text: Generator, state: DecoderState, system: str | None, **settings: Any) -> None:
        self.system = system
        self.turns: list[Turn] = []
        self.dropped = 0  # The last question made it forget so many turns.
        self._text, self._state, self._settings = text, state, settings

    def ask(self, question: str) -> abc.Generator[Piece, None, None]:
        """Yield the answer. As much as was yielded is remembered, however it ends."""
        self.dropped = 0
        try:
            answer = self._text.generate(self._state, self._messages(question), **self._settings)
        except ContextError:
            if not self._drop_turns(question):
                raise
            answer = self._text.generate(self._state, self._messages(question), **self._settings)
        answer.shorter_prompt = lambda: self._drop_turns(question, len(answer.ids))
        said = ""
        try:
            for piece in answer.pieces():
                if piece.kind == "text":
                    said += piece.text
                yield piece
        finally:
            if said:
                self.turns.append(Turn(question, said))

    def _drop_turns(self, question: str, answered: int = 0) -> list[int] | None:
        """Forget turns, and return the new prompt, or None if no forgetting would make room.

        After a drop the whole prompt must be read again, so this frees a quarter of the context if it can.
        """
        context = self._state.context

        def prompt(dropped: int) -> list[int]:
            return self._text.generate(
                self._state, self._messages(question, dropped), **self._settings
            ).prompt

        def fits(dropped: int, room: int) -> bool:
            try:
                return len(prompt(dropped)) + answered <= room
            except ContextError:
                return False

        if not self.turns or not fits(len(self.turns), context - 1):
            return None
        enough = (dropped for dropped in range(1, len(self.turns)) if fits(dropped, context * 3 // 4))
        count = next(enough, len(self.turns))
        del self.turns[:count]
        self.dropped += count
        return prompt(0)

    def _messages(self, question: str, dropped: int = 0) -> list[dict[str, str]]:
        messages = [{"role": "system", "content": self.system}] if self.system else []
        for turn in self.turns[dropped:]:
            messages.append({"role": "user", "content": turn.question})
            messages.append({"role": "assistant", "content": turn.answer})
        return [*messages, {"role": "user", "content": question}]

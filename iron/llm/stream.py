"""From tokens, one at a time, to the text that is safe to show."""

from collections.abc import Sequence

from iron.llm.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of an unfinished character, and what may turn out to be a stop string."""

    def __init__(self, tokenizer: Tokenizer, stops: Sequence[str] = (), continues: bool = False) -> None:
        """With `continues`, the text goes on from other text, so that a space at its start is kept."""
        self.stopped = False  # at a stop string, which is not shown
        self._tokenizer, self._stops = tokenizer, stops
        # Decoders treat a text's first token differently, so later ones are decoded behind a stand-in.
        self._stand_in = [next(iter(tokenizer.special), 0)]
        self._stand_in_length = len(tokenizer.decode(self._stand_in))
        self._tokens = list(self._stand_in) if continues else []
        self._taken = self._stand_in_length if continues else 0  # characters, of the text of those tokens
        self._held = ""

    def add(self, token: int) -> str:
        if token in self._tokenizer.special:
            self.stopped = self.stopped or self._tokenizer.special[token] in self._stops
            return self.flush() if self.stopped else ""
        self._tokens.append(token)
        text = self._tokenizer.decode(self._tokens)
        whole = text.rstrip("\ufffd")
        new, self._taken = whole[self._taken :], max(len(whole), self._taken)
        if whole == text:
            self._tokens, self._taken = list(self._stand_in), self._stand_in_length
        return self._release(new, final=False)

    def flush(self) -> str:
        """What was held back, once no token will follow. An unfinished character is dropped."""
        return self._release("", final=True)

    def _release(self, new: str, final: bool) -> str:
        text = self._held + new
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if final else next(starts, len(text))
        self._held = text[safe:]
        return text[:safe]

"""Between text and tokens."""

from collections.abc import Iterable

from tokenizers import normalizers

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError
from iron.llm import tokenizer_files
from iron.llm.tokens import as_ids

# Unicode keeps this noncharacter for a program's own use. The normalizer drops it, but only after special
# tokens have been looked for, so it hides the one that it stands in.
_BREAK = "\ufdd0"


class Tokenizer:
    named: dict[str, str]  # the text of bos_token, eos_token and the like
    prefix: list[int]  # what the model wants before a prompt that has no template: BOS, or nothing
    special: dict[int, str]  # control tokens, which are no part of an answer's text

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._inner, self.named, self.prefix, self._merges = tokenizer_files.load(checkpoint)
        own = [self._inner.normalizer] if self._inner.normalizer else []
        self._inner.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        self._added = self._inner.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in self._added.items() if token.special}

    def encode(self, text: str) -> list[int]:
        """Special tokens are recognized, and nothing is added."""
        if not isinstance(text, str):
            raise IronTypeError(f"text must be a string, but is {brief(text)}")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise IronValueError("the text must be valid UTF-8, but holds other bytes") from None
        try:
            inner = self._merges.encoder(self._inner, self._added, text) if self._merges else self._inner
            return inner.encode(text, add_special_tokens=False).ids
        except Exception as error:  # the tokenizers library raises plain Exceptions
            raise IronValueError(f"the model's tokenizer cannot encode {brief(text)}: {error}") from error

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out. Those that only pad the model's vocabulary have no text."""
        return self._inner.decode(as_ids(ids), skip_special_tokens=False)

    def spelling(self, token: int) -> str:
        """Give a token as the vocabulary spells it."""
        return self._inner.id_to_token(token) or ""

    def token_id(self, text: str) -> int | None:
        """Return the token that the vocabulary spells so."""
        return self._inner.token_to_id(text)

    def literal(self, text: str) -> str:
        """Change `text` so that `encode` takes the special tokens in it as plain characters."""
        for token in sorted(self.special.keys() & self.encode(text)):
            spelled = self.special[token]
            text = text.replace(spelled, spelled[0] + _BREAK + spelled[1:])
        return text

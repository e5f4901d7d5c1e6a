"""Between text and tokens."""

from collections.abc import Iterable
from itertools import groupby

from tokenizers import normalizers

from iron.checkpoints import Checkpoint
from iron.checkpoints.files import brief
from iron.errors import IronTypeError, IronValueError
from iron.llm import tokenizer_files
from iron.llm.tokens import as_ids

# Unicode keeps this noncharacter for a program's own use. The normalizer drops it, but only after special
# tokens have been looked for, so it hides the one that it stands in.
_BREAK = "\ufdd0"
_PIECE = 4096  # characters that are tokenized at a time, to find out that a text is too long
_CUT_TOKENS = 32  # cutting a text in two adds fewer tokens than this


class Tokenizer:
    named: dict[str, str]  # the text of bos_token, eos_token and the like
    prefix: list[int]  # what the model wants before a prompt that has no template: BOS, or nothing
    suffix: list[int]  # what its files put after a whole text
    special: dict[int, str]  # control tokens, which are no part of an answer's text

    def __init__(self, checkpoint: Checkpoint) -> None:
        stored = tokenizer_files.load(checkpoint)
        self._inner, self._merges = stored.tokenizer, stored.merges
        self.named, self.prefix, self.suffix = stored.named, stored.prefix, stored.suffix
        own = [self._inner.normalizer] if self._inner.normalizer else []
        self._inner.normalizer = normalizers.Sequence([normalizers.Replace(_BREAK, ""), *own])
        self._added = self._inner.get_added_tokens_decoder()
        self.special = {index: token.content for index, token in self._added.items() if token.special}

        # A model may have thousands of special tokens, but they begin in only a few ways.
        self._special_by_start: dict[str, list[str]] = {}
        for spelled in self.special.values():
            if len(spelled) > 1:
                self._special_by_start.setdefault(spelled[:2], []).append(spelled)
        # An added token is plain text, but a byte-level decoder would take its U+00FC for the byte 0xfc.
        is_byte_level = self._inner.decoder is not None and self._inner.decoder.decode(["a\u0120a"]) == "a a"
        self._verbatim = self._added.keys() if is_byte_level else frozenset()

    def encode(self, text: str) -> list[int]:
        """Tokenize text. Special tokens are recognized, and nothing is added."""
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
        """Spell out tokens, the special ones too. Those that only pad the vocabulary have no text."""
        texts = []
        for is_verbatim, run in groupby(as_ids(ids), self._verbatim.__contains__):
            if is_verbatim:
                texts += [self._added[token].content for token in run]
            else:
                texts.append(self._inner.decode(list(run), skip_special_tokens=False))
        return "".join(texts)

    def is_far_over(self, text: str, limit: int) -> bool:
        """Tell whether a text surely has over `limit` tokens, by tokenizing little more than that many."""
        if len(text) <= max(limit, _PIECE):
            return False
        least = 0
        for start in range(0, len(text), _PIECE):
            least += len(self.encode(text[start : start + _PIECE])) - _CUT_TOKENS
            if least > limit:
                return True
        return False

    def spelling(self, token: int) -> str:
        """Give a token as the vocabulary spells it."""
        return self._inner.id_to_token(token) or ""

    def token_id(self, text: str) -> int | None:
        """Return the token that the vocabulary spells so."""
        return self._inner.token_to_id(text)

    def literal(self, text: str) -> str:
        """Change `text` so that `encode` takes the special tokens in it as plain characters."""
        for start, spellings in self._special_by_start.items():
            if start in text:
                text = as_plain_text(text, spellings)
        return text


def as_plain_text(text: str, markers: Iterable[str]) -> str:
    """Change `text` so that `Tokenizer.encode` takes none of the markers in it for an added token."""
    for marker in markers:
        while marker in text:  # One may overlap itself.
            text = text.replace(marker, marker[0] + _BREAK + marker[1:])
    return text

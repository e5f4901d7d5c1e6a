"""Building a tokenizer from a bare vocabulary: byte-level BPE, or SentencePiece."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

NORMAL, UNKNOWN, CONTROL, USER_DEFINED, UNUSED, BYTE = range(1, 7)  # in GGUF and SentencePiece alike
SPACE = "\u2581"

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_MARKS, _SPACES = r" ?[^\s\p{L}\p{N}]+", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{_MARKS}|\s+(?!\S)|\s+"


def _words(digits: int) -> str:
    return rf"{_SUFFIX}|{_LEAD}\p{{L}}+|\p{{N}}{{1,{digits}}}|{_MARKS}[\r\n]*|{_SPACES}"


def _cased_words(digits: int, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|\p{{N}}{{1,{digits}}}|{_MARKS}[\r\n/]*|{_SPACES}"


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a piece that is a token is not built from merges
    bos: bool = False  # unless the file says


# By GGUF's tokenizer.ggml.pre.
SPLITS = {
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3", "falcon3"), Split((_words(3),), True, True)),
    **dict.fromkeys(("dbrx", "smaug-bpe"), Split((_words(3),))),  # Phi-4 has the first
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Split((_words(1),))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), Split((r"\p{N}", _GPT2))),
    **dict.fromkeys(("tekken", "pixtral"), Split((_cased_words(1),), True, True)),
    "gpt-4o": Split((_cased_words(3, f"{_SUFFIX}?"),)),
    "gpt-2": Split((_GPT2,)),
    "deepseek-coder": Split(
        (r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+", r"\p{N}")
    ),
}


def byte_level(ids: dict[str, int], merges: list[tuple[str, str]], split: Split) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def numbered(tokens: Sequence[str], kinds: Sequence[int]) -> dict[str, int]:
    """Unused tokens only pad a vocabulary, and stand for no text."""
    return {token: index for index, token in enumerate(tokens) if kinds[index] != UNUSED}


def sentencepiece(
    tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int], prefix: str, unigram: bool = False
) -> "tuple[Tokenizer, Merges | None]":
    """`prefix` says when text between special tokens gets a space before it: always, first or never."""
    merges = None if unigram else Merges(tokens, scores, kinds)
    if merges:
        tokenizer = Tokenizer(models.BPE(merges.ids, []))
    else:
        unknown = kinds.index(UNKNOWN)
        tokenizer = Tokenizer(models.Unigram(list(zip(tokens, scores, strict=True)), unknown, BYTE in kinds))
    spaces = [normalizers.Prepend(SPACE)] if prefix == "always" else []
    tokenizer.normalizer = normalizers.Sequence([*spaces, normalizers.Replace(" ", SPACE)])
    if prefix == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, "first", split=False)
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence(steps if prefix == "never" else [*steps, decoders.Strip(" ", 1)])
    return tokenizer, merges


class Merges:
    """SentencePiece joins the pair whose union scores highest, so every way to cut a token is a merge.

    Listing them all takes seconds for Gemma, so the first texts get only those that occur in them.
    """

    def __init__(self, tokens: Sequence[str], scores: Sequence[float], kinds: Sequence[int]) -> None:
        self.ids = numbered(tokens, kinds)
        self._scores, self._kinds, self._longest = list(map(float, scores)), kinds, max(map(len, tokens))
        self._fallbacks = [
            token for token, kind in zip(tokens, kinds, strict=True) if kind in (UNKNOWN, BYTE)
        ]
        self._unknown = {"unk_token": tokens[kinds.index(UNKNOWN)]} if UNKNOWN in kinds else {}
        self._whole: Tokenizer | None = None
        self._budget = 32768  # characters that take about as long to search as all merges do to list

    def encoder(self, bare: Tokenizer, added: Mapping[int, AddedToken], text: str) -> Tokenizer:
        """Return `bare` with the merges that `text` needs."""
        self._budget -= len(text) + 100
        if self._budget < 0:
            self._whole = self._whole or self._build(bare, added, self.ids)
            return self._whole
        spelled = bare.normalizer.normalize_str(text)
        runs = {spelled[at : at + n] for at in range(len(spelled)) for n in range(self._longest + 1)}
        runs |= {SPACE + run for run in runs}  # as after a special token
        present = {index: token for index, token in added.items() if token.content in text}
        return self._build(bare, present, [*filter(self.ids.__contains__, runs), *self._fallbacks])

    def _build(self, bare: Tokenizer, added: Mapping[int, AddedToken], pieces: Iterable[str]) -> Tokenizer:
        ids = {piece: self.ids[piece] for piece in pieces}
        ranks = {
            piece: (-self._scores[index], index)
            for piece, index in ids.items()
            if self._kinds[index] in (NORMAL, USER_DEFINED)
        }
        merges = [
            (piece[:cut], piece[cut:])
            for piece in sorted(ranks, key=ranks.__getitem__)
            for cut in range(len(piece) - 1, 0, -1)
            if piece[:cut] in ranks and piece[cut:] in ranks
        ]
        ids |= {token.content: index for index, token in added.items()}
        tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True, fuse_unk=True, **self._unknown))
        tokenizer.normalizer, tokenizer.pre_tokenizer = bare.normalizer, bare.pre_tokenizer
        tokenizer.add_tokens(list(added.values()))
        return tokenizer


def matched_first(tokens: Sequence[str], kinds: Sequence[int]) -> list[AddedToken]:
    """Return the tokens that are found in a text before it is split."""
    return [
        AddedToken(token, special=kind != USER_DEFINED, normalized=False)
        for token, kind in zip(tokens, kinds, strict=True)
        if kind in (UNKNOWN, CONTROL, USER_DEFINED)
    ]

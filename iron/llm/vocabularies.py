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


def _cased_words(digits: str, suffix: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{suffix}|{_LEAD}{_UPPER}+{_LOWER}*{suffix}"
    return rf"{words}|{digits}|{_MARKS}[\r\n/]*|{_SPACES}"


class Split(NamedTuple):
    patterns: tuple[str, ...]  # each cuts the pieces of the one before
    whole_words: bool = False  # a piece that is a token is not built from merges
    bos: bool = False  # unless the file says


_CHINESE_KOREAN = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_NO_PUNCTUATION = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"
_DEEPSEEK_LLM = (
    r"[\r\n]",
    # These are the letters that have a case, but for Georgian's and those of mathematics.
    "\\s?[\\p{Lu}\\p{Ll}\\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u2d00-\u2d2d\U0001d400-\U0001d7ff]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+\z",
    _CHINESE_KOREAN,
    r"\p{N}+",
)
_DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u30ff]+",
    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _SPACES,
)
_QWEN35 = rf"{_SUFFIX}|{_LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{_SPACES}"
_GROUPED_DIGITS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))|\p{N}{1,2}"  # in threes, from the right

# Each row has the values of GGUF's tokenizer.ggml.pre that mean it.
_SPLITS = {
    "default": Split((r"[\p{P}$+<=>^~|]+", _GPT2, r"\p{N}+", "[0-9]{3}")),
    "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 jina-v5-nano lfm2": Split(
        (_words(3),), whole_words=True, bos=True
    ),
    "dbrx smaug-bpe chatglm-bpe": Split((_words(3),)),  # Phi-4 has the first
    "glm4 glm5": Split((_words(3),), whole_words=True),
    "minicpm5": Split((r"\p{N}{1,3}", _words(3)), whole_words=True),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2": Split(
        (_words(1),)
    ),
    "qwen35": Split((_QWEN35,)),
    "ufakzeka": Split((_words(1).removeprefix(f"{_SUFFIX}|"),)),
    "seed-coder": Split((_words(1).replace(rf"{_MARKS}[\r\n]*", _MARKS),)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": Split((r"\p{N}", _GPT2)),
    "tekken pixtral": Split((_cased_words(r"\p{N}"),), whole_words=True, bos=True),
    "tekken-num3": Split((_cased_words(_GROUPED_DIGITS),), whole_words=True, bos=True),
    "gpt-4o llama4 kanana2 talkie minimax-m2": Split((_cased_words(r"\p{N}{1,3}", f"{_SUFFIX}?"),)),
    "gpt-2 phi-2 gigachat a.x-4.0 mellum mpt olmo jais trillion granite-docling exaone4": Split((_GPT2,)),
    "falcon": Split((r"[\p{P}$+<=>^~|`]+", _GPT2, "[0-9]{3}")),
    "poro-chat bloom gpt3-finnish": Split((_NO_PUNCTUATION,)),
    "viking": Split((_NO_PUNCTUATION, r"\p{N}")),
    "deepseek-coder": Split((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CHINESE_KOREAN, r"\p{N}")),
    "deepseek-llm": Split(_DEEPSEEK_LLM),
    "deepseek-v3 hunyuan-dense joyai-llm": Split(_DEEPSEEK_V3),
}
SPLITS = {name: split for names, split in _SPLITS.items() for name in names.split()}


def byte_level(ids: dict[str, int], merges: list[tuple[str, str]], split: Split) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=split.whole_words))
    cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in split.patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def by_characters(ids: dict[str, int], merges: list[tuple[str, str]]) -> Tokenizer:
    """Gemma 4 merges characters rather than bytes, and does not cut a text into words."""
    tokenizer = Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.decoder = sentencepiece_decoder(has_prefix=False)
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
    tokenizer.decoder = sentencepiece_decoder(has_prefix=prefix != "never")
    return tokenizer, merges


def sentencepiece_decoder(has_prefix: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", 1)] if has_prefix else steps)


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

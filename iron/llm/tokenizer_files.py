"""Reading a tokenizer from a GGUF file's metadata, tokenizer.json, tokenizer.model or a bare vocabulary."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief, read_bytes, read_object, warn
from iron.checkpoints.markers import MARKERS
from iron.checkpoints.settings import Settings
from iron.errors import CheckpointError, IronError
from iron.llm import vocabularies
from iron.llm.vocabularies import CONTROL, NORMAL, SPACE, SPLITS, USER_DEFINED, Merges

_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_CLASS_SPLITS = {"qwen2tokenizer": "qwen2", "gpt2tokenizer": "gpt-2"}
_CLASS_TOKENS = {
    "berttokenizer": {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")},
    "llamatokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "gemmatokenizer": {"bos_token": "<bos>", "eos_token": "<eos>", "unk_token": "<unk>"},
    "qwen2tokenizer": {"eos_token": "<|endoftext|>"},
}


class StoredTokenizer(NamedTuple):
    tokenizer: Tokenizer
    named: dict[str, str]  # bos_token, eos_token and the like
    prefix: list[int]  # what the files put before a text: BOS, or nothing
    suffix: list[int]  # and after it
    merges: Merges | None  # which `tokenizer` lacks, and needs to encode


def load(checkpoint: Checkpoint) -> StoredTokenizer:
    return _from_gguf(checkpoint) if checkpoint.gguf else _from_folder(checkpoint)


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except IronError:
        raise
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise CheckpointError(f"{path}: cannot be read as {what}: {error}") from error


def _added(tokenizer: Tokenizer, spelled: str | None, wanted: bool) -> list[int]:
    """Return the BOS or EOS token, if there is one and it is wanted."""
    token = tokenizer.token_to_id(spelled) if wanted and spelled else None
    return [] if token is None else [token]


def _from_gguf(checkpoint: Checkpoint) -> StoredTokenizer:
    metadata, named = side_files.model_settings(checkpoint), side_files.special_tokens(checkpoint)

    def listed(name: str, default: list[Any] | None = None, count: int | None = None) -> list[Any]:
        value = metadata.get(key := f"tokenizer.ggml.{name}", default)
        if not isinstance(value, list) or len(value) < (count or 0):
            given = "missing" if value is None else brief(value)
            metadata.refuse(f"{key} must be a list{f' of {count} entries' if count else ''}, but is {given}")
        return value[:count]

    model = metadata.choice("tokenizer.ggml.model", ("gpt2", "llama", "gemma4"))
    tokens = listed("tokens")
    kinds = listed("token_type", [NORMAL] * len(tokens), len(tokens))
    with _reading(metadata.file, "a tokenizer"):
        kinds = _with_markers(metadata, tokens, kinds, named)
        if model == "gpt2":
            split = _split(metadata)
            pairs = [tuple(merge.split(" ")) for merge in listed("merges")]
            tokenizer = vocabularies.byte_level(vocabularies.numbered(tokens, kinds), pairs, split)
            bos, merges = split.bos, None
        elif model == "gemma4":
            # A merge may begin with a space of its own, so the cut is sought from its second character.
            pairs = [(merge[: (cut := merge.index(" ", 1))], merge[cut + 1 :]) for merge in listed("merges")]
            tokenizer = vocabularies.by_characters(vocabularies.numbered(tokens, kinds), pairs)
            bos, merges = True, None
        else:
            prefix = "always" if metadata.flag("tokenizer.ggml.add_space_prefix", True) else "never"
            scores = listed("scores", [0.0] * len(tokens), len(tokens))
            tokenizer, merges = vocabularies.sentencepiece(tokens, scores, kinds, prefix)
            bos = True
            for role, index in (("bos_token", 1), ("eos_token", 2)):  # SentencePiece's own defaults
                named.setdefault(role, tokens[index])
        added = vocabularies.matched_first(tokens, kinds)
        # Phi-3's special tokens swallow the space after them, which GGUF cannot say; llama.cpp goes by name.
        if re.search("phi-?3", metadata.word("general.name")):
            kept = ("<unk>", "<s>", "<|endoftext|>")
            added = [
                AddedToken(
                    each.content, special=each.special, normalized=False, rstrip=each.content not in kept
                )
                for each in added
            ]
        tokenizer.add_tokens(added)
    bos = metadata.flag("tokenizer.ggml.add_bos_token", bos) or model == "gemma4"  # Its first files say no.
    eos = metadata.flag("tokenizer.ggml.add_eos_token", False)
    before = _added(tokenizer, named.get("bos_token"), bos)
    return StoredTokenizer(tokenizer, named, before, _added(tokenizer, named.get("eos_token"), eos), merges)


def _split(metadata: Settings) -> vocabularies.Split:
    metadata.choice("tokenizer.ggml.metaspace.prepend_scheme", ["never"], "never")
    if metadata.word("tokenizer.ggml.pre"):
        return SPLITS[metadata.choice("tokenizer.ggml.pre", SPLITS)]
    warn(
        f"{metadata.file}: tokenizer.ggml.pre is missing, so text is cut into words by llama.cpp's default, "
        "which may make the answers worse; convert the model again"
    )
    return SPLITS["default"]


def _with_markers(
    metadata: Settings, tokens: list[str], kinds: list[int], named: dict[str, str]
) -> list[int]:
    """Correct the types of the tokens that begin and end turns, which converters often get wrong."""
    markers = MARKERS | {named[role] for role in ("bos_token", "eos_token") if len(named.get(role, "")) > 2}
    if tokens[2:3] == ["</s>"]:
        markers |= {"</s>"}
    return [CONTROL if token in markers else kind for token, kind in zip(tokens, kinds, strict=True)]


def _from_folder(checkpoint: Checkpoint) -> StoredTokenizer:
    config = side_files.side_file(checkpoint, "tokenizer_config.json")
    kind = config.word("tokenizer_class").removesuffix("fast")
    named = _CLASS_TOKENS.get(kind, {})
    frame = merges = None
    if os.path.lexists(path := checkpoint.folder / "tokenizer.json"):
        with _reading(path, "a tokenizer"):
            data = read_bytes(path)
            tokenizer = Tokenizer.from_str(data.decode(json.detect_encoding(data)))
            tokenizer.no_truncation()
            tokenizer.no_padding()
            # As in transformers, this file outranks add_bos_token.
            framed = tokenizer.encode(tokenizer.id_to_token(0) or "a")
            inside = [at for at, is_added in enumerate(framed.special_tokens_mask) if not is_added]
            frame = framed.ids[: inside[0]], framed.ids[inside[-1] + 1 :]
            _apply_config(tokenizer, config, kind, checkpoint.config.get("model_type"))
        bos = False
    elif os.path.lexists(path := checkpoint.folder / "tokenizer.model"):
        with _reading(path, "a SentencePiece model"):
            tokenizer, merges, own = _from_sentencepiece(path, config)
        named, bos = own | named, True
    elif os.path.lexists(path := checkpoint.folder / "vocab.json"):
        tokenizer, bos = _from_vocab(path, config, kind), False
    elif os.path.lexists(path := checkpoint.folder / "vocab.txt") and kind in ("berttokenizer", ""):
        tokenizer, bos = _from_word_pieces(path, config), False
        named = _CLASS_TOKENS["berttokenizer"]
        frame = _added(tokenizer, named["cls_token"], True), _added(tokenizer, named["sep_token"], True)
    else:
        raise CheckpointError(
            f"{checkpoint.folder}: there is no tokenizer.json, tokenizer.model or vocab.json; "
            "copy the tokenizer's files from the original model"
        )
    named = {role: text for role, text in named.items() if config.values.get(role, text) is not None}
    named |= side_files.special_tokens(checkpoint)
    _add_tokens(tokenizer, checkpoint, config, named)
    if config.flag("split_special_tokens", False):
        config.refuse("split_special_tokens is true, which would split a chat's own markers; set it to false")
    prefix, suffix = frame or (
        _added(tokenizer, named.get("bos_token"), config.flag("add_bos_token", bos)),
        _added(tokenizer, named.get("eos_token"), config.flag("add_eos_token", False)),
    )
    return StoredTokenizer(_with_raw_specials(tokenizer), named, prefix, suffix, merges)


def _apply_config(tokenizer: Tokenizer, config: Settings, kind: str, family: object) -> None:
    """Apply the settings of tokenizer_config.json that outrank tokenizer.json in transformers."""
    steps = tokenizer.pre_tokenizer
    if config.flag("fix_mistral_regex", False) and isinstance(steps, pre_tokenizers.Sequence):
        steps[0] = pre_tokenizers.Split(Regex(SPLITS["tekken"].patterns[0]), "isolated")
    is_berts = kind == "berttokenizer" and isinstance(tokenizer.normalizer, normalizers.BertNormalizer)
    if is_berts and config.get("do_lower_case") is not None:
        tokenizer.normalizer = _bert_normalizer(config)
    if config.get("add_prefix_space") is None:
        return
    wants_space = config.flag("add_prefix_space", False)
    if kind in ("gpt2tokenizer", "robertatokenizer") and isinstance(steps, pre_tokenizers.ByteLevel):
        steps.add_prefix_space = wants_space
    elif kind == "qwen2tokenizer" and wants_space:
        warn(f"{config.file}: add_prefix_space is ignored, since it would put a space before every word")
    elif (kind, family) == ("llamatokenizer", "llama") and not wants_space:
        tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Replace(" ", SPACE), None
        tokenizer.decoder = vocabularies.sentencepiece_decoder(has_prefix=False)


def _with_raw_specials(tokenizer: Tokenizer) -> Tokenizer:
    """Make markers special, and have special tokens found only as they are spelled, as llama.cpp does.

    One that is found after normalizing could not be hidden in a message, and would match other spellings.
    """

    def is_wrong(content: str, special: bool, normalized: bool) -> bool:
        return normalized if special else content in MARKERS

    added = tokenizer.get_added_tokens_decoder().values()
    if not any(is_wrong(token.content, token.special, token.normalized) for token in added):
        return tokenizer
    described = json.loads(tokenizer.to_str())
    for token in described["added_tokens"]:
        if is_wrong(token["content"], token["special"], token["normalized"]):
            token.update(special=True, normalized=False)
    return Tokenizer.from_str(json.dumps(described))


def _from_sentencepiece(path: Path, config: Settings) -> tuple[Tokenizer, Merges | None, dict[str, str]]:
    from sentencepiece import sentencepiece_model_pb2

    model = sentencepiece_model_pb2.ModelProto.FromString(read_bytes(path))
    trainer, spec = model.trainer_spec, model.normalizer_spec
    if not model.pieces:
        raise ValueError("it holds no pieces")
    if trainer.model_type not in (trainer.BPE, trainer.UNIGRAM) or trainer.treat_whitespace_as_suffix:
        raise ValueError("only BPE and unigram models, with spaces before words, are supported")
    kinds, scores = [piece.type for piece in model.pieces], [piece.score for piece in model.pieces]
    # These are matched before spaces are replaced.
    tokens = [p.piece.replace(SPACE, " ") if p.type == USER_DEFINED else p.piece for p in model.pieces]
    prefix = "always" if config.flag("legacy", True) else "first"
    prefix = prefix if config.flag("add_prefix_space", spec.add_dummy_prefix) else "never"
    unigram = trainer.model_type == trainer.UNIGRAM
    tokenizer, merges = vocabularies.sentencepiece(tokens, scores, kinds, prefix, unigram)
    steps: list[Any] = (
        [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    )
    if spec.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    tokenizer.normalizer = normalizers.Sequence([*steps, tokenizer.normalizer])
    tokenizer.add_tokens(vocabularies.matched_first(tokens, kinds))
    roles = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id}
    return (
        tokenizer,
        merges,
        {role: tokens[index] for role, index in roles.items() if 0 <= index < len(tokens)},
    )


def _from_word_pieces(path: Path, config: Settings) -> Tokenizer:
    with _reading(path, "a list of word pieces"):
        lines = read_bytes(path).decode("utf-8-sig").split("\n")
        ids = {line.removesuffix("\r"): index for index, line in enumerate(lines) if line}
        tokenizer = Tokenizer(models.WordPiece(ids, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = (
        _bert_normalizer(config),
        pre_tokenizers.BertPreTokenizer(),
    )
    tokenizer.decoder = decoders.WordPiece()
    return tokenizer


def _bert_normalizer(config: Settings) -> normalizers.Normalizer:
    lowers = config.flag("do_lower_case", True)
    return normalizers.BertNormalizer(
        handle_chinese_chars=config.flag("tokenize_chinese_chars", True),
        strip_accents=config.flag("strip_accents", lowers),
        lowercase=lowers,
    )


def _from_vocab(path: Path, config: Settings, kind: str) -> Tokenizer:
    if kind not in _CLASS_SPLITS:
        config.refuse(
            f"tokenizer_class is {brief(config.get('tokenizer_class'))}, which needs tokenizer.json"
        )
    ids, merges = read_object(path), path.with_name("merges.txt")
    with _reading(merges, "the merges of vocab.json"):
        lines = read_bytes(merges).decode("utf-8-sig").splitlines()
        pairs: list[Any] = [
            tuple(line.split(" ")) for line in lines if line and not line.startswith("#version")
        ]
        tokenizer = vocabularies.byte_level(ids, pairs, SPLITS[_CLASS_SPLITS[kind]])
    if kind == "qwen2tokenizer":
        tokenizer.normalizer = normalizers.NFC()
    return tokenizer


def _add_tokens(
    tokenizer: Tokenizer, checkpoint: Checkpoint, config: Settings, named: dict[str, str]
) -> None:
    """Add the tokens that only the files beside the vocabulary list, or call special."""
    source, listed = config, config.section("added_tokens_decoder").values
    if not listed:
        source = side_files.side_file(checkpoint, "added_tokens.json")
        listed = {str(source.integer(text)): {"content": text} for text in source.values}
    present = {token.content: token.special for token in tokenizer.get_added_tokens_decoder().values()}
    with _reading(source.file, "a list of added tokens"):
        new = sorted((int(key), entry) for key, entry in listed.items() if entry["content"] not in present)
        flags = [
            {"normalized": False} | {key: entry[key] for key in _FLAGS if key in entry} for _, entry in new
        ]
        tokenizer.add_tokens([AddedToken(e["content"], **f) for (_, e), f in zip(new, flags, strict=True)])
        for index, entry in new:
            if (given := tokenizer.token_to_id(entry["content"])) != index:
                source.refuse(f"it numbers {brief(entry['content'])} {index}, but the vocabulary, {given}")

    texts = list(named.values())
    for owner in (config, side_files.side_file(checkpoint, "special_tokens_map.json")):
        for key in ("additional_special_tokens", "extra_special_tokens"):
            with _reading(owner.file, f"a list of {key}"):
                extra = owner.get(key, [])
                items = extra.values() if isinstance(extra, dict) else extra
                texts += [item if isinstance(item, str) else str(item["content"]) for item in items]
    known = {*present, *(entry["content"] for _, entry in new if "special" in entry)}
    tokenizer.add_special_tokens([text for text in texts if text not in known])

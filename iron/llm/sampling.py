"""Choosing the next token."""

import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import blaming, brief, warn
from iron.checkpoints.settings import Settings
from iron.errors import IronTypeError, IronValueError, NonFiniteError

_BLOCK = 512
_GGUF = "general.sampling."
# Settings of a model's own that would change its text, with the values at which they do not.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff"), 0),
    **dict.fromkeys(("bad_words_ids", "begin_suppress_tokens", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
    **dict.fromkeys(("top_h", "watermarking_config", "dola_layers", "constraints", "force_words_ids"), None),
    **dict.fromkeys(("max_time", _GGUF + "sequence"), None),
    **dict.fromkeys(("encoder_no_repeat_ngram_size", "token_healing"), 0),
    **dict.fromkeys((_GGUF + "mirostat", _GGUF + "xtc_probability"), 0),
}


def check_number(name: str, value: Any, low: float, high: float = math.inf, whole: bool = False) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral if whole else numbers.Real):
        raise IronTypeError(f"{name} must be {'an integer' if whole else 'a number'}, but is {brief(value)}")
    if not low <= value <= min(high, 1e300):  # type: ignore[operator]
        bounds = f"finite, and at least {low}" if high == math.inf else f"from {low} to {high}"
        raise IronValueError(f"{name} must be {bounds}, but is {brief(value)}")


@dataclass(frozen=True)
class Sampling:
    """How tokens are chosen. As in transformers, penalties come first, then temperature, then the cuts.

    Tokens that tie at a cut are all kept.
    """

    repetition_penalty: float = 1.0  # It applies to the tokens of the prompt and of the answer.
    temperature: float = 0.0  # 0 takes the likeliest token.
    top_k: int = 0  # 0 keeps all.
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    penalty_last_n: int = -1  # The penalties look at so many of the latest tokens, or with -1 at all.
    presence_penalty: float = 0.0  # This and the next are OpenAI's, and count only the answer's tokens.
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    suppress_tokens: Sequence[int] = ()  # These are never chosen.

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)
        check_number("penalty_last_n", self.penalty_last_n, -1, whole=True)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        if not isinstance(self.logit_bias, Mapping):
            raise IronTypeError(f"logit_bias must map tokens to numbers, but is {brief(self.logit_bias)}")
        for token, bias in self.logit_bias.items():
            check_number("a token of logit_bias", token, 0, whole=True)
            check_number("logit_bias", bias, -100, 100)
        for token in self.suppress_tokens:
            check_number("a token of suppress_tokens", token, 0, whole=True)

    def overridden(self, **options: Any) -> Self:
        """Change some settings. None keeps a value, and to name a cut is to ask for sampling."""
        if unknown := options.keys() - {setting.name for setting in fields(self)}:
            raise IronTypeError(f"generate has no setting called {min(unknown)!r}")
        given = {name: value for name, value in options.items() if value is not None}
        if self.temperature == 0 and given.keys() & {"top_k", "top_p", "min_p"}:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)


def model_sampling(checkpoint: Checkpoint) -> Sampling:
    """Read the model's defaults. A model that has none is greedy."""
    settings = side_files.generation_settings(checkpoint)
    for key, neutral in _NOT_APPLIED.items():
        if settings.get(key) not in (None, [], neutral):
            warn(f"{settings.file}: {key} is {brief(settings.get(key))}, which iron.llm does not apply")
    with blaming(settings.file):
        return _gguf_sampling(settings) if checkpoint.gguf else _folder_sampling(settings)


def _gguf_sampling(settings: Settings) -> Sampling:
    samples = any(_GGUF + key in settings.values for key in ("temp", "top_k", "top_p", "min_p"))
    # A penalty that the file names was chosen for llama.cpp, whose default window is 64 tokens.
    window = 64 if _GGUF + "penalty_repeat" in settings.values else -1
    return Sampling(
        repetition_penalty=settings.number(_GGUF + "penalty_repeat", 1),
        penalty_last_n=settings.integer(_GGUF + "penalty_last_n", window),
        temperature=settings.number(_GGUF + "temp", 1) if samples else 0,
        top_k=max(settings.integer(_GGUF + "top_k", 0), 0),  # Some write -1 for none.
        top_p=settings.number(_GGUF + "top_p", 1),
        min_p=settings.number(_GGUF + "min_p", 0),
        suppress_tokens=tuple(settings.integers("tokenizer.ggml.suppress_tokens")),
    )


def _folder_sampling(settings: Settings) -> Sampling:
    samples = settings.flag("do_sample", False)
    top_k = 50 if samples else 0  # transformers leaves this default out of the files that it saves.
    return Sampling(
        repetition_penalty=settings.number("repetition_penalty", 1),
        presence_penalty=settings.number("presence_penalty", 0),
        frequency_penalty=settings.number("frequency_penalty", 0),
        temperature=settings.number("temperature", 1) if samples else 0,
        top_k=max(settings.integer("top_k", top_k), 0),  # Some write -1 for none.
        top_p=settings.number("top_p", 1),
        min_p=settings.number("min_p", 0),
        suppress_tokens=tuple(settings.integers("suppress_tokens")),
    )


class Sampler:
    """Draws the tokens of one answer."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int] = ()) -> None:
        self._sampling = sampling
        self._history = np.fromiter(prompt, np.intp)
        self._prompt_length = len(self._history)
        self._biased = np.fromiter(sampling.logit_bias.keys(), np.intp)
        self._biases = np.fromiter(sampling.logit_bias.values(), np.float32)
        self._suppressed = np.fromiter(sampling.suppress_tokens, np.intp)
        seed = None if sampling.seed is None else int(sampling.seed) % 2**64
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def __call__(self, logits: np.ndarray, allowed: np.ndarray | None = None) -> int:
        """Choose among the `allowed` tokens, or all. The logits, f32 [vocabulary], are left as they are."""
        if not np.isfinite(logits).all():
            raise NonFiniteError(
                "the model's logits are not finite: its weights are damaged, or its activations overflow"
            )
        logits = self._adjusted(logits)
        token = self._choose(logits) if allowed is None else int(allowed[self._choose(logits[allowed])])
        self._history = np.append(self._history, token)
        return token

    def _adjusted(self, logits: np.ndarray) -> np.ndarray:
        sampling, logits = self._sampling, logits.copy()
        logits[self._biased] += self._biases
        start = 0 if sampling.penalty_last_n < 0 else max(len(self._history) - sampling.penalty_last_n, 0)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = self._history[start:]
            values = logits[seen].astype(np.float64)
            logits[seen] = np.where(values > 0, values / penalty, values * penalty).clip(-1e38, 1e38)
        if sampling.presence_penalty or sampling.frequency_penalty:
            said, counts = np.unique(self._history[max(start, self._prompt_length) :], return_counts=True)
            logits[said] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        logits[self._suppressed[self._suppressed < len(logits)]] = -1e38
        return logits

    def _choose(self, logits: np.ndarray) -> int:
        if self._random is None:
            return int(logits.argmax())
        indices, weights = _candidates(logits, self._sampling)
        drawn = _draw(weights, self._random)
        return drawn if indices is None else int(indices[drawn])


def _candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray | None, np.ndarray]:
    """Give the tokens that pass the cuts, or None for all, and their weights, of which the largest is 1."""
    tokens = None
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[tokens]
    with np.errstate(over="ignore"):
        weights = logits - logits.max()
        weights *= np.float32(1 / min(max(sampling.temperature, 1e-30), 1e30))
    np.exp(weights.clip(-80, None, out=weights), out=weights)  # Subnormal results are slow.
    least = sampling.min_p
    if sampling.top_p < 1:
        total = float(weights.sum())
        # Whatever lies under this bound sums to less than the tail that is cut, and needs no sorting.
        ranked = np.sort(weights[weights >= min((1 - sampling.top_p) * total / len(weights), 1)])[::-1]
        last = np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total)
        least = max(least, ranked[min(int(last), len(ranked) - 1)])
    if least == 0:
        return tokens, weights
    kept = np.flatnonzero(weights >= least)
    tokens = kept if tokens is None else tokens[kept]
    return tokens, weights[kept]


def _draw(weights: np.ndarray, random: "np.random.Generator") -> int:
    """Draw a block, and then a place in it. One running sum over a vocabulary would take a millisecond."""

    def pick(among: np.ndarray) -> int:
        sums = among.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums[:-1], random.random() * sums[-1], side="right"))

    start = _BLOCK * pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + pick(weights[start : start + _BLOCK])

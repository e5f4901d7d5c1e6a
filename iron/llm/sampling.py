"""Choosing the next token."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import blaming, brief, warn
from iron.errors import IronTypeError, IronValueError, NonFiniteError

_BLOCK = 512
_GGUF = "general.sampling."
# Settings of a model's own that would change its text, with the values at which they do not.
_NOT_APPLIED: dict[str, Any] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"), None),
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
    """They apply in this order, as in transformers. Tokens that tie at a cut are all kept."""

    repetition_penalty: float = 1.0  # on every token of the prompt and the answer
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0  # 0 keeps all
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        check_number("temperature", self.temperature, 0)
        check_number("top_k", self.top_k, 0, whole=True)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        if self.seed is not None:
            check_number("seed", self.seed, -(2**63), 2**64 - 1, whole=True)

    def overridden(self, **options: Any) -> Self:
        """None keeps a value. To name a cut is to ask for sampling, even where the default is greedy."""
        given = {name: value for name, value in options.items() if value is not None}
        if self.temperature == 0 and given.keys() & {"top_k", "top_p", "min_p"}:
            given.setdefault("temperature", 1.0)
        return replace(self, **given)


def model_sampling(checkpoint: Checkpoint) -> Sampling:
    """The model's defaults. One that has none is greedy."""
    settings = side_files.generation_settings(checkpoint)
    for key, neutral in _NOT_APPLIED.items():
        if settings.get(key) not in (None, [], neutral):
            warn(f"{settings.file}: {key} is {brief(settings.get(key))}, which iron.llm does not apply")
    if checkpoint.gguf:
        prefix, penalty, temperature, top_k = _GGUF, "penalty_repeat", "temp", 0
        samples = any(_GGUF + key in settings.values for key in ("temp", "top_k", "top_p", "min_p"))
    else:
        samples = settings.flag("do_sample", False)
        # transformers leaves its default top_k out of the files that it saves.
        prefix, penalty, temperature, top_k = "", "repetition_penalty", "temperature", 50 if samples else 0
    with blaming(settings.file):
        return Sampling(
            repetition_penalty=settings.number(prefix + penalty, 1),
            temperature=settings.number(prefix + temperature, 1) if samples else 0,
            top_k=max(settings.integer(prefix + "top_k", top_k), 0),  # some write -1 for none
            top_p=settings.number(prefix + "top_p", 1),
            min_p=settings.number(prefix + "min_p", 0),
        )


class Sampler:
    """Draws the tokens of one answer."""

    def __init__(self, sampling: Sampling, prompt: Iterable[int] = ()) -> None:
        self._sampling = sampling
        self._seen = set(prompt)
        self._penalized = np.fromiter(self._seen, np.intp)
        seed = None if sampling.seed is None else int(sampling.seed) % 2**64
        self._random = np.random.default_rng(seed) if sampling.temperature else None

    def __call__(self, logits: np.ndarray) -> int:
        """`logits` are f32 [vocabulary], and are left as they are."""
        if not np.isfinite(logits).all():
            raise NonFiniteError(
                "the model's logits are not finite: its weights are damaged, or its activations overflow"
            )
        if (penalty := self._sampling.repetition_penalty) != 1:
            logits = logits.copy()
            seen = logits[self._penalized].astype(np.float64)
            logits[self._penalized] = np.where(seen > 0, seen / penalty, seen * penalty).clip(-1e38, 1e38)
        if self._random is None:
            token = int(logits.argmax())
        else:
            tokens, weights = _candidates(logits, self._sampling)
            index = _draw(weights, self._random)
            token = index if tokens is None else int(tokens[index])
        if penalty != 1 and token not in self._seen:
            self._seen.add(token)
            self._penalized = np.append(self._penalized, token)
        return token


def _candidates(logits: np.ndarray, sampling: Sampling) -> tuple[np.ndarray | None, np.ndarray]:
    """The tokens that pass the cuts, or None for all, and their weights, of which the largest is 1."""
    tokens = None
    if 0 < sampling.top_k < len(logits):
        tokens = np.flatnonzero(logits >= np.partition(logits, -sampling.top_k)[-sampling.top_k])
        logits = logits[tokens]
    with np.errstate(over="ignore"):
        weights = logits - logits.max()
        weights *= np.float32(1 / min(max(sampling.temperature, 1e-30), 1e30))
    np.exp(weights.clip(-80, None, out=weights), out=weights)  # subnormal results are slow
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
    return kept if tokens is None else tokens[kept], weights[kept]


def _draw(weights: np.ndarray, random: "np.random.Generator") -> int:
    """A block, and then a place in it: one running sum over a whole vocabulary would take a millisecond."""

    def pick(among: np.ndarray) -> int:
        sums = among.cumsum(dtype=np.float64)
        return int(np.searchsorted(sums[:-1], random.random() * sums[-1], side="right"))

    start = _BLOCK * pick(np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
    return start + pick(weights[start : start + _BLOCK])

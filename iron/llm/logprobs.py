"""How likely the model found each token, before any penalty, temperature or constraint."""

from typing import NamedTuple

import numpy as np


class TokenLogprob(NamedTuple):
    token: int
    logprob: float | None  # The first token of a prompt has none.
    top: dict[int, float]  # These were the likeliest tokens in its place, the best first.


def token_logprob(logits: np.ndarray, token: int, top: int) -> TokenLogprob:
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum(dtype=np.float64))
    top = min(top, len(logits))
    best = np.argpartition(logprobs, -top)[-top:].tolist() if top else []
    best.sort(key=lambda each: (-logprobs[each], each))
    return TokenLogprob(token, float(logprobs[token]), {each: float(logprobs[each]) for each in best})

"""A decoder in float64 NumPy, on iron.llm's Config and Weights. It judges those, and the real decoder."""

import copy

import numpy as np

from iron import load_weights
from iron.llm.weights import DecoderWeights


def dense(matrix):
    return matrix.astype(np.float64) if isinstance(matrix, np.ndarray) else matrix.dequantize()


def project(x, linear):
    return x @ linear.weight.T + (0 if linear.bias is None else linear.bias)


def turn(x, cos, sin):
    a, b, rest = np.split(x, [cos.shape[1], 2 * cos.shape[1]], axis=-1)
    cos, sin = cos[:, None], sin[:, None]
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


ACTIVATIONS = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


class Decoder:
    def __init__(self, source):
        self.checkpoint = load_weights(source)
        weights = DecoderWeights(self.checkpoint)
        self.config, self.final_norm = weights.config, weights.norm()
        self.embedding, self.head = weights.embedding(), dense(weights.head().weight)
        self.layers = []
        for layer in map(weights.layer, range(self.config.layers)):
            linears = {name: part for name, part in layer._asdict().items() if isinstance(part, tuple)}
            wide = {name: part._replace(weight=dense(part.weight)) for name, part in linears.items()}
            self.layers.append(layer._replace(**wide))

    def norm(self, x, weight):
        if weight is None:
            return x
        return x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.config.eps) * weight

    def attend(self, x, layer, rope, window):
        c, at = self.config, np.arange(len(x))
        q, k, v = (project(x, each).reshape(len(x), -1, c.head_size) for each in (layer.q, layer.k, layer.v))
        q = turn(self.norm(q, layer.q_norm), *rope.rows(at))
        k = turn(self.norm(k, layer.k_norm), *rope.rows(at))
        k, v = (np.repeat(each, c.heads // c.kv_heads, axis=1) for each in (k, v))
        age = at[:, None] - at
        scores = np.einsum("thd,shd->hts", q, k) * c.attention_scale
        scores = np.where((age >= 0) & (age < (window or len(x))), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = np.einsum("hts,shd->thd", shares / shares.sum(axis=-1, keepdims=True), v)
        return project(mixed.reshape(len(x), -1), layer.o)

    def logits(self, ids):
        """[T, vocabulary]"""
        c = self.config
        x = self.embedding(ids).astype(np.float64) * c.embedding_scale
        for layer, rope, window in zip(self.layers, c.ropes, c.windows, strict=True):
            h = self.attend(self.norm(x, layer.attention_norm), layer, rope, window)
            x = x + self.norm(h, layer.post_attention_norm)
            h = self.norm(x, layer.mlp_norm)
            h = project(ACTIVATIONS[c.activation](project(h, layer.gate)) * project(h, layer.up), layer.down)
            x = x + self.norm(h, layer.post_mlp_norm)
        return self.norm(x, self.final_norm) @ self.head.T


class State:
    """What the generation loop runs on. `logits(ids)` gives a row for each token, or at least the last."""

    draft_room = 0

    def __init__(self, logits, context=256):
        self.logits, self.context = logits, context
        self.ids, self.fed, self.progress = [], [], None
        self.held = []  # The tokens of whichever copy was fed last.

    @property
    def reusable(self):
        return len(self.ids)

    @property
    def nbytes(self):
        return self.context

    def feed_prompt(self, ids):
        self.append(ids)
        return self.logits(self.ids)[-1].astype(np.float32)

    def feed_all(self, ids):
        self.append(ids)
        ends = range(len(self.ids) - len(ids) + 1, len(self.ids) + 1)
        return np.array([self.logits(self.ids[:end])[-1] for end in ends], np.float32)

    def append(self, ids):
        assert 0 < len(ids) <= self.context - len(self.ids)
        self.ids += ids
        self.fed.append(list(ids))
        self.held[:] = self.ids

    def truncate(self, length):
        assert 0 <= length <= len(self.ids)
        del self.ids[length:]

    def copy(self, length=None):
        """The copy adds to the same `fed` and `held`."""
        twin = copy.copy(self)
        twin.ids = self.ids[:length]
        return twin

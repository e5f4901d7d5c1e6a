"""A family's own layers, run in float64 NumPy in place of the operators.

Public tools judge this to four digits, which shows mistakes in a family that the operators' rounding would
hide. It then judges generation.
"""

import copy

import numpy as np

from iron import load_weights
from iron.llm.families import read_family
from iron.llm.weights import Tensors


def dense(matrix):
    return matrix.astype(np.float64) if isinstance(matrix, np.ndarray) else matrix.dequantize()


def turn(x, rope):
    if rope is None:
        return x
    cos, sin = (each[:, None] for each in rope.rows(np.arange(len(x))))
    a, b, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([a * cos - b * sin, b * cos + a * sin, rest], axis=-1)


ACTIVATIONS = {
    "silu": lambda x: x / 2 * (1 + np.tanh(x / 2)),
    "gelu": lambda x: x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))),
}


def rms_norm(eps):
    def call(x, weight, residual=None):
        x = x if residual is None else x.astype(np.float64) + residual
        y = x / np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + eps) * weight
        return y if residual is None else (y, x)

    return call


OPERATORS = {
    "RMSNorm": rms_norm,
    "GLU": lambda activation: lambda gate, up: ACTIVATIONS[activation](gate) * up,
}


class Linear:
    def __init__(self, parts):
        self.parts = [part._replace(weight=dense(part.weight)) for part in parts]

    def __call__(self, x, out=None):
        return [x @ part.weight.T + (0 if part.bias is None else part.bias) for part in self.parts]


class WideTensors(Tensors):
    def __init__(self, checkpoint):
        super().__init__(checkpoint, None, {})

    def operator(self, kind, *settings, **keywords):
        return OPERATORS[kind.__name__](*settings, **keywords)

    def pack(self, *matrices):
        return Linear(self._read(matrices))

    pack_head = pack


class WholeText:
    def attend(self, spec, q, k, v):
        q, k, at = turn(q, spec.query_rope), turn(k, spec.rope), np.arange(len(q))
        k, v = (np.repeat(each, spec.heads // spec.kv_heads, axis=1) for each in (k, v))
        age = at[:, None] - at
        scores = np.einsum("thd,shd->hts", q, k) * spec.scale
        scores = np.where((age >= 0) & (age < (spec.window or len(q))), scores, -np.inf)
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return np.einsum("hts,shd->thd", shares / shares.sum(axis=-1, keepdims=True), v)


class Decoder:
    def __init__(self, source):
        self.checkpoint = load_weights(source)
        family = read_family(self.checkpoint)
        family.check(self.checkpoint)
        self.config, self.network = family.config, family.load(WideTensors(self.checkpoint))

    def logits(self, ids):
        """[T, vocabulary]"""
        x = self.network.embedding(ids).astype(np.float64) * self.config.embedding_scale
        return self.network.logits(self.network.hidden_states(x, WholeText()))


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

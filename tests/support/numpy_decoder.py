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


def conv(activation):
    def call(x, taps):
        y = np.einsum("tcj,cj->tc", np.lib.stride_tricks.sliding_window_view(x, taps.shape[1], axis=0), taps)
        return ACTIVATIONS[activation](y) if activation else y

    return call


OPERATORS = {
    "CausalConv1d": conv,
    "RMSNorm": rms_norm,
    "GLU": lambda activation: lambda gate, up: ACTIVATIONS[activation](gate) * up,
}


class Linear:
    def __init__(self, parts):
        self.parts = [part._replace(weight=dense(part.weight)) for part in parts]

    def __call__(self, x, out=None):
        return [x @ part.weight.T + (0 if part.bias is None else part.bias) for part in self.parts]


class ExpertLinear:
    def __init__(self, experts):
        self.experts = [Linear(parts) for parts in experts]

    def __call__(self, x, chosen):
        rows = np.broadcast_to(x, (len(chosen), *x.shape[-2:]))
        results = [self.experts[expert](own) for expert, own in zip(chosen, rows, strict=True)]
        return [np.array(part) for part in zip(*results, strict=True)]


class WideTensors(Tensors):
    def __init__(self, checkpoint):
        super().__init__(checkpoint, None, {})

    def operator(self, kind, *settings, **keywords):
        return OPERATORS[kind.__name__](*settings, **keywords)

    def pack(self, *matrices):
        return Linear(*self._read([matrices]))

    pack_head = pack_wide = pack

    def pack_experts(self, *stacks):
        return ExpertLinear(self._read(list(zip(*stacks, strict=True))))


class Unrounded(np.ndarray):
    """A cast to bf16 leaves it as it is."""

    def astype(self, dtype):
        return self


class WholeText:
    def __init__(self):
        self.caches = {}

    def attend(self, spec, q, k, v, sinks=None):
        if k is not None:
            self.caches[spec.layer] = turn(k, spec.rope), v
        q, at = turn(q, spec.query_rope), np.arange(len(q))
        k, v = (np.repeat(each, spec.heads // spec.kv_heads, axis=1) for each in self.caches[spec.layer])
        age = at[:, None] - at
        scores = np.einsum("thd,shd->hts", q, k) * spec.scale
        scores = np.where((age >= 0) & (age < (spec.window or len(q))), scores, -np.inf)
        top = scores.max(axis=-1, keepdims=True)
        shares = np.exp(scores - top)
        sunk = 0 if sinks is None else np.exp(sinks[:, None, None] - top)
        return np.einsum("hts,shd->thd", shares / (shares.sum(axis=-1, keepdims=True) + sunk), v)

    def with_history(self, spec, x):
        return np.pad(x, ((spec.tokens, 0), (0, 0)))

    def recur(self, spec, q, k, v, g, beta):
        heads = np.arange(spec.value_heads)
        pairs = heads % spec.key_heads if spec.in_turn else heads // (spec.value_heads // spec.key_heads)
        q, k, decay = q[:, pairs], k[:, pairs], np.exp(g)
        state, results = np.zeros((spec.value_heads, spec.head_size, spec.head_size)), []
        for t in range(len(q)):
            state *= decay[t, :, None, None]
            change = beta[t, :, None] * (v[t] - np.einsum("hkv,hk->hv", state, k[t]))
            state += k[t, :, :, None] * change[:, None]
            results.append(np.einsum("hkv,hk->hv", state, q[t]))
        return np.array(results)


class Decoder:
    def __init__(self, source):
        self.checkpoint = load_weights(source)
        family = read_family(self.checkpoint)
        family.check(self.checkpoint)
        self.config, self.network = family.config, family.load(WideTensors(self.checkpoint))

    def logits(self, ids):
        """[T, vocabulary]"""
        x = self.network.embedding(ids).astype(np.float64) * self.config.embedding_scale
        context = WholeText()
        result = self.network.start(x.view(Unrounded), context)
        for layer, block in self.network.routed:
            tokens = zip(result.inputs, *block.experts.choose(np.asarray(result.logits)), strict=True)
            mixed = np.array(
                [weights @ block.experts(row[None], chosen)[:, 0] for row, chosen, weights in tokens]
            )
            result = self.network.resume(layer + 1, *block.finish(mixed, result.x, result.beside), context)
        return np.asarray(self.network.logits(result))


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

"""The layers that families share. Each loads its parts when it is made, and is called inside a program.

A block takes and returns (h, x). x is the residual stream, in f32, and h is what is yet to be added to it:
the next norm does that in the same step.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from iron.llm.parts import AttentionSpec, DeltaSpec, HistorySpec, ModelParts
from iron.llm.weights import StoredMatrix
from iron.operators import GLU, CausalConv1d
from iron.program import Array

MAX_TAPS = 16


class TokenContext(Protocol):
    """A layer reaches the other tokens through this: a decoder's cache, or an encoder's batch of texts."""

    def attend(
        self, spec: AttentionSpec, q: Array, k: Array | None, v: Array | None, sinks: np.ndarray | None = None
    ) -> Array:
        """Apply RoPE, and attend. q is [T, heads, head size]. A layer that shares a cache has no k or v."""

    def with_history(self, spec: HistorySpec, x: Array) -> Array:
        """Give the rows of x, after those of the tokens before it. Before the first token there are zeros."""

    def recur(self, spec: DeltaSpec, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
        """Run GatedDeltaRule on the layer's state."""


Mixer = Callable[[Array, TokenContext], Array]
BlockFunction = Callable[[Array, Array, TokenContext], tuple[Array, Array]]


def sigmoid(x: Any) -> Any:
    return 1 / (1 + np.exp(-x))


class MLP:
    def __init__(self, parts: ModelParts, width: int | None = None) -> None:
        hidden, width = parts.config.hidden, width or parts.config.intermediate
        self.gate_up = parts.linear(hidden, gate=width, up=width)
        self.down = parts.linear(width, down=hidden)
        self.glu = parts.operator(GLU, parts.config.activation)

    def __call__(self, h: Array) -> Array:
        return self.down(self.glu(*self.gate_up(h)))[0]


class SelfAttention:
    """`differences` are fields of its AttentionSpec."""

    def __init__(self, parts: ModelParts, **differences: Any) -> None:
        self.spec = spec = parts.attention(**differences)
        self.qkv = parts.tensors.pack(*self.matrices(parts))
        self.o = parts.linear(spec.heads * spec.head_size, o=parts.config.hidden)

    def matrices(self, parts: ModelParts) -> list[StoredMatrix]:
        spec = self.spec
        width, kv_width = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
        q, k, v = parts.matrices(parts.config.hidden, q=width, k=kv_width, v=kv_width)
        return [_in_halves(q, spec), _in_halves(k, spec), v] if parts.pairs_neighbours else [q, k, v]

    def in_heads(self, rows: Array) -> Array:
        return rows.reshape(len(rows), -1, self.spec.head_size)

    def project(self, h: Array) -> list[Array]:
        """Give q, k and v, each [T, heads, head size]."""
        return [self.in_heads(each) for each in self.qkv(h)]

    def mix(self, h: Array, context: TokenContext) -> Array:
        q, k, v = self.project(h)
        return context.attend(self.spec, q, k, v)

    def __call__(self, h: Array, context: TokenContext) -> Array:
        return self.o(self.mix(h, context).reshape(len(h), -1))[0]


def _in_halves(matrix: StoredMatrix, spec: AttentionSpec) -> StoredMatrix:
    """The file pairs neighbouring rows of a head, and RoPE pairs the halves of what it turns."""
    turned = 2 * len(spec.rope.frequencies) if spec.rope else 0
    evens_first = np.r_[0:turned:2, 1:turned:2, turned : spec.head_size]
    heads = np.arange(len(matrix.weight.rows)).reshape(-1, spec.head_size)
    return matrix.take(heads[:, evens_first].ravel())


class NormedAttention(SelfAttention):
    """Each head of q and k is normalized before RoPE."""

    def __init__(self, parts: ModelParts, **differences: Any) -> None:
        super().__init__(parts, **differences)
        self.q_norm = parts.norm("q_norm", self.spec.head_size)
        self.k_norm = parts.norm("k_norm", self.spec.head_size)

    def project(self, h: Array) -> list[Array]:
        q, k, v = super().project(h)
        return [self.q_norm(q), self.k_norm(k), v]


class Convolution:
    """Each channel is a weighted sum of its own values in the last few tokens."""

    def __init__(self, parts: ModelParts, channels: int, taps: int, activation: str | None = None) -> None:
        self.spec = parts.remember(HistorySpec(parts.layer, channels, taps - 1))
        self.taps = parts.floats("conv", (channels, taps), (channels, 1, taps))
        self.op = parts.operator(CausalConv1d, activation)

    def __call__(self, x: Array, context: TokenContext) -> Array:
        return self.op(context.with_history(self.spec, x), self.taps)


class PreNormBlock:
    """Llama's block normalizes the input of each branch."""

    def __init__(self, parts: ModelParts, attention: Mixer, mlp: Callable[[Array], Array]) -> None:
        self.attention_norm, self.attention = parts.norm("attention_norm"), attention
        self.mlp_norm, self.mlp = parts.norm("mlp_norm"), mlp

    def __call__(self, h: Array, x: Array, context: TokenContext) -> tuple[Array, Array]:
        h, x = self.attention_norm(h, x)
        h, x = self.mlp_norm(self.attention(h, context), x)
        return self.mlp(h), x


class SandwichBlock(PreNormBlock):
    """The result of each branch is normalized too."""

    def __init__(self, parts: ModelParts, attention: Mixer, mlp: Callable[[Array], Array]) -> None:
        super().__init__(parts, attention, mlp)
        self.post_attention_norm = parts.norm("post_attention_norm")
        self.post_mlp_norm = parts.norm("post_mlp_norm")

    def __call__(self, h: Array, x: Array, context: TokenContext) -> tuple[Array, Array]:
        h, x = self.attention_norm(h, x)
        h, x = self.mlp_norm(self.post_attention_norm(self.attention(h, context)), x)
        return self.post_mlp_norm(self.mlp(h)), x

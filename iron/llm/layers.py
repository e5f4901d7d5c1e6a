"""The layers that families share. Each loads its parts when it is made, and is called inside a program.

A block takes and returns (h, x). x is the residual stream, in f32, and h is what is yet to be added to it:
the next norm does that in the same step.
"""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from iron.formats.dtypes import BF16
from iron.llm.parts import AttentionSpec, Parts
from iron.llm.rope import Rope
from iron.llm.weights import StoredMatrix
from iron.operators import GLU
from iron.program import Array


class Context(Protocol):
    """A layer reaches the other tokens through this: a decoder's cache, or an encoder's batch of texts."""

    def attend(self, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        """Apply RoPE, and attend. q is [T, heads, head size], as is the result."""


Mixer = Callable[[Array, Context], Array]
BlockFunction = Callable[[Array, Array, Context], tuple[Array, Array]]


class MLP:
    def __init__(self, parts: Parts, width: int | None = None) -> None:
        hidden, width = parts.config.hidden, width or parts.config.intermediate
        self.gate_up = parts.linear(hidden, gate=width, up=width)
        self.down = parts.linear(width, down=hidden)
        self.glu = parts.operator(GLU, parts.config.activation)

    def __call__(self, h: Array) -> Array:
        return self.down(self.glu(*self.gate_up(h)))[0]


class SelfAttention:
    """`differences` are fields of its AttentionSpec."""

    def __init__(self, parts: Parts, **differences: Any) -> None:
        self.spec = spec = parts.attention(**differences)
        hidden, width, kv_width = (
            parts.config.hidden,
            spec.heads * spec.head_size,
            spec.kv_heads * spec.head_size,
        )
        q, k, v = parts.matrices(hidden, q=width, k=kv_width, v=kv_width)
        if parts.pairs_neighbours:
            q, k = _in_halves(q, spec), _in_halves(k, spec)
        self.qkv = parts.tensors.pack(q, k, v)
        self.o = parts.linear(width, o=hidden)

    def project(self, h: Array) -> list[Array]:
        """Give q, k and v, each [T, heads, head size]."""
        return [each.reshape(len(h), -1, self.spec.head_size) for each in self.qkv(h)]

    def __call__(self, h: Array, context: Context) -> Array:
        mixed = context.attend(self.spec, *self.project(h))
        return self.o(mixed.reshape(len(h), -1))[0]


def _in_halves(matrix: StoredMatrix, spec: AttentionSpec) -> StoredMatrix:
    """The file pairs neighbouring rows of a head, and RoPE pairs the halves of what it turns."""
    turned = 2 * len(spec.rope.frequencies) if spec.rope else 0
    evens_first = np.r_[0:turned:2, 1:turned:2, turned : spec.head_size]
    heads = np.arange(len(matrix.weight.rows)).reshape(-1, spec.head_size)
    return matrix.take(heads[:, evens_first].ravel())


class NormedAttention(SelfAttention):
    """Each head of q and k is normalized before RoPE."""

    def __init__(self, parts: Parts, **differences: Any) -> None:
        super().__init__(parts, **differences)
        self.q_norm = parts.norm("q_norm", self.spec.head_size)
        self.k_norm = parts.norm("k_norm", self.spec.head_size)

    def project(self, h: Array) -> list[Array]:
        q, k, v = super().project(h)
        return [self.q_norm(q), self.k_norm(k), v]


class Block:
    """Llama's block normalizes the input of each branch."""

    def __init__(self, parts: Parts, attention: Mixer, mlp: Callable[[Array], Array]) -> None:
        self.attention_norm, self.attention = parts.norm("attention_norm"), attention
        self.mlp_norm, self.mlp = parts.norm("mlp_norm"), mlp

    def __call__(self, h: Array, x: Array, context: Context) -> tuple[Array, Array]:
        h, x = self.attention_norm(h, x)
        h, x = self.mlp_norm(self.attention(h, context), x)
        return self.mlp(h), x


class SandwichBlock(Block):
    """The result of each branch is normalized too."""

    def __init__(self, parts: Parts, attention: Mixer, mlp: Callable[[Array], Array]) -> None:
        super().__init__(parts, attention, mlp)
        self.post_attention_norm = parts.norm("post_attention_norm")
        self.post_mlp_norm = parts.norm("post_mlp_norm")

    def __call__(self, h: Array, x: Array, context: Context) -> tuple[Array, Array]:
        h, x = self.attention_norm(h, x)
        h, x = self.mlp_norm(self.post_attention_norm(self.attention(h, context)), x)
        return self.post_mlp_norm(self.mlp(h)), x


class Network:
    """This is a whole model: its embedding, its blocks, its last norm and, but for an encoder, its head."""

    def __init__(self, parts: Parts, block: Callable[[Parts], BlockFunction], has_head: bool) -> None:
        config, tensors, names = parts.config, parts.tensors, parts.names
        only_head = config.tied_head and names.has(names.head) and not names.has(names.embedding)
        embedding = names.head if only_head else names.embedding
        tensors.pass_over(f"{names.head}.weight")  # It may be a copy of the embedding.
        if has_head:  # The largest matrix goes first, while memory is free.
            head = embedding if config.tied_head else names.head
            self.head = tensors.pack_head(tensors.matrix(head, config.vocabulary, config.hidden))
        self.blocks = tensors.layers(config.layers, lambda index: block(parts.of_layer(index)))
        self.norm = parts.norm("norm")
        self.embedding = tensors.table(embedding, (config.vocabulary, config.hidden))
        self.attentions = parts.attentions

    def hidden_states(self, x: Array, context: Context) -> Array:
        """x has the tokens' embeddings, f32 [T, hidden]."""
        h: Any = np.zeros(x.shape, BF16)
        for block in self.blocks:
            h, x = block(h, x, context)
        return self.norm(h, x)[0]

    def logits(self, h: Array, out: Array | None = None) -> Array:
        return self.head(h, out)[0]

    @property
    def ropes(self) -> list[Rope]:
        """List each RoPE that some layer uses, once."""
        used = (rope for spec in self.attentions for rope in (spec.rope, spec.query_rope))
        return list(dict.fromkeys(filter(None, used)))

"""The decoder of every family, as programs. Its Config says which parts there are."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from iron.formats.dtypes import BF16
from iron.llm.config import Config
from iron.llm.packing import PackedLayer, PackedLinear
from iron.operators import GLU, Attention, Cast, RMSNorm, RoPE
from iron.program import Array, Program

Angles = tuple[Array, Array]  # The cosines and the sines.


class Decoder:
    """Each program takes the embeddings x, f32 [T, hidden], of the tokens from `position` on.

    It also takes their angles for each of `ropes`, and Arrays of the KV cache, each of some layers as
    [layers, 2, positions, heads, head size], to which it appends. `logits` may write to `out`.
    """

    def __init__(
        self,
        config: Config,
        blocks: Sequence[PackedLayer],
        norm: np.ndarray,
        head: PackedLinear,
        kv: str,
        **place: Any,
    ) -> None:
        self.config, self.blocks, self.final_norm, self.head = config, blocks, norm, head
        self.ropes = list(dict.fromkeys(config.ropes))
        self.rms_norm, self.glu = RMSNorm(config.eps, **place), GLU(config.activation, **place)
        self.rope, self.cast, self.kv = RoPE(**place), Cast(kv, **place), kv
        self.attentions = {w: Attention(config.attention_scale, w, **place) for w in set(config.windows)}
        self.logits = Program(self._logits)
        self.prefill = Program(self._prefill)

    def _logits(
        self,
        x: Array,
        position: int,
        angles: Sequence[Angles],
        cache: Sequence[Array],
        out: Array | None = None,
    ) -> Array:
        layers = zip(self.blocks, chain(*cache), self.config.ropes, self.config.windows, strict=True)
        h: Any = np.zeros(x.shape, BF16)  # x is the residual stream, and h what is yet to be added to it.
        for block, past, rope, window in layers:
            h, x = self.rms_norm(h, block.attention_norm, residual=x)
            h = self._attend(block, h, position, angles[self.ropes.index(rope)], past, window)
            h = self._norm(h, block.post_attention_norm)
            h, x = self.rms_norm(h, block.mlp_norm, residual=x)
            (h,) = block.down(self.glu(*block.gate_up(h)))
            h = self._norm(h, block.post_mlp_norm)
        h, _ = self.rms_norm(h, self.final_norm, residual=x)
        return self.head(h, out)[0]

    def _prefill(self, *inputs: Any) -> None:
        """Fill the cache. Nothing is returned, so the head and most of the last layer fall away."""
        self._logits(*inputs)

    def _attend(
        self, block: PackedLayer, h: Array, position: int, angles: Angles, past: Array, window: int | None
    ) -> Array:
        keys, values = past
        tokens = len(h)
        q, k, v = (each.reshape(tokens, -1, self.config.head_size) for each in block.qkv(h))
        end = position + tokens
        new = slice(position, end)
        q = self.rope(self._norm(q, block.q_norm), *angles)
        if self.kv == "bf16":
            self.rope(self._norm(k, block.k_norm), *angles, out=keys[new])
        else:
            self.cast(self.rope(self._norm(k, block.k_norm), *angles), out=keys[new])
        self.cast(v, out=values[new])
        mixed = self.attentions[window](q, keys[:end], values[:end])
        return block.o(mixed.reshape(tokens, -1))[0]

    def _norm(self, h: Array, weight: np.ndarray | None) -> Array:
        return h if weight is None else self.rms_norm(h, weight)

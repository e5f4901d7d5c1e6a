"""A family's network as the programs that generate: with a KV cache, and with or without the head."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from iron.llm.config import Config
from iron.llm.layers import Network
from iron.llm.parts import AttentionSpec
from iron.llm.rope import Rope
from iron.operators import Attention, Cast, RoPE
from iron.program import Array, Program

Angles = tuple[Array, Array]  # The cosines and the sines.


class Decoder:
    """Each program takes the embeddings x, f32 [T, hidden], of the tokens from `position` on.

    It also takes their angles for each of `ropes`, and Arrays of the KV cache, each of some layers as
    [layers, 2, positions, heads, head size], to which it appends. `logits` may write to `out`.
    """

    def __init__(self, config: Config, network: Network, kv: str, **place: Any) -> None:
        self.config, self.network, self.kv, self.ropes = config, network, kv, network.ropes
        self.rope, self.cast = RoPE(**place), Cast(kv, infinity_to_nan=True, **place)
        self.attentions = {spec: Attention(spec.scale, spec.window, **place) for spec in network.attentions}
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
        context = _CachedContext(
            self, position, dict(zip(self.ropes, angles, strict=True)), list(chain(*cache))
        )
        return self.network.logits(self.network.hidden_states(x, context), out)

    def _prefill(self, *inputs: Any) -> None:
        """Fill the cache. Nothing is returned, so the head and most of the last layer fall away."""
        self._logits(*inputs)


class _CachedContext:
    """The tokens of one pass attend to those in the cache, and join them there."""

    def __init__(
        self, decoder: Decoder, position: int, angles: Mapping[Rope, Angles], layers: Sequence[Array]
    ) -> None:
        self._decoder, self._position, self._angles, self._layers = decoder, position, angles, layers

    def attend(self, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        decoder = self._decoder
        keys, values = self._layers[spec.layer]
        end = self._position + len(q)
        new = slice(self._position, end)
        q = self._turn(q, spec.query_rope)
        if spec.rope and decoder.kv == "bf16":
            decoder.rope(k, *self._angles[spec.rope], out=keys[new])
        else:
            decoder.cast(self._turn(k, spec.rope), out=keys[new])
        decoder.cast(v, out=values[new])
        return decoder.attentions[spec](q, keys[:end], values[:end])

    def _turn(self, x: Array, rope: Rope | None) -> Array:
        return self._decoder.rope(x, *self._angles[rope]) if rope else x

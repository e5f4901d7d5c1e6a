"""A family's network as the programs that generate: with a KV cache, and with or without the head."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from iron.formats.dtypes import DTYPES
from iron.llm.cache import Track, TrackInput
from iron.llm.config import Config
from iron.llm.layers import Network
from iron.llm.parts import AttentionSpec
from iron.llm.rope import Rope
from iron.operators import Attention, Cast, RoPE
from iron.program import Array, Program

Angles = tuple[Array, Array]  # The cosines and the sines.


class Decoder:
    """Each program takes the embeddings x, f32 [T, hidden], of some tokens.

    It also takes their angles for each of `ropes`, and the cache's part for each of `tracks`, to which it
    appends. `logits` may write to `out`.
    """

    def __init__(self, config: Config, network: Network, kv: str, **place: Any) -> None:
        self.config, self.network, self.kv, self.ropes = config, network, kv, network.ropes
        self.rope, self.cast = RoPE(**place), Cast(kv, infinity_to_nan=True, **place)
        self.attentions = {spec: Attention(spec.scale, spec.window, **place) for spec in network.attentions}
        self._layers: dict[Track, list[int]] = {}
        for spec in network.attentions:
            reach = None if spec.window is None else spec.window - 1
            track = Track(2, (spec.kv_heads, spec.head_size), DTYPES[kv], reach)
            self._layers.setdefault(track, []).append(spec.layer)
        self.tracks = {track: len(layers) for track, layers in self._layers.items()}
        self.logits = Program(self._logits)
        self.prefill = Program(self._prefill)
        self.verified: set[tuple[int, str]] = set()  # These kinds of feed have been checked on the NPU.

    @property
    def backend(self) -> str:
        """Name where it runs now. Under "auto", faults may have moved it from npu to cpu."""
        return "cpu" if self.logits.has_left_npu else self.rope.backend

    def _logits(
        self, x: Array, angles: Sequence[Angles], cache: Sequence[TrackInput], out: Array | None = None
    ) -> Array:
        pasts: dict[int, tuple[Array, int]] = {}
        for layers, (arrays, start) in zip(self._layers.values(), cache, strict=True):
            pasts |= {layer: (past, start) for layer, past in zip(layers, chain(*arrays), strict=True)}
        context = _CachedContext(self, dict(zip(self.ropes, angles, strict=True)), pasts)
        return self.network.logits(self.network.hidden_states(x, context), out)

    def _prefill(self, *inputs: Any) -> None:
        """Fill the cache. Nothing is returned, so the head and most of the last layer fall away."""
        self._logits(*inputs)


class _CachedContext:
    """The tokens of one pass attend to those in the cache, and join them there."""

    def __init__(
        self, decoder: Decoder, angles: Mapping[Rope, Angles], pasts: Mapping[int, tuple[Array, int]]
    ) -> None:
        """`pasts` has each layer's rows of the cache, and the row where these tokens start."""
        self._decoder, self._angles, self._pasts = decoder, angles, pasts

    def attend(self, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        decoder = self._decoder
        (keys, values), start = self._pasts[spec.layer]
        end = start + len(q)
        new = slice(start, end)
        q = self._turn(q, spec.query_rope)
        if spec.rope and decoder.kv == "bf16":
            decoder.rope(k, *self._angles[spec.rope], out=keys[new])
        else:
            decoder.cast(self._turn(k, spec.rope), out=keys[new])
        decoder.cast(v, out=values[new])
        return decoder.attentions[spec](q, keys[:end], values[:end])

    def _turn(self, x: Array, rope: Rope | None) -> Array:
        return self._decoder.rope(x, *self._angles[rope]) if rope else x

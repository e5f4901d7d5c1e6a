"""A family's network as the programs that generate: with a cache, and with or without the head."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from iron.dataflow import COLUMNS
from iron.formats.dtypes import BF16, DTYPES
from iron.llm.cache import CacheInput, CacheLayout, Track
from iron.llm.config import Config
from iron.llm.network import DecoderNetwork, nothing_to_add
from iron.llm.parts import AttentionSpec, DeltaSpec, HistorySpec
from iron.llm.passes import MOST_SHORT
from iron.llm.rope import Rope
from iron.llm.routing import RoutedProgram
from iron.operators import Add, Attention, BlockFloatAttention, Cast, Combine, GatedDeltaRule, RoPE
from iron.program import Array, Program, SharedImages

Angles = tuple[Array, Array]  # The cosines and the sines.


class Decoder:
    """Each program takes the embeddings x of some tokens, their angles for each of `ropes`, and the cache.

    It appends the tokens to the cache, which has this `layout`. `logits` may write to `out`.

    Only the last token of a prompt needs the layers from `split` on, but for the keys and values of the
    first of them. So a block stops there, and writes that token's residual stream to `out`. `finish` takes
    it on to the logits.
    """

    def __init__(
        self, config: Config, network: DecoderNetwork, kv: str, block_floats: bool, **place: Any
    ) -> None:
        self.config, self.network, self.kv, self.ropes = config, network, kv, network.ropes
        self.rope, self.cast = RoPE(**place), Cast(kv, infinity_to_nan=True, **place)
        self.attentions: dict[AttentionSpec, Attention] = {}
        self.delta_rules: dict[DeltaSpec, GatedDeltaRule] = {}
        self._layers: dict[Track, dict[int, None]] = {}  # Layers that share a cache are listed once.
        state = None
        for spec in network.memory:
            if isinstance(spec, DeltaSpec):
                self.delta_rules[spec] = GatedDeltaRule("tiled" if spec.in_turn else "grouped", **place)
                state = (len(self.delta_rules), spec.value_heads, spec.head_size, spec.head_size)
                continue
            if isinstance(spec, HistorySpec):
                track = Track(1, (spec.channels,), BF16, spec.tokens, is_history=True)
            else:
                self.attentions[spec] = Attention(spec.scale, spec.window, **place)
                reach = None if spec.window is None else spec.window - 1
                track = Track(2, (spec.kv_heads, spec.head_size), DTYPES[kv], reach)
            self._layers.setdefault(track, {})[spec.layer] = None
        self.layout = CacheLayout({track: len(layers) for track, layers in self._layers.items()}, state)

        # A recurrent state has no way to take one token again.
        self.split = max(
            spec.layer + 1 if spec in self.delta_rules else spec.layer for spec in network.memory
        )
        self._add, self._images = Add("f32", **place), SharedImages()
        self.finish = (
            Program(self._finish, images=self._images) if self.split and not network.routed else None
        )

        self.logits: Program | RoutedProgram
        self.prefill: Program | RoutedProgram
        if network.routed:
            self.logits = RoutedProgram(network, self._context, Combine(**place), has_head=True)
            self.prefill = RoutedProgram(network, self._context, Combine(**place), has_head=False)
        else:
            self.logits, self.prefill = Program(self._logits), Program(self._prefill)
        # In block floats, attention runs on the matmuls' cores, so that one image holds all of a block.
        is_plain = not network.routed and not self.delta_rules
        self.shares_cores = is_plain and block_floats and kv == "bf16" and all(map(_fits, self.attentions))
        self._block_attentions: Mapping[AttentionSpec, Attention] = self.attentions
        if self.shares_cores:
            self._block_attentions = {
                spec: BlockFloatAttention(spec.scale, **place) for spec in self.attentions
            }
        # Otherwise a narrow block leaves attention a quarter of the columns, to the same end.
        self.narrow_prefill = Program(self._narrow_prefill) if is_plain and not self.shares_cores else None
        columns = COLUMNS[self.rope.target] // 4
        self._narrow_attentions = {
            spec: Attention(spec.scale, spec.window, num_aie_columns=columns, **place)
            for spec in self.attentions
        }
        self.verified: set[tuple[int, str, bool]] = set()  # These kinds of feed have been checked on the NPU.
        self.may_hide_damage = block_floats  # This holds until a decoded token has been found finite.

    @property
    def backend(self) -> str:
        """Name where it runs now. Under "auto", faults may have moved it from npu to cpu."""
        return "cpu" if self.logits.has_left_npu else self.rope.backend

    def _logits(
        self, x: Array, angles: Sequence[Angles], cache: CacheInput, out: Array | None = None
    ) -> Array:
        h = self.network.start(x, self._context(angles, cache))
        assert not isinstance(h, tuple)
        return self.network.logits(h, out)

    def finish_on_decodings_image(self, *one_token: Any) -> None:
        """Spare a switch of images before the next token. Threads that race here add the same units."""
        if not self._images.tasks and isinstance(self.logits, Program):
            self._images.add(self.logits.plan(*one_token))

    def _prefill(self, x: Array, angles: Sequence[Angles], cache: CacheInput, out: Array | None) -> None:
        self._fill_cache(x, self._context(angles, cache), CacheInput(*cache).tokens, out)

    def _narrow_prefill(
        self, x: Array, angles: Sequence[Angles], cache: CacheInput, out: Array | None
    ) -> None:
        self._fill_cache(x, self._context(angles, cache, is_narrow=True), CacheInput(*cache).tokens, out)

    def _fill_cache(self, embedded: Array, context: "_CachedContext", tokens: int, out: Array | None) -> None:
        network = self.network
        x, extras = network.unpack(embedded)
        h, x = network.run(range(self.split), nothing_to_add(x), x, context, extras)
        if out is not None:
            self._add(h[tokens - 1 : tokens], x[tokens - 1 : tokens], out=out)
        if self.split < len(network.blocks):  # Nobody reads its result, so most of this layer falls away.
            network.run(range(self.split, self.split + 1), h, x, context, extras)

    def _finish(
        self, embedded: Array, angles: Sequence[Angles], cache: CacheInput, out: Array, x: Array
    ) -> Array:
        _, extras = self.network.unpack(embedded)
        h = self.network.resume(self.split, nothing_to_add(x), x, self._context(angles, cache), extras)
        assert not isinstance(h, tuple)
        return self.network.logits(h, out)

    def _context(
        self, angles: Sequence[Angles], cache: CacheInput, is_narrow: bool = False
    ) -> "_CachedContext":
        cache, pasts = CacheInput(*cache), dict[int, tuple[Array, int]]()
        for layers, (arrays, start) in zip(self._layers.values(), cache.tracks, strict=True):
            pasts |= {layer: (past, start) for layer, past in zip(layers, chain(*arrays), strict=True)}
        attentions = self._narrow_attentions if is_narrow else self._block_attentions
        return _CachedContext(self, attentions, dict(zip(self.ropes, angles, strict=True)), pasts, cache)


def _fits(spec: AttentionSpec) -> bool:
    return spec.window is None and BlockFloatAttention.accepts(spec.heads, spec.kv_heads, spec.head_size)


class _CachedContext:
    """The tokens of one pass read those in the cache, and join them there."""

    def __init__(
        self,
        decoder: Decoder,
        attentions: Mapping[AttentionSpec, Attention],
        angles: Mapping[Rope, Angles],
        pasts: Mapping[int, tuple[Array, int]],
        cache: CacheInput,
    ) -> None:
        """`pasts` has each layer's rows of the cache, and the row where these tokens start.

        `attentions` are those for a block.
        """
        self._decoder, self._angles, self._pasts, self._cache = decoder, angles, pasts, cache
        self._attentions = attentions

    def attend(
        self, spec: AttentionSpec, q: Array, k: Array | None, v: Array | None, sinks: np.ndarray | None = None
    ) -> Array:
        decoder = self._decoder
        (keys, values), start = self._pasts[spec.layer]
        end = start + len(q)
        q = self._turn(q, spec.query_rope)
        if k is not None:
            if spec.rope and decoder.kv == "bf16":
                decoder.rope(k, *self._angles[spec.rope], out=keys[start:end])
            else:
                decoder.cast(self._turn(k, spec.rope), out=keys[start:end])
            decoder.cast(v, out=values[start:end])
        attentions = self._attentions if len(q) > MOST_SHORT else decoder.attentions
        return attentions[spec](q, keys[:end], values[:end], sinks=sinks)

    def with_history(self, spec: HistorySpec, x: Array) -> Array:
        (rows,), start = self._pasts[spec.layer]
        rows[start : start + len(x)] = (
            x * 1
        )  # A formula is written by the cores, but a plain copy by the host.
        return rows[start - spec.tokens : start + len(x)]

    def recur(self, spec: DeltaSpec, q: Array, k: Array, v: Array, g: Array, beta: Array) -> Array:
        cache, index = self._cache, list(self._decoder.delta_rules).index(spec)
        assert cache.state is not None and cache.next_state is not None
        rule = self._decoder.delta_rules[spec]
        return rule(q, k, v, g, beta, cache.state[index], cache.tokens, out=(None, cache.next_state[index]))[
            0
        ]

    def _turn(self, x: Array, rope: Rope | None) -> Array:
        return self._decoder.rope(x, *self._angles[rope]) if rope else x

"""A whole model: its embedding, its blocks, its last norm and, but for an encoder, its head."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from iron.formats.dtypes import BF16
from iron.llm.experts import RoutedBlock, Routing
from iron.llm.layers import BlockFunction, TokenContext
from iron.llm.parts import ModelParts
from iron.llm.rope import Rope
from iron.program import Array

AnyBlock = BlockFunction | RoutedBlock
Extras = Mapping[int, tuple[Array, ...]]  # These layers' blocks take these further arguments.


def nothing_to_add(x: Array) -> Any:
    """Give the h that goes with a residual stream which is complete."""
    return np.zeros(x.shape, BF16)


class DecoderNetwork:
    def __init__(self, parts: ModelParts, block: Callable[[ModelParts], AnyBlock], has_head: bool) -> None:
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
        self.memory = parts.memory
        self.routed = [(at, each) for at, each in enumerate(self.blocks) if isinstance(each, RoutedBlock)]

    def start(self, embedded: Array, context: TokenContext) -> Array | Routing:
        """Run from the embeddings, f32 [T, hidden], to the last norm's result, or to the first router."""
        x, extras = self.unpack(embedded)
        return self.resume(0, nothing_to_add(x), x, context, extras)

    def unpack(self, embedded: Array) -> tuple[Array, Extras]:
        """Give the residual stream before the first layer, and what else the embeddings hold for each."""
        return embedded, {}

    def resume(
        self, first: int, h: Array, x: Array, context: TokenContext, extras: Extras | None = None
    ) -> Array | Routing:
        end = next((layer for layer, _ in self.routed if layer >= first), len(self.blocks))
        h, x = self.run(range(first, end), h, x, context, extras or {})
        if end < len(self.blocks):
            return dict(self.routed)[end].route(h, x, context)
        return self.norm(h, x)[0]

    def run(
        self, layers: range, h: Array, x: Array, context: TokenContext, extras: Extras
    ) -> tuple[Array, Array]:
        """Run some layers, none of which has a router."""
        for layer in layers:
            block = self.blocks[layer]
            assert not isinstance(block, RoutedBlock)
            h, x = block(h, x, context, *extras.get(layer, ()))
        return h, x

    def logits(self, h: Array, out: Array | None = None) -> Array:
        return self.head(h, out)[0]

    @property
    def ropes(self) -> list[Rope]:
        """List each RoPE that some layer uses, once."""
        used = (rope for spec in self.memory.attentions for rope in (spec.rope, spec.query_rope))
        return list(dict.fromkeys(filter(None, used)))

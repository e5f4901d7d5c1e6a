"""A whole model: its embedding, its blocks, its last norm and, but for an encoder, its head."""

from collections.abc import Callable
from typing import Any

import numpy as np

from iron.formats.dtypes import BF16
from iron.llm.experts import RoutedBlock, Routing
from iron.llm.layers import BlockFunction, TokenContext
from iron.llm.parts import ModelParts
from iron.llm.rope import Rope
from iron.program import Array

AnyBlock = BlockFunction | RoutedBlock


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

    def start(self, x: Array, context: TokenContext) -> Array | Routing:
        """Run from the embeddings, f32 [T, hidden], to the last norm's result, or to the first router."""
        h: Any = np.zeros(x.shape, BF16)
        return self.resume(0, h, x, context)

    def resume(self, layer: int, h: Array, x: Array, context: TokenContext) -> Array | Routing:
        for block in self.blocks[layer:]:
            if isinstance(block, RoutedBlock):
                return block.route(h, x, context)
            h, x = block(h, x, context)
        return self.norm(h, x)[0]

    def logits(self, h: Array, out: Array | None = None) -> Array:
        return self.head(h, out)[0]

    @property
    def ropes(self) -> list[Rope]:
        """List each RoPE that some layer uses, once."""
        used = (rope for spec in self.memory.attentions for rope in (spec.rope, spec.query_rope))
        return list(dict.fromkeys(filter(None, used)))

"""Granite is Llama with factors on the embedding, the scores, each branch and the logits."""

import numpy as np

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family
from iron.llm.network import DecoderNetwork
from iron.llm.parts import ModelParts


class Granite(Family):
    model_types = ("granite",)
    architectures = ("granite",)
    defaults = {"max_position_embeddings": 2048, "attention_multiplier": 1}
    gguf_pairs_neighbours = True

    def configure(self, settings: ModelSettings) -> Config:
        settings.require(None, "rope.scaling.finetuned", True)  # llama.cpp turns RoPE off by this key.
        self.logit_divisor = settings.positive("logits_scaling", "logit_scale", 1)
        # Dividing the whole stream by the branches' factor takes no step, and the norms cannot tell.
        branch = settings.positive("residual_multiplier", "residual_scale", 1)
        return settings.config(
            eps=settings.eps() / branch**2,
            embedding_scale=settings.positive("embedding_multiplier", "embedding_scale", 1) / branch,
            attention_scale=settings.positive(
                "attention_multiplier", "attention.scale", settings.head_size**-0.5
            ),
        )

    def network(self, parts: ModelParts, has_head: bool) -> DecoderNetwork:
        network = super().network(parts, has_head)
        if has_head:
            network.norm.weight = network.norm.weight / np.float32(self.logit_divisor)
        return network

"""Ministral 3 is Mistral with queries that grow in steps, each time the original context is passed."""

from dataclasses import replace

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family
from iron.llm.layers import MLP, BlockFunction, PreNormBlock, SelfAttention
from iron.llm.parts import ModelParts


class Ministral3(Family):
    model_types = ("ministral3", "mistral3")
    architectures = ("mistral3",)
    defaults = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16,
            "original_max_position_embeddings": 16384,
            "mscale": 1,
            "mscale_all_dim": 1,
            "llama_4_scaling_beta": 0.1,
        },
    }
    gguf_pairs_neighbours = True

    def configure(self, settings: ModelSettings) -> Config:
        self.query_rope = rope = settings.rope()
        if growth := settings.rope_number("llama_4_scaling_beta", "attention.temperature_scale", 0):
            period = settings.rope_number(
                "original_max_position_embeddings", "rope.scaling.original_context_length"
            )
            # A factor on the queries' cosines and sines takes no step of its own.
            self.query_rope = replace(rope, growth=growth, growth_period=int(period) or settings.context)
            settings.require(None, "rope.dimension_count", settings.head_size)
        return settings.config(
            ropes=(rope,) * settings.layers, windows=settings.windows([True] * settings.layers)
        )

    def block(self, parts: ModelParts) -> BlockFunction:
        return PreNormBlock(parts, SelfAttention(parts, query_rope=self.query_rope), MLP(parts))

"""Llama, which the other families are told apart from, and Mistral, which adds a window."""

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family


class Llama(Family):
    model_types = ("llama",)
    architectures = ("llama",)  # The converter calls Mistral a llama too, and drops its window.
    defaults = {"max_position_embeddings": 2048}
    gguf_pairs_neighbours = True


class Mistral(Family):
    model_types = ("mistral", "mistral3")
    architectures = ("mistral",)
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    gguf_pairs_neighbours = True

    def configure(self, settings: ModelSettings) -> Config:
        return settings.config(windows=settings.windows([True] * settings.layers))

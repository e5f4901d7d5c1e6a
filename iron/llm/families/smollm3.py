"""SmolLM3 is Llama with no RoPE in every fourth layer."""

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family


class SmolLM3(Family):
    model_types = ("smollm3",)
    architectures = ("smollm3",)
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    gguf_pairs_neighbours = True

    def configure(self, settings: ModelSettings) -> Config:
        period = settings.size("no_rope_layer_interval", None, 4)
        usual = [(layer + 1) % period > 0 for layer in range(settings.layers)]
        has_rope = settings.by_layer("no_rope_layers", "attention.rope_pattern", usual)  # 0 means no RoPE.
        rope, has_windows = settings.rope(), settings.flag("use_sliding_window", None, False)
        return settings.config(
            ropes=tuple(rope if each else None for each in has_rope),
            windows=settings.windows([has_windows and not each for each in has_rope]),
        )

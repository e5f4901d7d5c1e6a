"""Phi-3 may turn only a part of each head, and has a window in every layer."""

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family


class Phi3(Family):
    model_types = ("phi3",)
    architectures = ("phi3",)
    defaults = {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}

    def configure(self, settings: ModelSettings) -> Config:
        ropes = (settings.rope(may_be_partial=True),) * settings.layers
        return settings.config(ropes=ropes, windows=settings.windows([True] * settings.layers))

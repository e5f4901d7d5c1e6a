"""Qwen3-MoE is Qwen3 with experts in place of its MLPs."""

import numpy as np

from iron.llm.config import Config, ModelSettings
from iron.llm.experts import EXPERT_NAMES, Choice, ExpertBlock, ExpertMLP, ExpertSizes, largest, softmax
from iron.llm.family import Family
from iron.llm.layers import MLP, NormedAttention, PreNormBlock
from iron.llm.names import LLAMA_NAMES
from iron.llm.network import AnyBlock
from iron.llm.parts import ModelParts


class _UnnormalizedExperts(ExpertMLP):
    """The weights are shares of all the experts, and not of the chosen ones."""

    def choose(self, logits: np.ndarray) -> Choice:
        chosen = largest(logits, self.sizes.used)
        return Choice(chosen, np.take_along_axis(softmax(logits), chosen, -1))


class Qwen3Moe(Family):
    model_types = ("qwen3_moe",)
    architectures = ("qwen3moe",)
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "intermediate_size": 6144,
        "norm_topk_prob": False,
    }
    names = LLAMA_NAMES | EXPERT_NAMES
    harmless_settings = "expert_shared_feed_forward_length"

    def configure(self, settings: ModelSettings) -> Config:
        self.sizes = ExpertSizes.read(settings)
        self.experts = ExpertMLP if settings.flag("norm_topk_prob", None, True) else _UnnormalizedExperts
        period, dense = (
            settings.size("decoder_sparse_step", None, 1),
            settings.integers("mlp_only_layers", None),
        )
        self.dense_layers = {at for at in range(settings.layers) if at in dense or (at + 1) % period}
        has_window = settings.flag("use_sliding_window", None, False)
        return settings.config(windows=settings.windows([has_window] * settings.layers))

    def block(self, parts: ModelParts) -> AnyBlock:
        if parts.index in self.dense_layers:
            return PreNormBlock(parts, NormedAttention(parts), MLP(parts))
        return ExpertBlock(parts, NormedAttention(parts), self.experts(parts, self.sizes))

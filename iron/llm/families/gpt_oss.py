"""gpt-oss has sinks in its attention, biases everywhere, and MXFP4 experts with their own activation."""

from collections.abc import Sequence

import numpy as np

from iron.llm.config import Config, ModelSettings
from iron.llm.experts import EXPERT_NAMES, ExpertBlock, ExpertMLP, ExpertSizes
from iron.llm.family import Family
from iron.llm.layers import SelfAttention, TokenContext, sigmoid
from iron.llm.names import LLAMA_NAMES
from iron.llm.network import AnyBlock
from iron.llm.parts import ModelParts
from iron.llm.weights import Form, StoredMatrix
from iron.program import Array


class _SinkAttention(SelfAttention):
    """Each head has a score of its own, which takes a share of the softmax and adds nothing."""

    def __init__(self, parts: ModelParts) -> None:
        super().__init__(parts)
        self.sinks = parts.floats("sinks", (self.spec.heads,))

    def mix(self, h: Array, context: TokenContext) -> Array:
        q, k, v = self.project(h)
        return context.attend(self.spec, q, k, v, self.sinks)


class _ClampedExperts(ExpertMLP):
    def __init__(self, parts: ModelParts, sizes: ExpertSizes, limit: float, alpha: float) -> None:
        super().__init__(parts, sizes)
        self.limit, self.alpha = limit, alpha

    def matrices(self, parts: ModelParts) -> Sequence[list[StoredMatrix]]:
        (count, _, width), hidden, tensors = self.sizes, parts.config.hidden, parts.tensors
        if parts.is_gguf:
            found = zip(super().matrices(parts), ("expert_gate", "expert_up", "expert_down"), strict=True)
            return [tensors.with_biases(stack, f"{parts.name(part)}.bias") for stack, part in found]

        def stack(part: str, rows: int, columns: int) -> list[StoredMatrix]:
            name = parts.name(part)
            form: Form = "mx_blocks" if tensors.has(f"{name}_blocks") else "transposed"
            return tensors.with_biases(tensors.stack(name, count, rows, columns, form), f"{name}_bias")

        both = stack("stacked_gate_up", 2 * width, hidden)  # Rows of gate and of up take turns.
        gate, up = ([each.take(slice(first, None, 2)) for each in both] for first in (0, 1))
        return gate, up, stack("stacked_down", hidden, width)

    def activate(self, gate: Array, up: Array) -> Array:
        capped = np.minimum(gate, self.limit)
        return (np.clip(up, -self.limit, self.limit) + 1) * capped * sigmoid(self.alpha * capped)


class GptOss(Family):
    model_types = ("gpt_oss",)
    architectures = ("gpt-oss",)
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "sliding_window": 128,
        "rms_norm_eps": 1e-5,
        "attention_bias": True,
        "rope_theta": 150000,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
    }
    names = (
        LLAMA_NAMES
        | EXPERT_NAMES
        | {
            "sinks": ("self_attn.sinks", "attn_sinks"),
            "mlp_norm": ("post_attention_layernorm", "post_attention_norm"),
            "router": ("mlp.router", "ffn_gate_inp"),
        }
    )
    harmless_settings = "experts_per_token | initial_context_length"

    def configure(self, settings: ModelSettings) -> Config:
        self.sizes = ExpertSizes.read(settings, width_key="intermediate_size")
        self.limit = settings.positive("swiglu_limit", None, 7)
        self.alpha = settings.positive("swiglu_alpha", None, 1.702)
        return settings.config(biases=settings.biases() | {"router"}, windows=settings.periodic_windows(2))

    def block(self, parts: ModelParts) -> AnyBlock:
        return ExpertBlock(
            parts, _SinkAttention(parts), _ClampedExperts(parts, self.sizes, self.limit, self.alpha)
        )

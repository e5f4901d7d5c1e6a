"""Gemma 3 has four norms a layer, and five layers of six see only a window, with a RoPE of their own."""

from iron.llm.config import Config, ModelSettings
from iron.llm.family import Family
from iron.llm.layers import MLP, BlockFunction, NormedAttention, SandwichBlock
from iron.llm.names import LLAMA_NAMES
from iron.llm.parts import ModelParts

GEMMA_NAMES = LLAMA_NAMES | {
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
}
_LAYERS_OF_27B = 62


class Gemma3(Family):
    model_types = ("gemma3", "gemma3_text")
    architectures = ("gemma3",)
    defaults = {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
        "rope_theta": 1e6,
        "tie_word_embeddings": True,
    }
    names = GEMMA_NAMES
    norm_offset = 1

    def configure(self, settings: ModelSettings) -> Config:
        windows = settings.periodic_windows(6)
        causal = not settings.flag("use_bidirectional_attention", None, False)
        if not causal:  # The file gives the whole width, around the token.
            windows = tuple(window and window // 2 + 1 for window in windows)
        full, sliding = settings.two_ropes(settings.head_size, settings.head_size)
        # GGUF does not hold this scalar, which differs from the head size in the 27B alone.
        usual = settings.hidden / settings.heads if settings.layers == _LAYERS_OF_27B else settings.head_size
        scalar = settings.positive("query_pre_attn_scalar", None, usual)
        return settings.config(
            activation=settings.activation("gelu", "hidden_activation"),
            embedding_scale=settings.hidden**0.5,
            attention_scale=settings.number(None, "attention.scale", 0) or scalar**-0.5,
            windows=windows,
            ropes=tuple(sliding if window else full for window in windows),
            causal=causal,
        )

    def block(self, parts: ModelParts) -> BlockFunction:
        return SandwichBlock(parts, NormedAttention(parts), MLP(parts))

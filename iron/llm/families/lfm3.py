"""LFM3 has LFM2's convolutions, and adds windows, a gate on each head, and norms after each branch."""

from iron.llm.config import FULL, SLIDING, Config, ModelSettings
from iron.llm.families.lfm2 import CONV, LFM_DEFAULTS, LFM_NAMES, ShortConv
from iron.llm.family import Family
from iron.llm.layers import (
    MAX_TAPS,
    MLP,
    Mixer,
    NormedAttention,
    PreNormBlock,
    SandwichBlock,
    TokenContext,
    sigmoid,
)
from iron.llm.network import AnyBlock
from iron.llm.parts import ModelParts
from iron.llm.weights import StoredMatrix
from iron.program import Array


class _HeadGatedAttention(NormedAttention):
    def matrices(self, parts: ModelParts) -> list[StoredMatrix]:
        return [*super().matrices(parts), *parts.matrices(parts.config.hidden, head_gate=self.spec.heads)]

    def mix(self, h: Array, context: TokenContext) -> Array:
        q, k, v, gate = self.qkv(h)
        q, k, v = map(self.in_heads, (q, k, v))
        mixed = context.attend(self.spec, self.q_norm(q), self.k_norm(k), v)
        return mixed * sigmoid(gate.reshape(len(h), -1, 1))


class Lfm3(Family):
    model_types = ("lfm3",)
    architectures = ("lfm3",)
    defaults = LFM_DEFAULTS | {
        "num_key_value_heads": 4,
        "head_dim": 128,
        "sliding_window": 256,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.5},
        },
    }
    names = LFM_NAMES | {
        "norm": ("embedding_norm", "output_norm"),
        "head_gate": ("self_attn.g_proj", "attn_gate"),
        "post_attention_norm": ("post_operator_norm", "post_attention_norm"),
        "post_mlp_norm": ("post_ffn_norm", "post_ffw_norm"),
    }

    def configure(self, settings: ModelSettings) -> Config:
        layers = range(settings.layers)
        kv_heads = settings.by_layer("num_key_value_heads", "attention.head_count_kv", [1 for _ in layers])
        if settings.is_gguf:
            sliding = settings.by_layer(None, "attention.sliding_window_pattern", [0 for _ in layers])
            usual = [(SLIDING if sliding[at] else FULL) if kv_heads[at] else CONV for at in layers]
        else:
            usual = [CONV, *([CONV, FULL, CONV, SLIDING][(at - 1) % 4] for at in layers[1:])]
        self.kinds = settings.layer_types(usual, (FULL, SLIDING, CONV))
        self.taps = settings.size("conv_l_cache", "shortconv.l_cache", 7, MAX_TAPS)
        self.has_gate = settings.flag("use_attention_gate", None, True)
        self.has_post_norms = settings.flag("use_sandwich_norm", None, True)
        settings.require("conv_bias", None, False)
        window, (full, local) = settings.window(), settings.two_ropes(settings.head_size, settings.head_size)
        return settings.config(
            kv_heads=max(*kv_heads, 1),
            eps=settings.eps("norm_eps"),
            windows=tuple(window if kind == SLIDING else None for kind in self.kinds),
            ropes=tuple(local if kind == SLIDING else full for kind in self.kinds),
        )

    def block(self, parts: ModelParts) -> AnyBlock:
        mixer: Mixer
        if self.kinds[parts.layer] == CONV:
            mixer = ShortConv(parts, self.taps)
        elif parts.has_option("head_gate", self.has_gate):
            mixer = _HeadGatedAttention(parts)
        else:
            mixer = NormedAttention(parts)
        block = SandwichBlock if parts.has_option("post_mlp_norm", self.has_post_norms) else PreNormBlock
        return block(parts, mixer, MLP(parts))

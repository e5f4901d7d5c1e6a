"""LFM2 has a short, gated convolution in place of attention in most layers. LFM2-MoE adds experts."""

import numpy as np

from iron.formats.packing import round_up
from iron.llm.config import FULL, Config, ModelSettings
from iron.llm.experts import EXPERT_NAMES, Choice, ExpertBlock, ExpertMLP, ExpertSizes, largest
from iron.llm.family import Family
from iron.llm.layers import MAX_TAPS, MLP, Convolution, Mixer, NormedAttention, PreNormBlock, TokenContext
from iron.llm.names import LLAMA_NAMES
from iron.llm.network import AnyBlock
from iron.llm.parts import ModelParts
from iron.program import Array

CONV = "conv"
LFM_NAMES = LLAMA_NAMES | {
    "norm": ("embedding_norm", "token_embd_norm"),  # Despite its name, it is the last norm.
    "attention_norm": ("operator_norm", "attn_norm"),
    "mlp_norm": ("ffn_norm", "ffn_norm"),
    "conv_in": ("conv.in_proj", "shortconv.in_proj"),
    "conv": ("conv.conv", "shortconv.conv"),
    "conv_out": ("conv.out_proj", "shortconv.out_proj"),
    "gate": ("feed_forward.w1", "ffn_gate"),
    "up": ("feed_forward.w3", "ffn_up"),
    "down": ("feed_forward.w2", "ffn_down"),
}
LFM_DEFAULTS = {
    "max_position_embeddings": 128000,
    "norm_eps": 1e-5,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
}


class ShortConv:
    def __init__(self, parts: ModelParts, taps: int) -> None:
        self.hidden = hidden = parts.config.hidden
        self.conv_in = parts.linear(hidden, conv_in=3 * hidden)
        self.conv = Convolution(parts, hidden, taps)
        self.conv_out = parts.linear(hidden, conv_out=hidden)

    def __call__(self, h: Array, context: TokenContext) -> Array:
        (joined,) = self.conv_in(h)
        before, after, z = (joined[:, at * self.hidden : (at + 1) * self.hidden] for at in range(3))
        return self.conv_out(after * self.conv(before * z, context))[0]


class Lfm2(Family):
    model_types = ("lfm2",)
    architectures = ("lfm2",)
    defaults = LFM_DEFAULTS | {"num_key_value_heads": 8}
    names = LFM_NAMES | {
        "o": ("self_attn.out_proj", "attn_output"),
        "q_norm": ("self_attn.q_layernorm", "attn_q_norm"),
        "k_norm": ("self_attn.k_layernorm", "attn_k_norm"),
    }
    # transformers reads none of these.
    harmless_settings = r"""block_(dim|norm_eps|use_swiglu|use_xavier_init|mlp_init_scale|out_init_scale)
        | conv_(dim|dim_out|use_xavier_init) | num_heads | use_pos_enc | theta"""

    def configure(self, settings: ModelSettings) -> Config:
        kv_heads = settings.by_layer("num_key_value_heads", "attention.head_count_kv", [1] * settings.layers)
        attends = [count > 0 for count in kv_heads]  # GGUF gives a convolution no heads.
        if settings.get("full_attn_idxs", None) is not None:
            attends = [at in settings.integers("full_attn_idxs", None) for at in range(settings.layers)]
        self.kinds = settings.layer_types([FULL if each else CONV for each in attends], (FULL, CONV))
        self.taps = settings.size("conv_l_cache", "shortconv.l_cache", 3, MAX_TAPS)
        settings.require("conv_bias", None, False)
        settings.require("tie_embedding", None, True)
        return settings.config(
            intermediate=self.intermediate(settings),
            kv_heads=max(*kv_heads, 1),
            eps=settings.eps("norm_eps"),
            windows=(None,) * settings.layers,
        )

    def intermediate(self, settings: ModelSettings) -> int:
        width = settings.size("block_ff_dim", "feed_forward_length", settings.get("intermediate_size", None))
        factor = settings.positive("block_ffn_dim_multiplier", None, 1)
        multiple = settings.size("block_multiple_of", None, 256)
        if settings.flag("block_auto_adjust_ff_dim", None, not settings.is_gguf):
            return round_up(int(factor * int(2 * width / 3)), multiple)
        return width

    def mixer(self, parts: ModelParts) -> Mixer:
        return ShortConv(parts, self.taps) if self.kinds[parts.layer] == CONV else NormedAttention(parts)

    def block(self, parts: ModelParts) -> AnyBlock:
        return PreNormBlock(parts, self.mixer(parts), MLP(parts))


class _SigmoidExperts(ExpertMLP):
    """A bias has a say in which experts are chosen, but none in their weights."""

    def __init__(self, parts: ModelParts, family: "Lfm2Moe") -> None:
        super().__init__(parts, family.sizes)
        has_bias = parts.tensors.has(parts.name("expert_bias")) if parts.is_gguf else family.has_bias
        self.bias = parts.floats("expert_bias", (self.sizes.total,)) if has_bias else 0
        self.normalizes, self.factor = family.normalizes, family.factor

    def choose(self, logits: np.ndarray) -> Choice:
        scores = (1 + np.tanh(logits / 2)) / 2
        chosen = largest(scores + self.bias, self.sizes.used)
        weights = np.take_along_axis(scores, chosen, -1)
        if self.normalizes:
            weights = weights / (weights.sum(axis=-1, keepdims=True) + 1e-6)
        return Choice(chosen, weights * self.factor)


class Lfm2Moe(Lfm2):
    model_types = ("lfm2_moe",)
    architectures = ("lfm2moe",)
    names = (
        Lfm2.names
        | EXPERT_NAMES
        | {
            "router": ("feed_forward.gate", "ffn_gate_inp"),
            "expert_bias": ("feed_forward.expert_bias", "exp_probs_b.bias"),
            "expert_gate": ("feed_forward.experts.{}.w1", "ffn_gate_exps"),
            "expert_up": ("feed_forward.experts.{}.w3", "ffn_up_exps"),
            "expert_down": ("feed_forward.experts.{}.w2", "ffn_down_exps"),
            "stacked_gate_up": ("feed_forward.experts.gate_up_proj", "ffn_gate_up_exps"),
            "stacked_down": ("feed_forward.experts.down_proj", "ffn_down_exps"),
        }
    )

    def configure(self, settings: ModelSettings) -> Config:
        settings.require(None, "expert_gating_func", 2)  # This is llama.cpp's number for the sigmoid.
        self.sizes = ExpertSizes.read(settings)
        self.dense_layers = settings.integer(
            "num_dense_layers", "leading_dense_block_count", 0 if settings.is_gguf else 2
        )
        self.has_bias = settings.flag("use_expert_bias", None, True)
        self.normalizes = settings.flag("norm_topk_prob", "expert_weights_norm", True)
        self.factor = settings.positive("routed_scaling_factor", "expert_weights_scale", 1)
        return super().configure(settings)

    def intermediate(self, settings: ModelSettings) -> int:
        return settings.size("intermediate_size", "feed_forward_length")

    def block(self, parts: ModelParts) -> AnyBlock:
        if parts.layer < self.dense_layers:
            return super().block(parts)
        return ExpertBlock(parts, self.mixer(parts), _SigmoidExperts(parts, self))

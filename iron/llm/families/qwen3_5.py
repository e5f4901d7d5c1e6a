"""Qwen3.5, 3.6 and 3.8 have a gated delta net in three layers of four, and gated attention in the fourth."""

from typing import NamedTuple

import numpy as np

from iron.formats.dtypes import F32
from iron.llm.config import FULL, MAX_HEAD_SIZE, Config, ModelSettings
from iron.llm.experts import EXPERT_NAMES, ExpertBlock, ExpertMLP, ExpertSizes, Routing
from iron.llm.family import Family
from iron.llm.layers import (
    MAX_TAPS,
    MLP,
    Convolution,
    Mixer,
    NormedAttention,
    PreNormBlock,
    TokenContext,
    sigmoid,
)
from iron.llm.names import LLAMA_NAMES
from iron.llm.network import AnyBlock
from iron.llm.parts import DeltaSpec, ModelParts, Norm
from iron.llm.weights import StoredMatrix
from iron.operators import GLU, RMSNorm
from iron.program import Array

_LINEAR = "linear_attention"


class _DeltaSizes(NamedTuple):
    key_heads: int
    value_heads: int
    head_size: int
    taps: int


class _GatedDeltaNet:
    def __init__(self, parts: ModelParts, sizes: _DeltaSizes) -> None:
        key_heads, heads, size, taps = self.sizes = sizes
        hidden, channels, is_gguf = parts.config.hidden, (2 * key_heads + heads) * size, parts.is_gguf
        wide = parts.matrices(hidden, mixed=channels, z=heads * size)
        self.inputs = parts.tensors.pack(*wide, *parts.matrices(hidden, beta=heads, alpha=heads))
        self.conv = Convolution(parts, channels, taps, "silu")
        rates = parts.floats("decay", (heads,))
        self.rates = rates if is_gguf else -np.exp(rates)
        self.step_bias = parts.floats("step_bias", (heads,))
        # The converter reorders the value heads, so that they take the key heads in turn.
        self.spec = parts.remember(DeltaSpec(parts.layer, key_heads, heads, size, in_turn=is_gguf))
        # This gives q and k length 1. q should also be divided by the root of its size, which only the next
        # norm's epsilon notices.
        self.unit = Norm(parts.operator(RMSNorm, 1e-6 / size), np.full(size, size**-0.5, np.float32))
        self.norm = Norm(
            parts.operator(RMSNorm, parts.config.eps * size), parts.floats("delta_norm", (size,))
        )
        self.glu = parts.operator(GLU, "silu")
        self.out = parts.linear(heads * size, delta_out=hidden)

    def __call__(self, h: Array, context: TokenContext) -> Array:
        mixed, z, beta, alpha = self.inputs(h)
        qkv = self.conv(mixed, context).reshape(len(h), -1, self.sizes.head_size)
        keys = self.sizes.key_heads
        qk, v = self.unit(qkv[:, : 2 * keys]), qkv[:, 2 * keys :]
        step = alpha + self.step_bias
        softplus = np.maximum(step, 0) + np.log(1 + np.exp(-abs(step)))
        o = context.recur(
            self.spec, qk[:, :keys], qk[:, keys:], v, self.rates * softplus, sigmoid(beta.astype(F32))
        )
        return self.out(self.glu(z, self.norm(o).reshape(z.shape)))[0]


class _GatedAttention(NormedAttention):
    def matrices(self, parts: ModelParts) -> list[StoredMatrix]:
        """Each head of q is followed by its gate."""
        heads, kv_heads, size = self.spec.heads, self.spec.kv_heads, self.spec.head_size
        both, k, v = parts.matrices(
            parts.config.hidden, q=2 * heads * size, k=kv_heads * size, v=kv_heads * size
        )
        rows = np.arange(2 * heads * size).reshape(heads, 2, size)
        return [both.take(rows[:, 0].ravel()), k, v, both.take(rows[:, 1].ravel())]

    def mix(self, h: Array, context: TokenContext) -> Array:
        q, k, v, gate = self.qkv(h)
        q, k, v = map(self.in_heads, (q, k, v))
        return context.attend(self.spec, self.q_norm(q), self.k_norm(k), v).reshape(gate.shape) * sigmoid(
            gate
        )


class Qwen35(Family):
    model_types = ("qwen3_5", "qwen3_5_text")
    architectures = ("qwen35",)
    defaults = {"max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25}
    names = LLAMA_NAMES | {
        "mlp_norm": ("post_attention_layernorm", "post_attention_norm"),
        "mixed": ("linear_attn.in_proj_qkv", "attn_qkv"),
        "z": ("linear_attn.in_proj_z", "attn_gate"),
        "mixed+z": ("linear_attn.in_proj_qkv_gate", "attn_qkv_gate"),
        "beta": ("linear_attn.in_proj_b", "ssm_beta"),
        "alpha": ("linear_attn.in_proj_a", "ssm_alpha"),
        "beta+alpha": ("linear_attn.in_proj_beta_alpha", "ssm_beta_alpha"),
        "conv": ("linear_attn.conv1d", "ssm_conv1d"),
        "decay": ("linear_attn.A_log", "ssm_a"),
        "step_bias": ("linear_attn.dt_bias", "ssm_dt"),
        "delta_norm": ("linear_attn.norm", "ssm_norm"),
        "delta_out": ("linear_attn.out_proj", "ssm_out"),
    }
    # Sections of RoPE matter only to images. mtp is a layer that guesses the token after next.
    harmless_settings = r"""(rope\.)?mrope_(section|interleaved) | rope\.dimension_sections | mtp_.*
        | mamba_ssm_dtype | mlp_only_layers"""
    harmless_tensors = r"(model\.)?(visual|mtp)\..*"
    norm_offset = 1

    def configure(self, settings: ModelSettings) -> Config:
        stored_layers = settings.layers  # GGUF counts the guessing layers, which are the last.
        settings.layers -= min(max(settings.integer(None, "nextn_predict_layers", 0), 0), stored_layers - 1)
        for layer in range(settings.layers, stored_layers):
            self.harmless_tensors += rf" | blk\.{layer}\..*"
        period = settings.size("full_attention_interval", "full_attention_interval", 4)
        usual = [(layer + 1) % period > 0 for layer in range(stored_layers)]
        recurrent = settings.by_layer(None, "attention.recurrent_layers", usual)[: settings.layers]
        self.kinds = settings.layer_types([_LINEAR if each else FULL for each in recurrent], (FULL, _LINEAR))
        self.delta = _read_delta_sizes(settings)
        settings.require("attn_output_gate", None, True)
        kv_heads = settings.by_layer("num_key_value_heads", "attention.head_count_kv", [4] * stored_layers)
        return settings.config(
            intermediate=self.intermediate(settings),
            kv_heads=max(*kv_heads, 1),
            windows=(None,) * settings.layers,
            ropes=(settings.rope(may_be_partial=True),) * settings.layers,
        )

    def intermediate(self, settings: ModelSettings) -> int:
        return settings.size("intermediate_size", "feed_forward_length")

    def mixer(self, parts: ModelParts) -> Mixer:
        is_linear = self.kinds[parts.layer] == _LINEAR
        return _GatedDeltaNet(parts, self.delta) if is_linear else _GatedAttention(parts)

    def block(self, parts: ModelParts) -> AnyBlock:
        return PreNormBlock(parts, self.mixer(parts), MLP(parts))


def _read_delta_sizes(settings: ModelSettings) -> _DeltaSizes:
    sizes = _DeltaSizes(
        key_heads=settings.size("linear_num_key_heads", "ssm.group_count", 16),
        value_heads=settings.size("linear_num_value_heads", "ssm.time_step_rank", 32),
        head_size=settings.size("linear_key_head_dim", "ssm.state_size", 128, MAX_HEAD_SIZE),
        taps=settings.size("linear_conv_kernel_dim", "ssm.conv_kernel", 4, MAX_TAPS),
    )
    settings.require("linear_value_head_dim", None, sizes.head_size)
    settings.require(None, "ssm.inner_size", sizes.value_heads * sizes.head_size)
    settings.require(None, "ssm.v_head_reordered", True)  # Only Ollama says so.
    if sizes.value_heads % sizes.key_heads:
        settings.stored.refuse(
            f"{sizes.value_heads} value heads cannot share {sizes.key_heads} key heads evenly"
        )
    return sizes


class _SharedExpertBlock(ExpertBlock):
    """One more expert serves every token, behind a gate of its own."""

    def __init__(self, parts: ModelParts, attention: Mixer, experts: ExpertMLP) -> None:
        super().__init__(parts, attention, experts)
        self.shared, self.shared_gate = (
            MLP(parts),
            parts.floats("shared_gate", (parts.config.hidden,), (1, parts.config.hidden)),
        )

    def route(self, h: Array, x: Array, context: TokenContext) -> Routing:
        routing = super().route(h, x, context)
        h = routing.inputs
        share = sigmoid((h * self.shared_gate).sum(-1, keepdims=True))
        return routing._replace(beside=(self.shared(h) * share).astype(h.dtype))


class Qwen35Moe(Qwen35):
    model_types = ("qwen3_5_moe", "qwen3_5_moe_text")
    architectures = ("qwen35moe",)
    names = (
        Qwen35.names
        | EXPERT_NAMES
        | {
            "gate": ("mlp.shared_expert.gate_proj", "ffn_gate_shexp"),
            "up": ("mlp.shared_expert.up_proj", "ffn_up_shexp"),
            "down": ("mlp.shared_expert.down_proj", "ffn_down_shexp"),
            "shared_gate": ("mlp.shared_expert_gate", "ffn_gate_inp_shexp"),
        }
    )
    harmless_settings = f"{Qwen35.harmless_settings} | intermediate_size | feed_forward_length"

    def configure(self, settings: ModelSettings) -> Config:
        self.sizes = ExpertSizes.read(settings)
        settings.require("norm_topk_prob", None, True)
        return super().configure(settings)

    def intermediate(self, settings: ModelSettings) -> int:
        return settings.size("shared_expert_intermediate_size", "expert_shared_feed_forward_length")

    def block(self, parts: ModelParts) -> AnyBlock:
        return _SharedExpertBlock(parts, self.mixer(parts), ExpertMLP(parts, self.sizes))

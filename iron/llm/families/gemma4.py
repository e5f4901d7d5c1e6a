"""Gemma 4 is Gemma 3 with larger heads in its global layers, a factor on each layer and a cap on its logits.

The E-series shares caches between layers and gives each layer an embedding of its own. The 26B has experts.
"""

from typing import Any, ClassVar

import numpy as np

from iron.formats.dtypes import BF16
from iron.llm.config import FULL, SLIDING, Config, ModelSettings
from iron.llm.experts import EXPERT_NAMES, Choice, ExpertMLP, ExpertSizes, RoutedBlock, Routing
from iron.llm.families.gemma3 import GEMMA_NAMES
from iron.llm.families.gemma4_sizes import LayerSizes, read_sizes
from iron.llm.family import Family
from iron.llm.layers import MLP, SandwichBlock, TokenContext
from iron.llm.network import AnyBlock, DecoderNetwork, Extras
from iron.llm.parts import ModelParts, Norm
from iron.operators import GLU, RMSNorm
from iron.program import Array


class _Gemma4Attention:
    def __init__(self, parts: ModelParts, sizes: LayerSizes) -> None:
        size, hidden = sizes.head_size, parts.config.hidden
        self.spec = parts.attention(layer=sizes.cache, head_size=size, kv_heads=sizes.kv_heads)
        rows = {"q": self.spec.heads * size}
        if sizes.cache == parts.layer:
            has_v = parts.has_option("v", not sizes.keys_are_values) or parts.has("q+k+v")
            rows |= dict.fromkeys("kv" if has_v else "k", sizes.kv_heads * size)
            self.k_norm = parts.norm("k_norm", size)
            self.v_norm = Norm(self.k_norm.op, np.ones(size, np.float32))
        else:
            parts.pass_over("k", "v", "k_norm")
        self.qkv, self.q_norm = parts.linear(hidden, **rows), parts.norm("q_norm", size)
        self.o = parts.linear(rows["q"], o=hidden)

    def __call__(self, h: Array, context: TokenContext) -> Array:
        q, *own = (each.reshape(len(h), -1, self.spec.head_size) for each in self.qkv(h))
        k, v = (self.k_norm(own[0]), self.v_norm(own[-1])) if own else (None, None)
        return self.o(context.attend(self.spec, self.q_norm(q), k, v).reshape(len(h), -1))[0]


def _scaled(norm: Norm, factor: float) -> Norm:
    """A layer's factor multiplies the whole stream. For its last branch that takes no step."""
    return Norm(norm.op, norm.weight * np.float32(factor))


class _Gemma4Block:
    def __init__(self, parts: ModelParts, sizes: LayerSizes, own_inputs: int) -> None:
        self.factor, hidden = float(parts.floats("factor", (1,))[0]), parts.config.hidden
        self.block = SandwichBlock(parts, _Gemma4Attention(parts, sizes), MLP(parts, sizes.intermediate))
        if own_inputs:
            self.gate, self.glu = parts.linear(hidden, input_gate=own_inputs), parts.operator(GLU, "gelu")
            self.projection = parts.linear(own_inputs, input_projection=hidden)
            self.input_norm = _scaled(parts.norm("post_input_norm"), self.factor)
        else:
            self.block.post_mlp_norm = _scaled(self.block.post_mlp_norm, self.factor)

    def __call__(
        self, h: Array, x: Array, context: TokenContext, own: Array | None = None
    ) -> tuple[Array, Array]:
        h, x = self.block(h, x, context)
        if own is None:
            return h, x * self.factor
        # Adding twice is one step fewer than keeping the sum.
        gated = self.glu(*self.gate((x + h).astype(h.dtype)), own)
        return self.input_norm(*self.projection(gated)), (x + h) * self.factor


class _ScaledExperts(ExpertMLP):
    def __init__(self, parts: ModelParts, sizes: ExpertSizes) -> None:
        super().__init__(parts, sizes)
        self.scales = parts.floats("expert_scales", (sizes.total,))

    def choose(self, logits: np.ndarray) -> Choice:
        chosen, weights = super().choose(logits)
        return Choice(chosen, weights * self.scales[chosen])


class _Gemma4ExpertBlock(RoutedBlock):
    """The experts work beside a dense MLP."""

    def __init__(self, parts: ModelParts, sizes: LayerSizes, experts: ExpertSizes) -> None:
        self.factor, hidden = float(parts.floats("factor", (1,))[0]), parts.config.hidden
        self.block = SandwichBlock(parts, _Gemma4Attention(parts, sizes), MLP(parts, sizes.intermediate))
        self.last_norm = _scaled(self.block.post_mlp_norm, self.factor)
        self.router_norm = _scaled(parts.norm("router_norm"), hidden**-0.5)
        self.router = parts.tensors.pack_wide(*parts.matrices(hidden, router=experts.total))
        self.experts_norm, self.experts = parts.norm("experts_norm"), _ScaledExperts(parts, experts)
        self.post_dense_norm, self.post_experts_norm = (
            parts.norm("post_dense_norm"),
            parts.norm("post_experts_norm"),
        )

    def route(self, h: Array, x: Array, context: TokenContext) -> Routing:
        block = self.block
        h, x = block.attention_norm(h, x)
        h, x = block.mlp_norm(block.post_attention_norm(block.attention(h, context)), x)
        dense = self.post_dense_norm(block.mlp(h))
        return Routing(self.experts_norm(x), self.router(self.router_norm(x))[0], x, dense)

    def finish(self, mixed: Array, x: Array, beside: Array | None) -> tuple[Array, Array]:
        return self.last_norm(self.post_experts_norm(mixed), beside)[0], x * self.factor


class _Gemma4Network(DecoderNetwork):
    """A token's embeddings for each layer follow its usual one, in the same row."""

    def __init__(self, parts: ModelParts, family: "Gemma4", has_head: bool) -> None:
        super().__init__(parts, family.block, has_head)
        self.config, self.cap, self.own_inputs = config, _, size = parts.config, family.cap, family.own_inputs
        if not size:
            return
        usual = self.embedding
        table = parts.tensors.table(parts.name("layer_embedding"), (config.vocabulary, config.layers * size))
        factor = np.float32(size**0.5 / config.embedding_scale)
        self.embedding = lambda ids: np.hstack([usual(ids), table(ids) * factor])
        self.projection = parts.linear(config.hidden, layer_projection=config.layers * size)
        # The projection is to be divided by the root of the hidden size, which only epsilon notices.
        norm = parts.operator(RMSNorm, config.eps * config.hidden)
        self.projection_norm = Norm(norm, parts.floats("layer_projection_norm", (size,)))

    def unpack(self, embedded: Array) -> tuple[Array, Extras]:
        if not (size := self.own_inputs):
            return super().unpack(embedded)
        x, looked_up = embedded[:, : self.config.hidden], embedded[:, self.config.hidden :]
        (projected,) = self.projection(x.astype(BF16))
        projected = self.projection_norm(projected.reshape(len(x), -1, size))
        own = ((projected.reshape(looked_up.shape) + looked_up) * 0.5**0.5).astype(projected.dtype)
        return x, {layer: (own[:, layer * size : (layer + 1) * size],) for layer in range(len(self.blocks))}

    def logits(self, h: Array, out: Array | None = None) -> Array:
        if not self.cap:
            return super().logits(h, out)
        capped: Any = self.cap * np.tanh(super().logits(h) / self.cap)
        if out is None:
            return capped
        out[...] = capped
        return out


class Gemma4(Family):
    model_types = ("gemma4", "gemma4_text")
    architectures: ClassVar[tuple[str, ...]] = ("gemma4",)
    defaults = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "sliding_window": 512,
        "hidden_size_per_layer_input": 256,
        "tie_word_embeddings": True,
        "rope_parameters": {
            SLIDING: {"rope_theta": 1e4},
            FULL: {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
        },
    }
    names = (
        GEMMA_NAMES
        | EXPERT_NAMES
        | {
            "factor": ("layer_scalar", "layer_output_scale"),
            "layer_embedding": ("embed_tokens_per_layer", "per_layer_token_embd"),
            "layer_projection": ("per_layer_model_projection", "per_layer_model_proj"),
            "layer_projection_norm": ("per_layer_projection_norm", "per_layer_proj_norm"),
            "input_gate": ("per_layer_input_gate", "inp_gate"),
            "input_projection": ("per_layer_projection", "proj"),
            "post_input_norm": ("post_per_layer_input_norm", "post_norm"),
            "router": ("router.proj", "ffn_gate_inp"),
            "router_norm": ("router.scale", "ffn_gate_inp.scale"),
            "expert_scales": ("router.per_expert_scale", "ffn_down_exps.scale"),
            "stacked_gate_up": ("experts.gate_up_proj", "ffn_gate_up_exps"),
            "stacked_down": ("experts.down_proj", "ffn_down_exps"),
            "experts_norm": ("pre_feedforward_layernorm_2", "pre_ffw_norm_2"),
            "post_dense_norm": ("post_feedforward_layernorm_1", "post_ffw_norm_1"),
            "post_experts_norm": ("post_feedforward_layernorm_2", "post_ffw_norm_2"),
        }
    )
    harmless_settings = "vocab_size_per_layer_input | num_experts | top_k_experts | moe_intermediate_size"
    harmless_tensors = r"model\.(audio_tower|vision_embedder|embed_vision|embed_audio)\..*"

    def configure(self, settings: ModelSettings) -> Config:
        if (
            settings.get("use_bidirectional_attention", None, "vision") != "vision"
        ):  # That leaves text causal.
            settings.require("use_bidirectional_attention", None, False)
        self.own_inputs = settings.integer(
            "hidden_size_per_layer_input", "embedding_length_per_layer_input", 0
        )
        self.cap = settings.number("final_logit_softcapping", "final_logit_softcapping", 0)
        has_experts = settings.flag("enable_moe_block", None, settings.integer(None, "expert_count", 0) > 0)
        self.experts = ExpertSizes.read(settings, "top_k_experts") if has_experts else None
        if self.experts and self.own_inputs:
            settings.require("hidden_size_per_layer_input", "embedding_length_per_layer_input", 0)
        windows = (*settings.periodic_windows(6)[:-1], None)  # transformers makes the last layer global.
        self.sizes = read_sizes(settings, [window is not None for window in windows])
        full, sliding = settings.two_ropes(
            self.sizes[-1].head_size, min(each.head_size for each in self.sizes)
        )
        return settings.config(
            intermediate=self.sizes[0].intermediate,
            kv_heads=self.sizes[0].kv_heads,
            activation=settings.activation("gelu", "hidden_activation"),
            embedding_scale=settings.hidden**0.5,
            attention_scale=1.0,
            windows=windows,
            ropes=tuple(sliding if window else full for window in windows),
        )

    def block(self, parts: ModelParts) -> AnyBlock:
        sizes = self.sizes[parts.layer]
        return (
            _Gemma4ExpertBlock(parts, sizes, self.experts)
            if self.experts
            else _Gemma4Block(parts, sizes, self.own_inputs)
        )

    def network(self, parts: ModelParts, has_head: bool) -> DecoderNetwork:
        return _Gemma4Network(parts, self, has_head)


class Gemma4Unified(Gemma4):
    model_types = ("gemma4_unified", "gemma4_unified_text")
    architectures = ()
    defaults = {
        **Gemma4.defaults,
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }

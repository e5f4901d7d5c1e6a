"""What a decoder's tensors are called in safetensors and in GGUF."""

from iron.checkpoints import Checkpoint
from iron.errors import CheckpointError
from iron.llm.config import Family

PROJECTIONS = ("q", "k", "v", "o", "gate", "up", "down")

_PARTS = {
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "o": ("self_attn.o_proj", "attn_output"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
_SANDWICH = {
    "post_attention_norm": ("post_attention_layernorm", "post_attention_norm"),
    "mlp_norm": ("pre_feedforward_layernorm", "ffn_norm"),
    "post_mlp_norm": ("post_feedforward_layernorm", "post_ffw_norm"),
}
_FUSED = {
    **dict.fromkeys(("q", "k", "v"), ("self_attn.qkv_proj", "attn_qkv")),
    **dict.fromkeys(("gate", "up"), ("mlp.gate_up_proj", "ffn_up")),
}
# A causal model; the multimodal wrapper, in its two layouts; and a base model.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "language_model.", "")


class Names:
    """Names come without ".weight", as a Checkpoint's quantized layers do."""

    def __init__(self, checkpoint: Checkpoint, family: Family) -> None:
        self.checkpoint, self.stored = checkpoint, frozenset(checkpoint.dense_names)
        self._fused_by_default = family.fused
        parts = _PARTS | (_SANDWICH if family.sandwich_norms else {})
        if checkpoint.gguf:
            self._parts = {part: in_gguf for part, (_, in_gguf) in parts.items()}
            self._fused = {part: in_gguf for part, (_, in_gguf) in _FUSED.items()}
            self._layers, self.embedding, self.norm, self.head = "blk", "token_embd", "output_norm", "output"
        else:
            self._parts = {part: in_folder for part, (in_folder, _) in parts.items()}
            self._fused = {part: in_folder for part, (in_folder, _) in _FUSED.items()}
            root = next((root for root in _ROOTS if self.has(f"{root}norm")), _ROOTS[0])
            self._layers, self.embedding, self.norm = f"{root}layers", f"{root}embed_tokens", f"{root}norm"
            self.head = "language_model.lm_head" if self.has("language_model.lm_head") else "lm_head"

    def of(self, layer: int, part: str, kind: str = "weight") -> str:
        """Name the tensor that holds a part's "weight" or "bias". Parts that are fused have the same name.

        Converters and quantizers fuse and split tensors as they please, so the file decides.
        """
        prefix = f"{self._layers}.{layer}."
        own = prefix + self._parts[part]
        if part not in self._fused:
            return own

        def holds(name: str) -> bool:
            return self.has(name) if kind == "weight" else f"{name}.bias" in self.stored

        fused = prefix + self._fused[part]
        if holds(own):
            return own
        # In GGUF, fused gate and up rows have the name that up has alone.
        is_up_alone = fused == prefix + self._parts["up"] and (kind == "bias" or not self._fused_by_default)
        if is_up_alone:
            return own
        return fused if holds(fused) or self._fused_by_default else own

    def has(self, name: str) -> bool:
        return name in self.checkpoint or f"{name}.weight" in self.stored

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self.checkpoint:
            return self.checkpoint.describe(name).shape
        if not self.has(name):
            raise CheckpointError(f"{self.checkpoint.path}: tensor {name}.weight is missing")
        return self.checkpoint.tensor_shape(f"{name}.weight")

"""What a decoder's tensors are called in safetensors and in GGUF."""

from collections.abc import Mapping

from iron.checkpoints import Checkpoint
from iron.errors import CheckpointError

# This maps each part to its name in a folder and in GGUF. A tensor that fuses parts is listed as "a+b".
NameTable = Mapping[str, tuple[str, str]]

LLAMA_NAMES = {
    "embedding": ("embed_tokens", "token_embd"),
    "norm": ("norm", "output_norm"),
    "attention_norm": ("input_layernorm", "attn_norm"),
    "q": ("self_attn.q_proj", "attn_q"),
    "k": ("self_attn.k_proj", "attn_k"),
    "v": ("self_attn.v_proj", "attn_v"),
    "q+k+v": ("self_attn.qkv_proj", "attn_qkv"),
    "o": ("self_attn.o_proj", "attn_output"),
    "q_norm": ("self_attn.q_norm", "attn_q_norm"),
    "k_norm": ("self_attn.k_norm", "attn_k_norm"),
    "mlp_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "gate+up": ("mlp.gate_up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}
# A causal model; the multimodal wrapper, in its two layouts; and a base model.
_ROOTS = ("model.", "language_model.model.", "model.language_model.", "language_model.", "")


class Names:
    """Names come without ".weight", as a Checkpoint's quantized layers do."""

    def __init__(self, checkpoint: Checkpoint, table: NameTable) -> None:
        self._checkpoint, self._dense = checkpoint, frozenset(checkpoint.dense_names)
        if checkpoint.gguf:
            self.parts = {part: in_gguf for part, (_, in_gguf) in table.items()}
            self._root, self._layers, self.head = "", "blk", "output"
        else:
            self.parts = {part: in_folder for part, (in_folder, _) in table.items()}
            self._root = next((root for root in _ROOTS if self.has(root + self.parts["norm"])), _ROOTS[0])
            self._layers = f"{self._root}layers"
            self.head = "language_model.lm_head" if self.has("language_model.lm_head") else "lm_head"
        self.embedding = self.of("embedding")

    def of(self, part: str, layer: int | None = None) -> str:
        """Name a part of a layer, or of the model itself."""
        return (self._root if layer is None else f"{self._layers}.{layer}.") + self.parts[part]

    def has(self, name: str) -> bool:
        return name in self._checkpoint or f"{name}.weight" in self._dense

    def shape(self, name: str) -> tuple[int, ...]:
        if name in self._checkpoint:
            return self._checkpoint.describe(name).shape
        if not self.has(name):
            raise CheckpointError(f"{self._checkpoint.path}: tensor {name}.weight is missing")
        return self._checkpoint.tensor_shape(f"{name}.weight")

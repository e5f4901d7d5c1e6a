"""What a family of decoders is. Each file in `families` says only how one differs from Llama."""

from collections.abc import Mapping
from typing import Any, ClassVar

from iron.checkpoints import Checkpoint
from iron.llm.config import Config, ModelSettings
from iron.llm.layers import MLP, PreNormBlock, SelfAttention
from iron.llm.names import LLAMA_NAMES, Names
from iron.llm.network import AnyBlock, DecoderNetwork
from iron.llm.parts import MemorySpecs, ModelParts
from iron.llm.weights import HeaderTensors, Tensors

# In turn: towers for images and sound; RoPE's tables, which the Config has; scales for a quantized KV cache.
_HARMLESS_TENSORS = r"""(model\.)?(vision_tower|multi_modal_projector)\..* | (v|mm)\..*
    | .*\.rotary_emb\.(inv_freq|cos_cached|sin_cached) | rope_(freqs|factors_long|factors_short)\.weight
    | .*\.self_attn\.(attn\.)?(q|k|v|kv|prob)_(scale|zero_point)"""
_NOTHING = "(?!)"


class Family:
    """An instance is one model of the family, with its settings read and no weights."""

    model_types: ClassVar[tuple[str, ...]]  # These are config.json's names for it, and the first is ours.
    architectures: ClassVar[tuple[str, ...]] = ()  # These are GGUF's.
    defaults: ClassVar[Mapping[str, Any]] = {}  # transformers' apply where config.json leaves a key out.
    names = LLAMA_NAMES
    harmless_settings: ClassVar[str] = _NOTHING  # This is a verbose regular expression, as is the next.
    harmless_tensors: str = _NOTHING
    norm_offset: ClassVar[float] = 0  # A folder's norm weights lack this, and GGUF's have it.
    gguf_pairs_neighbours: ClassVar[bool] = False  # The converter reorders q and k so, for RoPE.

    def __init__(self, settings: ModelSettings) -> None:
        self.config = self.configure(settings)

    def configure(self, settings: ModelSettings) -> Config:
        return settings.config()

    def block(self, parts: ModelParts) -> AnyBlock:
        """Load one layer."""
        return PreNormBlock(parts, SelfAttention(parts), MLP(parts))

    def network(self, parts: ModelParts, has_head: bool) -> DecoderNetwork:
        return DecoderNetwork(parts, self.block, has_head)

    def load(self, tensors: Tensors, has_head: bool = True) -> DecoderNetwork:
        is_gguf = tensors.checkpoint.gguf is not None
        names = Names(tensors.checkpoint, self.names)
        norm_offset = 0 if is_gguf else self.norm_offset
        parts = ModelParts(
            self.config, tensors, names, norm_offset, is_gguf and self.gguf_pairs_neighbours, MemorySpecs()
        )
        return self.network(parts, has_head)

    def check(self, checkpoint: Checkpoint, has_head: bool = True) -> None:
        """Refuse a tensor that is missing, misshapen or unused, from the headers alone."""
        tensors = HeaderTensors.for_checking(checkpoint)
        self.load(tensors, has_head)
        tensors.refuse_unused(self.config.family, f"{_HARMLESS_TENSORS} | {self.harmless_tensors}")

"""Reading a GGUF file's metadata, and what its tensors imply."""

from collections.abc import Mapping
from typing import Any

from iron.checkpoints import Checkpoint, side_files
from iron.llm import rope
from iron.llm.config import ModelSettings, check_rope, pass_over, refuse_unread, unsupported, watched
from iron.llm.names import Names
from iron.llm.rope import Rope, positive

_HARMLESS = r"""[\w-]+\.(vocab_size | pooling_type | vision\..* | mm\..* | attention\.layer_norm_epsilon
    | rope\.scaling\.(finetuned | yarn_beta_fast | yarn_beta_slow | yarn_truncate))"""
_NEUTRAL = {
    "attention.causal": True,
    "attention.max_alibi_bias": 0,
    "attn_logit_softcapping": 0,
    "final_logit_softcapping": 0,
    "expert_count": 0,
    "expert_used_count": 0,
    "expert_group_count": 0,
    "expert_group_used_count": 0,
    "nextn_predict_layers": 0,
    "rope.freq_scale": 1,
    "rope.scaling.alpha": 0,
    "rope.scaling.yarn_ext_factor": 1,
    "rope.scaling.yarn_log_multiplier": 0,
    "tensor_data_layout": "Meta AI original pth",
}


class GGUFSettings(ModelSettings):
    is_gguf = True

    def __init__(
        self, checkpoint: Checkpoint, family: str, defaults: Mapping[str, Any], names: Names
    ) -> None:
        metadata = side_files.model_settings(checkpoint)
        self._checkpoint, self._names = checkpoint, names
        self._prefix = metadata.word("general.architecture") + "."
        self._usual_base = defaults.get("rope_theta", 10000)
        self._usually_truncates = defaults.get("rope_parameters", {}).get("truncate", True)
        # The keys of "prism.hadamard" ask for rotated activations, in any family.
        own = {
            key: value for key, value in metadata.values.items() if key.startswith((self._prefix, "prism."))
        }
        super().__init__(family, watched(own, metadata.file))
        self.require(None, "attention.value_length", self.head_size)
        self._trained = self.size(None, "context_length")
        self.context = side_files.context_length(checkpoint) or self._trained

    def key(self, in_json: str | None, in_gguf: str | None) -> str:
        return self._prefix + in_gguf if in_gguf else ""

    def rope(self, may_be_partial: bool = False) -> Rope:
        return self._scaled_rope(self.head_size)

    def two_ropes(self, full_size: int, sliding_size: int) -> tuple[Rope, Rope]:
        usual = (
            self.size(None, "rope.dimension_count", full_size) if sliding_size == full_size else sliding_size
        )
        turned = self.size(None, "rope.dimension_count_swa", usual)
        base = self.number(None, "rope.freq_base_swa", 10000)
        check_rope(self.stored, base, turned, sliding_size)
        return self._scaled_rope(full_size), Rope(tuple(rope.frequencies(base, turned).tolist()))

    def rope_number(self, in_json: str, in_gguf: str, default: float | None = None) -> float:
        return self.number(None, in_gguf, default)

    def refuse_unread(self, harmless: str) -> None:
        neutral = _NEUTRAL | {
            "embedding_length_out": self.hidden,
            "attention.key_length_swa": self.head_size,
            "attention.value_length_swa": self.head_size,
            "rope.dimension_count_swa": self.get(None, "rope.dimension_count", self.head_size),
        }
        known = rf"{_HARMLESS} | [\w-]+\.({harmless})"
        refuse_unread(self.stored, known, {self._prefix + key: value for key, value in neutral.items()})

    def _vocabulary(self) -> int:
        return max(self._names.shape(self._names.embedding)[:1], default=0)

    def _is_head_tied(self) -> bool:
        return not self._names.has(self._names.head)

    def _scaled_rope(self, head_size: int) -> Rope:
        config, scaling = self.stored, f"{self._prefix}rope.scaling."
        turned = self.size(None, "rope.dimension_count", head_size)
        base = self.number(None, "rope.freq_base", self._usual_base)
        check_rope(config, base, turned, head_size)
        kind = config.word(scaling + "type", "linear")
        factor = config.number(scaling + "factor", self.number(None, "rope.scale_linear", 0))
        factor = positive(config, scaling + "factor", factor) if factor and kind != "none" else 1
        key = "rope.scaling.original_context_length"
        original = self.size(None, key) if self.integer(None, key, 0) else self._trained
        # The converter writes this for two settings that mean different things.
        pass_over(config, scaling + "yarn_attn_factor", "llama.cpp")
        scale = positive(config, scaling + "attn_factor", 1)
        scaled = rope.frequencies(base, turned)
        if kind == "yarn":
            fast = positive(config, scaling + "yarn_beta_fast", 32)
            slow = positive(config, scaling + "yarn_beta_slow", 1)
            truncate = config.flag(scaling + "yarn_truncate", self._usually_truncates)
            scaled = rope.yarn(base, turned, factor, original, fast, slow, truncate)
            divisor = rope.yarn_scale(factor, max(config.number(scaling + "yarn_log_multiplier", 0), 0))
            scale *= rope.yarn_scale(factor) / divisor
        elif kind == "linear":
            scaled = scaled / factor
        elif kind not in ("none", "longrope"):
            unsupported(config, scaling + "type", kind)

        def divided(tensor: str) -> tuple[float, ...]:
            factors = self._checkpoint.tensor(tensor).tolist()
            return tuple(rope.divided(scaled, factors, tensor, config).tolist())

        stored = self._checkpoint.tensor_names
        if "rope_freqs.weight" in stored:
            return Rope(divided("rope_freqs.weight"), scale)
        short, long = "rope_factors_short.weight", "rope_factors_long.weight"
        if kind == "longrope" or short in stored or long in stored:
            return Rope(divided(short), scale, divided(long), original)
        return Rope(tuple(scaled.tolist()), scale)

"""Reading config.json, in its old and new spellings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.llm import rope
from iron.llm.config import (
    FULL,
    SLIDING,
    ModelSettings,
    check_rope,
    pass_over,
    refuse_unread,
    size,
    unsupported,
    watched,
)
from iron.llm.names import Names
from iron.llm.rope import Rope, positive

_ORIGINAL = "original_max_position_embeddings"
# In turn: notes of the tools that saved it; storage; training; other tasks; and generation, read elsewhere.
HARMLESS = rf"""_.* | architectures | auto_map | model_type | model_name | name_or_path | .*_version
    | transformers\.js_config | unsloth_.* | is_llama_config | tokenizer_.* | processor_class | license
    | (torch_)?dtype | (quantization|compression)_config | use_cache | cache_implementation | torchscript
    | attn_implementation | (use_)?flash_attn.* | use_flash_attention.* | use_bfloat16 | bf16 | fp16
    | tf_legacy_loss | chunk_size_feed_forward | return_dict.* | pretraining_tp | .*_(tp|pp)_plan
    | output_(attentions|hidden_states|logits|past|scores)
    | output_router_logits | router_aux_loss_coef
    | .*dropout.* | .*_pdrop | initializer_.* | gradient_checkpointing | loss_type
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | prefix
    | is_decoder | .*_token_(id|ids|index) | (max|min)_(length|new_tokens) | max_seq(uence)?_len(gth)?
    | model_max_length | seq_length | do_sample | temperature | top_[kp] | (min|typical)_p | .*_penalty
    | early_stopping | num_(beams|beam_groups|return_sequences) | .*no_repeat_ngram_size | bad_words_ids
    | .*suppress_tokens | remove_invalid_values | stop_strings
    | max_window_layers | {_ORIGINAL}"""
NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("partial_rotary_factor", "full_attn_mod", "interpolate_factor"), 1),
    "pruned_heads": {},
    "is_causal": True,
    **dict.fromkeys(
        """add_cross_attention is_encoder_decoder tie_encoder_decoder rope_interleaved use_mrope
        use_bidirectional_attention use_sliding_window lm_head_bias bias""".split(),  # noqa: SIM905
        False,
    ),
}


class JsonSettings(ModelSettings):
    """`defaults` are transformers', for the keys that a config.json may leave out."""

    is_gguf = False

    def __init__(
        self, checkpoint: Checkpoint, family: str, defaults: Mapping[str, Any], names: Names
    ) -> None:
        self._checkpoint, self._names = checkpoint, names
        self._outer = outer = side_files.model_settings(checkpoint)
        inner = outer.section("text_config") if outer.get("text_config") else outer
        # A file in the old spelling of RoPE takes no default in the new.
        if inner.get("rope_scaling"):
            defaults = {key: value for key, value in defaults.items() if key != "rope_parameters"}
        super().__init__(family, watched({**defaults, **inner.values}, outer.file))
        self._trained = size(self.stored, "max_position_embeddings", defaults.get("max_position_embeddings"))
        self.context = side_files.context_length(checkpoint, self._trained) or self._trained
        self._rope_sections: dict[str | None, Settings] = {}

    def key(self, in_json: str | None, in_gguf: str | None) -> str:
        return in_json or ""

    def rope(self, may_be_partial: bool = False) -> Rope:
        own = self._rope_section(None)
        if may_be_partial:
            own.values.setdefault("partial_rotary_factor", self.stored.get("partial_rotary_factor"))
        return _rope(self.stored, own, self.head_size, self._trained, may_be_partial)

    def two_ropes(self, full_size: int, sliding_size: int) -> tuple[Rope, Rope]:
        full = _rope(self.stored, self._rope_section(FULL), full_size, self._trained, False)
        return full, _rope(self.stored, self._rope_section(SLIDING), sliding_size, self._trained, False)

    def rope_number(self, in_json: str, in_gguf: str, default: float | None = None) -> float:
        return self._rope_section(None).number(in_json, default)

    def refuse_unread(self, harmless: str) -> None:
        for own in self._rope_sections.values():
            known = f"finetuned | max_position_embeddings | {harmless}"
            refuse_unread(own, known, {"partial_rotary_factor": 1, "factor": 1})
        refuse_unread(self.stored, f"{HARMLESS} | {harmless}", NEUTRAL)

    def _vocabulary(self) -> int:
        return size(self.stored, "vocab_size")

    def _is_head_tied(self) -> bool:
        tied = self._outer.flag("tie_word_embeddings", self.stored.flag("tie_word_embeddings", False))
        return tied and _one_matrix(self._checkpoint, self._names)

    def _rope_section(self, layer_type: str | None) -> Settings:
        """Return the settings of one type of layer, or of all, in the spelling of rope_parameters."""
        if layer_type in self._rope_sections:
            return self._rope_sections[layer_type]
        config = self.stored
        old, new = config.section("rope_scaling"), config.section("rope_parameters")
        base = config.number("rope_theta", 10000)
        if layer_type:
            if others := set(new.values) - {FULL, SLIDING}:
                config.refuse(f"rope_parameters must hold {FULL} and {SLIDING}, but has {brief(min(others))}")
            new = new.section(layer_type)
        if layer_type == SLIDING:
            old, base = Settings({}, config.file), config.number("rope_local_base_freq", 10000)
        # A scaling that was added by hand to a new config replaces its type, but must not lose its base.
        if old.values and (word := old.word("rope_type", old.word("type"))):
            old = old.overridden(Settings({"rope_type": word}, config.file))
        values = Settings({"rope_theta": base}, config.file).overridden(new).overridden(old).values
        self._rope_sections[layer_type] = watched(values, config.file)
        return self._rope_sections[layer_type]


def _one_matrix(checkpoint: Checkpoint, names: Names) -> bool:
    """Whatever the config says, transformers does not tie a stored head that differs from the embedding."""
    if not (names.has(names.head) and names.has(names.embedding)):
        return True
    if names.head in checkpoint or names.embedding in checkpoint:
        return False
    head, embedding = (checkpoint.tensor(f"{name}.weight") for name in (names.head, names.embedding))
    return head.dtype == embedding.dtype and np.array_equal(head.view(np.uint8), embedding.view(np.uint8))


def _rope(config: Settings, own: Settings, head_size: int, trained: int, may_be_partial: bool) -> Rope:
    kind = own.word("rope_type", own.word("type", "default"))
    if kind == "su" or (kind == "yarn" and own.get("long_factor")):  # Phi-3's first names for it
        kind = "longrope"
    share = positive(own, "partial_rotary_factor", 1) if may_be_partial or kind == "proportional" else 1
    if share > 1:
        own.refuse(f"partial_rotary_factor must be at most 1, but is {share:g}")
    turned = head_size if kind == "proportional" else int(head_size * share)
    base = own.number("rope_theta")
    check_rope(own, base, turned, head_size)
    original = size(config, _ORIGINAL, size(own, _ORIGINAL, trained))
    plain = rope.frequencies(base, turned)
    long: tuple[float, ...] = ()
    scale = 1.0
    if kind == "default":
        scaled = plain
    elif kind == "linear":
        scaled = plain / positive(own, "factor")
    elif kind == "proportional":  # The pairs are those of a whole head, but only the first of them turn.
        scaled = plain / positive(own, "factor", 1)
        scaled[int(share * head_size) // 2 :] = 0
    elif kind == "llama3":
        low, high = positive(own, "low_freq_factor"), positive(own, "high_freq_factor")
        scaled = rope.llama3(plain, positive(own, "factor"), original, low, high)
    elif kind == "yarn":
        factor = positive(own, "factor", trained / original)
        fast, slow = positive(own, "beta_fast", 32), positive(own, "beta_slow", 1)
        scaled = rope.yarn(base, turned, factor, original, fast, slow, own.flag("truncate", True))
        above, below = own.number("mscale", 0), own.number("mscale_all_dim", 0)
        above, below = (above, below) if above > 0 and below > 0 else (1, 0)
        scale = positive(
            own, "attention_factor", rope.yarn_scale(factor, above) / rope.yarn_scale(factor, below)
        )
    elif kind == "longrope":
        scaled = rope.divided(plain, own.get("short_factor"), "short_factor", own)
        long = tuple(rope.divided(plain, own.get("long_factor"), "long_factor", own).tolist())
        factor = positive(own, "factor", trained / original)
        scale = positive(own, "attention_factor", rope.longrope_scale(factor, original))
    else:
        unsupported(own, "rope_type", kind)
    for key in ("attn_factor", "extrapolation_factor"):  # vLLM's names
        pass_over(own, key, "transformers")
    return Rope(tuple(scaled.tolist()), scale, long, original if long else None)

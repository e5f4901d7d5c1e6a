"""From config.json, in its old and new spellings, to a Config."""

from typing import Any

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import brief
from iron.checkpoints.settings import Settings
from iron.llm import rope
from iron.llm.config import (
    MAX_HEAD_SIZE,
    MAX_LAYERS,
    Config,
    Family,
    check_heads,
    check_rope,
    find_family,
    pass_over,
    refuse_unread,
    size,
    unsupported,
    watched,
)
from iron.llm.names import Names
from iron.llm.rope import Rope, positive

_ACTIVATIONS = {"silu": "silu", "swish": "silu"} | dict.fromkeys(
    ("gelu_pytorch_tanh", "gelu_new", "gelu_fast", "gelu_python_tanh"), "gelu"
)
_FULL, _SLIDING = "full_attention", "sliding_attention"
_ORIGINAL = "original_max_position_embeddings"
# In turn: notes of the tools that saved it; storage; training; other tasks; and generation, read elsewhere.
_HARMLESS = rf"""_.* | architectures | auto_map | model_type | model_name | name_or_path | .*_version
    | transformers\.js_config | unsloth_.* | is_llama_config | tokenizer_.* | processor_class | license
    | (torch_)?dtype | (quantization|compression)_config | use_cache | cache_implementation | torchscript
    | attn_implementation | (use_)?flash_attn.* | use_flash_attention.* | use_bfloat16 | bf16 | fp16
    | tf_legacy_loss | chunk_size_feed_forward | return_dict.* | pretraining_tp | .*_(tp|pp)_plan
    | output_(attentions|hidden_states|logits|past|scores)
    | .*dropout.* | .*_pdrop | initializer_.* | gradient_checkpointing | loss_type
    | id2label | label2id | num_labels | problem_type | finetuning_task | task_specific_params | prefix
    | is_decoder | .*_token_(id|ids|index) | (max|min)_(length|new_tokens) | max_seq(uence)?_len(gth)?
    | model_max_length | seq_length | do_sample | temperature | top_[kp] | (min|typical)_p | .*_penalty
    | early_stopping | num_(beams|beam_groups|return_sequences) | .*no_repeat_ngram_size | bad_words_ids
    | .*suppress_tokens | remove_invalid_values | stop_strings
    | max_window_layers | {_ORIGINAL}"""
_NEUTRAL: dict[str, Any] = {
    **dict.fromkeys(("partial_rotary_factor", "full_attn_mod", "interpolate_factor"), 1),
    "pruned_heads": {},
    "is_causal": True,
    **dict.fromkeys(
        """add_cross_attention is_encoder_decoder tie_encoder_decoder rope_interleaved use_mrope
        use_bidirectional_attention use_sliding_window lm_head_bias bias""".split(),  # noqa: SIM905
        False,
    ),
}


def read_config(checkpoint: Checkpoint, may_attend_both_ways: bool = False) -> Config:
    outer = side_files.model_settings(checkpoint)
    if not outer.values:
        outer.refuse("the file is missing or empty, and a model cannot run without its settings")
    name = outer.word("model_type").replace("gemma3_text", "gemma3")
    family = find_family(outer, "model_type", name)
    inner = outer.section("text_config") if name == "gemma3" and outer.get("text_config") else outer
    config = watched({**family.defaults, **inner.values}, outer.file)

    hidden, heads = size(config, "hidden_size"), size(config, "num_attention_heads")
    layers = size(config, "num_hidden_layers", most=MAX_LAYERS)
    kv_heads = size(config, "num_key_value_heads", heads)
    head_size = size(config, "head_dim", hidden // heads, MAX_HEAD_SIZE)
    check_heads(config, heads, kv_heads)
    trained = size(config, "max_position_embeddings", family.defaults["max_position_embeddings"])
    context = side_files.context_length(checkpoint, trained) or trained
    kinds, window = _layer_kinds(config, family, layers, context)
    causal = True
    if may_attend_both_ways and name == "gemma3":
        causal = not config.flag("use_bidirectional_attention", False)
        if window and not causal:
            window = window // 2 + 1  # The file gives the whole width, around the token.
    ropes = {kind: _rope(config, family, kind, head_size, trained) for kind in (_FULL, _SLIDING)}
    scalar = positive(config, "query_pre_attn_scalar") if name == "gemma3" else head_size
    tied = outer.flag("tie_word_embeddings", config.flag("tie_word_embeddings", False))
    result = Config(
        family=name,
        vocabulary=size(config, "vocab_size"),
        hidden=hidden,
        intermediate=size(config, "intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=positive(config, "rms_norm_eps", 1e-6),
        activation=_activation(config, family),
        biases=_biases(config, family),
        qk_norm=family.qk_norm,
        sandwich_norms=family.sandwich_norms,
        embedding_scale=hidden**0.5 if family.scaled_embedding else 1.0,
        attention_scale=scalar**-0.5,
        tied_head=tied and _one_matrix(checkpoint, Names(checkpoint, family)),
        context=context,
        windows=tuple(window if kind == _SLIDING else None for kind in kinds),
        ropes=tuple(ropes[kind] for kind in kinds),
        causal=causal,
    )
    refuse_unread(config, _HARMLESS, _NEUTRAL)
    return result


def _activation(config: Settings, family: Family) -> str:
    given = {key: config.word(key) for key in ("hidden_act", "hidden_activation")}
    key = "hidden_activation" if family.activation == "gelu" else "hidden_act"  # the one transformers reads
    if given[key] and given[key] not in _ACTIVATIONS:
        unsupported(config, key, given[key])
    return _ACTIVATIONS.get(given[key], family.activation)


def _biases(config: Settings, family: Family) -> frozenset[str]:
    attention = ("q", "k", "v", "o") if config.flag("attention_bias", False) else ()
    mlp = ("gate", "up", "down") if config.flag("mlp_bias", False) else ()
    return frozenset((*(family.biases or attention), *mlp))


def _one_matrix(checkpoint: Checkpoint, names: Names) -> bool:
    """Whatever the config says, transformers does not tie a stored head that differs from the embedding."""
    if not (names.has(names.head) and names.has(names.embedding)):
        return True
    if names.head in checkpoint or names.embedding in checkpoint:
        return False
    head, embedding = (checkpoint.tensor(f"{name}.weight") for name in (names.head, names.embedding))
    return head.dtype == embedding.dtype and np.array_equal(head.view(np.uint8), embedding.view(np.uint8))


def _layer_kinds(config: Settings, family: Family, layers: int, context: int) -> tuple[list[str], int | None]:
    window = None if config.get("sliding_window") is None else size(config, "sliding_window")
    sliding = [family.windows == "all"] * layers
    if family.windows == "upper":
        window = window if config.flag("use_sliding_window", False) else None
        sliding = [layer >= config.integer("max_window_layers", 28) for layer in range(layers)]
    elif family.windows == "pattern":
        period = size(config, "sliding_window_pattern", 6)
        sliding = [(layer + 1) % period > 0 for layer in range(layers)]
    elif family.windows == "none" and window and window < context:
        unsupported(config, "sliding_window", window)
    kinds = config.strings("layer_types") or [_SLIDING if each else _FULL for each in sliding]
    if len(kinds) != layers:
        config.refuse(f"layer_types has {len(kinds)} entries, but there are {layers} layers")
    if others := set(kinds) - {_FULL, _SLIDING}:
        unsupported(config, "one of layer_types", min(others))
    return kinds, window


def _rope_settings(config: Settings, family: Family, kind: str) -> Settings:
    """Return one kind of layer's settings, in the spelling of rope_parameters."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    base = config.number("rope_theta", 10000)
    if family.windows == "pattern":
        if others := set(new.values) - {_FULL, _SLIDING}:
            config.refuse(f"rope_parameters must hold {_FULL} and {_SLIDING}, but has {brief(min(others))}")
        new = new.section(kind)
        if kind == _SLIDING:
            old, base = Settings({}, config.file), config.number("rope_local_base_freq", 10000)
    # A scaling that was added by hand to a new config replaces its type, but must not lose its base.
    if old.values and (word := old.word("rope_type", old.word("type"))):
        old = old.overridden(Settings({"rope_type": word}, config.file))
    values = Settings({"rope_theta": base}, config.file).overridden(new).overridden(old).values
    if family.partial_rope:
        values = {"partial_rotary_factor": config.get("partial_rotary_factor")} | values
    return watched(values, config.file)


def _rope(config: Settings, family: Family, layer_kind: str, head_size: int, trained: int) -> Rope:
    own = _rope_settings(config, family, layer_kind)
    kind = own.word("rope_type", own.word("type", "default"))
    if kind == "su" or (kind == "yarn" and own.get("long_factor")):  # Phi-3's first names for it
        kind = "longrope"
    share = positive(own, "partial_rotary_factor", 1) if family.partial_rope else 1
    if share > 1:
        own.refuse(f"partial_rotary_factor must be at most 1, but is {share:g}")
    turned = int(head_size * share)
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
    refuse_unread(own, "finetuned", {"partial_rotary_factor": 1, "factor": 1})
    return Rope(tuple(scaled.tolist()), scale, long, original if long else None)

"""From a GGUF file's metadata, and from which tensors it has, to a Config."""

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
from iron.llm.names import PROJECTIONS, Names
from iron.llm.rope import Rope, positive

_HARMLESS = r"""\w+\.(vocab_size | pooling_type | vision\..* | mm\..* | attention\.layer_norm_epsilon
    | rope\.scaling\.(finetuned | yarn_beta_fast | yarn_beta_slow | yarn_truncate))"""
# llama.cpp takes these as one number, or as one for each layer.
_BY_LAYER = ("attention.head_count", "attention.head_count_kv", "feed_forward_length")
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


def read_config(checkpoint: Checkpoint) -> Config:
    metadata = side_files.model_settings(checkpoint)
    name = metadata.word("general.architecture")
    family = find_family(metadata, "general.architecture", name)
    # The keys of "prism.hadamard" ask for rotated activations, in any family.
    own = {key: value for key, value in metadata.values.items() if key.startswith((f"{name}.", "prism."))}
    for key in (f"{name}.{each}" for each in _BY_LAYER):
        if isinstance(values := own.get(key), list) and values:
            if any(value != values[0] for value in values):
                unsupported(metadata, key, values)
            own[key] = values[0]
    config, names = watched(own, metadata.file), Names(checkpoint, family)

    hidden, heads = size(config, f"{name}.embedding_length"), size(config, f"{name}.attention.head_count")
    layers = size(config, f"{name}.block_count", most=MAX_LAYERS)
    kv_heads = size(config, f"{name}.attention.head_count_kv", heads)
    head_size = size(config, f"{name}.attention.key_length", hidden // heads, MAX_HEAD_SIZE)
    check_heads(config, heads, kv_heads)
    if (value_size := size(config, f"{name}.attention.value_length", head_size)) != head_size:
        unsupported(config, f"{name}.attention.value_length", value_size)
    trained = size(config, f"{name}.context_length")
    windows = _windows(config, name, family, layers)
    full, local = _ropes(checkpoint, config, name, family, head_size, trained)
    # The file does not hold Gemma's query_pre_attn_scalar, which differs from the head size in the 27B alone.
    scalar = hidden / heads if (name, layers) == ("gemma3", 62) else head_size
    result = Config(
        family=name,
        vocabulary=max(names.shape(names.embedding)[:1], default=0),
        hidden=hidden,
        intermediate=size(config, f"{name}.feed_forward_length"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        eps=positive(config, f"{name}.attention.layer_norm_rms_epsilon"),
        activation=family.activation,
        biases=frozenset(family.biases)
        | {part for part in PROJECTIONS if f"{names.of(0, part, 'bias')}.bias" in names.stored},
        qk_norm=family.qk_norm,
        sandwich_norms=family.sandwich_norms,
        embedding_scale=hidden**0.5 if family.scaled_embedding else 1.0,
        attention_scale=config.number(f"{name}.attention.scale", 0) or scalar**-0.5,
        tied_head=not names.has(names.head),
        context=side_files.context_length(checkpoint) or trained,
        windows=windows,
        ropes=tuple(local if window else full for window in windows),
    )
    neutral = _NEUTRAL | {
        "embedding_length_out": hidden,
        "attention.key_length_swa": head_size,
        "attention.value_length_swa": head_size,
        "rope.dimension_count_swa": 2 * len(local.frequencies),
    }
    refuse_unread(config, _HARMLESS, {f"{name}.{key}": value for key, value in neutral.items()})
    return result


def _windows(config: Settings, name: str, family: Family, layers: int) -> tuple[int | None, ...]:
    key = f"{name}.attention.sliding_window"
    window = size(config, key) if config.integer(key, 0) else None
    if family.windows != "pattern":
        if window and family.windows != "all" and window < config.integer(f"{name}.context_length"):
            unsupported(config, key, window)
        return (window,) * layers
    sliding = config.get(key := f"{key}_pattern")
    if not isinstance(sliding, list):
        sliding = [(layer + 1) % size(config, key, 6) for layer in range(layers)]
    if len(sliding) != layers:
        config.refuse(f"{key} must have {layers} entries, but is {brief(sliding)}")
    return tuple(window if each else None for each in sliding)


def _ropes(
    checkpoint: Checkpoint, config: Settings, name: str, family: Family, head_size: int, trained: int
) -> tuple[Rope, Rope]:
    """Return the RoPE of the layers without a window, and that of the layers with one."""
    scaling = f"{name}.rope.scaling."
    turned = size(config, f"{name}.rope.dimension_count", head_size)
    base = config.number(f"{name}.rope.freq_base", family.defaults.get("rope_theta", 10000))
    check_rope(config, base, turned, head_size)
    kind = config.word(scaling + "type", "linear")
    factor = config.number(scaling + "factor", config.number(f"{name}.rope.scale_linear", 0))
    factor = positive(config, scaling + "factor", factor) if factor and kind != "none" else 1
    key = scaling + "original_context_length"
    original = size(config, key) if config.integer(key, 0) else trained
    # The converter writes this for two settings that mean different things.
    pass_over(config, scaling + "yarn_attn_factor", "llama.cpp")
    scale = positive(config, scaling + "attn_factor", 1)
    scaled = rope.frequencies(base, turned)
    if kind == "yarn":
        fast = positive(config, scaling + "yarn_beta_fast", 32)
        slow = positive(config, scaling + "yarn_beta_slow", 1)
        truncate = config.flag(scaling + "yarn_truncate", True)
        scaled = rope.yarn(base, turned, factor, original, fast, slow, truncate)
        scale *= rope.yarn_scale(factor)
    elif kind == "linear":
        scaled = scaled / factor
    elif kind not in ("none", "longrope"):
        unsupported(config, scaling + "type", kind)

    def divided(tensor: str) -> tuple[float, ...]:
        return tuple(rope.divided(scaled, checkpoint.tensor(tensor).tolist(), tensor, config).tolist())

    stored = checkpoint.tensor_names
    if "rope_freqs.weight" in stored:
        full = Rope(divided("rope_freqs.weight"), scale)
    elif kind == "longrope" or "rope_factors_long.weight" in stored or "rope_factors_short.weight" in stored:
        full = Rope(
            divided("rope_factors_short.weight"), scale, divided("rope_factors_long.weight"), original
        )
    else:
        full = Rope(tuple(scaled.tolist()), scale)
    if family.windows != "pattern":
        return full, full
    local = config.number(f"{name}.rope.freq_base_swa", 10000)
    check_rope(config, local, turned, head_size)
    return full, Rope(tuple(rope.frequencies(local, turned).tolist()))

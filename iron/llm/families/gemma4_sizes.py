"""The sizes that differ between Gemma 4's layers, in the three ways that files spell them."""

from collections.abc import Sequence
from typing import NamedTuple

from iron.llm.config import MAX_HEAD_SIZE, ModelSettings, check_heads, unsupported


class LayerSizes(NamedTuple):
    head_size: int
    kv_heads: int
    intermediate: int
    cache: int  # This is the layer whose keys and values it reads.
    keys_are_values: bool


def read_sizes(settings: ModelSettings, slides: Sequence[bool]) -> list[LayerSizes]:
    layers = range(settings.layers)
    keys_are_values = settings.flag("attention_k_eq_v", None, False)
    widths = settings.by_layer("intermediate_size", "feed_forward_length", [9216 for _ in layers])
    kv_heads = settings.by_layer(
        "num_key_value_heads", "attention.head_count_kv", [settings.heads for _ in layers]
    )
    local_size = settings.size("head_dim", "attention.key_length_swa", settings.head_size, MAX_HEAD_SIZE)
    settings.require(None, "attention.value_length_swa", local_size)
    global_size, global_heads = _read_global_heads(settings, slides, keys_are_values)
    first_shared = settings.layers - settings.integer("num_kv_shared_layers", "attention.shared_kv_layers", 0)
    doubles = settings.flag("use_double_wide_mlp", None, False)
    sizes: list[LayerSizes] = []
    for at in layers:
        is_shared = at >= first_shared
        alike = [other for other in layers[: max(first_shared, 0)] if slides[other] == slides[at]]
        if not alike:
            settings.stored.refuse(
                f"layer {at} is to share a cache, but no earlier layer of its type has one"
            )
        heads = kv_heads[at] if slides[at] else global_heads or kv_heads[at]
        check_heads(settings.stored, settings.heads, max(heads, 1))
        width = 2 * widths[at] if is_shared and doubles else widths[at]
        size, cache = local_size if slides[at] else global_size, alike[-1] if is_shared else at
        heads = sizes[cache].kv_heads if is_shared else heads
        sizes.append(LayerSizes(size, heads, width, cache, keys_are_values and not slides[at]))
    return sizes


def _read_global_heads(
    settings: ModelSettings, slides: Sequence[bool], keys_are_values: bool
) -> tuple[int, int]:
    """Give the size of a global layer's heads, and its number of KV heads, or 0 if that is the usual one."""
    size = settings.size("global_head_dim", "attention.key_length", 512, MAX_HEAD_SIZE)
    heads = settings.integer("num_global_key_value_heads", None, 0) if keys_are_values else 0
    settings.get("num_global_key_value_heads", None)  # Without attention_k_eq_v it has no effect.
    if settings.get("per_layer_config", None) is None:
        return size, heads
    # transformers now writes the same for each global layer.
    by_layer = settings.stored.section("per_layer_config")
    entries = [by_layer.section(key) for key in by_layer.values]
    if not entries:
        return settings.head_size, 0
    is_of_globals = [key.lstrip("0") for key in by_layer.values] == [
        str(at).lstrip("0") for at, each in enumerate(slides) if not each
    ]
    is_known = set(entries[0].values) <= {"head_dim", "num_key_value_heads"}
    if not (is_of_globals and is_known and all(entry == entries[0] for entry in entries)):
        unsupported(settings.stored, "per_layer_config", by_layer.values)
    return entries[0].integer("head_dim", settings.head_size), entries[0].integer("num_key_value_heads", 0)

"""GGUF files with the shapes and types of published models. Their weights are zeros, and take no disk."""

import math
import sys
from pathlib import Path

import gguf
import numpy as np

# The family; hidden size, MLP width, heads, KV heads and head size; and the types of a Q4_K_M file.
MODELS = {
    "Llama 3.2 1B": ("llama", 2048, 8192, 32, 8, 64, ("Q4_K", "Q6_K")),
    "Llama 3.1 8B": ("llama", 4096, 14336, 32, 8, 128, ("Q4_K", "Q6_K")),
    "Qwen2.5 0.5B": ("qwen2", 896, 4864, 14, 2, 64, ("Q5_0", "Q8_0", "Q4_K", "Q6_K")),
    "Qwen3 4B": ("qwen3", 2560, 9728, 32, 8, 128, ("Q4_K", "Q6_K")),
    "Gemma 3 1B": ("gemma3", 1152, 6912, 4, 1, 256, ("Q5_0", "Q8_0", "Q4_K", "Q6_K")),
}


def write_zeros(path, architecture, metadata, tensors):
    """`tensors` maps each name to its type and shape."""
    writer, total = gguf.GGUFWriter(path, architecture), 0
    for key, value in metadata.items():
        writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for name, (kind, *shape) in tensors.items():
        values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
        nbytes = math.prod(shape) // values * size
        writer.add_tensor_info(name, shape, np.dtype(np.float32), nbytes, gguf.GGMLQuantizationType[kind])
        total += -(-nbytes // 32) * 32
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(-(-path.stat().st_size // 32) * 32 + total)
    return path


def shaped(name, path, layers=2, vocabulary=1024, layer_type=None, context=8192):
    """With `layer_type`, such as "Q4_0", every matrix but the head has that type."""
    family, hidden, width, heads, kv_heads, size, types = MODELS[name]
    metadata = {
        "block_count": layers,
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": width,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": size,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    norms = {"attn_norm": hidden, "ffn_norm": hidden}
    if family in ("qwen3", "gemma3"):
        norms |= {"attn_q_norm": size, "attn_k_norm": size}
    if family == "gemma3":
        norms |= {"post_attention_norm": hidden, "post_ffw_norm": hidden}
        metadata |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": 2}
    tensors = {"token_embd.weight": (types[1], vocabulary, hidden), "output_norm.weight": ("F32", hidden)}
    if layer_type:
        types = layer_type, layer_type
    for layer in range(layers):
        own = {part: ("F32", length) for part, length in norms.items()} | {
            "attn_q": (types[0], heads * size, hidden),
            "attn_k": (types[0], kv_heads * size, hidden),
            "attn_v": (types[layer % 2], kv_heads * size, hidden),
            "attn_output": (types[0], hidden, heads * size),
            "ffn_gate": (types[0], width, hidden),
            "ffn_up": (types[0], width, hidden),
            "ffn_down": (types[layer % 2 - 2], hidden, width),
        }
        tensors |= {f"blk.{layer}.{part}.weight": each for part, each in own.items()}
        if family == "qwen2":
            tensors |= {f"blk.{layer}.attn_{p}.bias": ("F32", own[f"attn_{p}"][1]) for p in "qkv"}
    return write_zeros(path, family, metadata, tensors)


if __name__ == "__main__":  # The toolchain workflow writes them all into a folder.
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in MODELS:
        shaped(name, Path(sys.argv[1], f"{name}.gguf"))

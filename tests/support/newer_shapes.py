"""The settings and tensors of published hybrids and models with experts, at about 4.5 bits."""

from support.real_shapes import write_zeros

Q, F = "Q4_0", "F32"


def _attention(hidden, heads, kv_heads, size, q_factor=1):
    return {
        "attn_q": (Q, q_factor * heads * size, hidden),
        "attn_k": (Q, kv_heads * size, hidden),
        "attn_v": (Q, kv_heads * size, hidden),
        "attn_output": (Q, hidden, heads * size),
        "attn_q_norm": (F, size),
        "attn_k_norm": (F, size),
    }


def _mlp(hidden, width):
    return {"ffn_gate": (Q, width, hidden), "ffn_up": (Q, width, hidden), "ffn_down": (Q, hidden, width)}


def _experts(kind, count, hidden, width):
    stacks = {f"{name}_exps": (kind, count, *shape[1:]) for name, shape in _mlp(hidden, width).items()}
    return stacks | {"ffn_gate_inp": (F, count, hidden)}


def _norms(size, *names):
    return dict.fromkeys(names, (F, size))


def _sizes(hidden, width, heads, kv_heads, size):
    attention = {"head_count": heads, "head_count_kv": kv_heads, "key_length": size, "value_length": size}
    named = {f"attention.{key}": value for key, value in attention.items()}
    return named | {"embedding_length": hidden, "feed_forward_length": width}


def qwen35(layers=24):
    settings = _sizes(1024, 3584, 8, 2, 256) | {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
    }
    settings |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16, "ssm.time_step_rank": 16}
    settings |= {"ssm.inner_size": 2048, "full_attention_interval": 4}
    delta = {"attn_qkv": (Q, 6144, 1024), "attn_gate": (Q, 2048, 1024), "ssm_out": (Q, 1024, 2048)}
    delta |= dict.fromkeys(("ssm_alpha", "ssm_beta"), (Q, 16, 1024)) | _norms(16, "ssm_a.", "ssm_dt.bias.")
    delta |= {"ssm_conv1d": (F, 6144, 4), "ssm_norm": (F, 128)}
    rest = _mlp(1024, 3584) | _norms(1024, "attn_norm", "post_attention_norm")
    blocks = [rest | (delta if (at + 1) % 4 else _attention(1024, 8, 2, 256, 2)) for at in range(layers)]
    return "qwen35", settings, {"token_embd": ("Q6_K", 248320, 1024), "output_norm": (F, 1024)}, blocks


def lfm2(layers=16):
    kv_heads = [8 if at in (2, 5, 8, 10, 12, 14) else 0 for at in range(layers)]
    conv = {
        "shortconv.in_proj": (Q, 6144, 2048),
        "shortconv.conv": (F, 2048, 3),
        "shortconv.out_proj": (Q, 2048, 2048),
    }
    rest = _mlp(2048, 8192) | _norms(2048, "attn_norm", "ffn_norm")
    blocks = [rest | (_attention(2048, 32, 8, 64) if each else conv) for each in kv_heads]
    settings = _sizes(2048, 8192, 32, kv_heads, 64) | {"shortconv.l_cache": 3}
    return "lfm2", settings, {"token_embd": ("Q6_K", 65536, 2048), "token_embd_norm": (F, 2048)}, blocks


def gemma4(layers=42):
    slides = [(at + 1) % 6 > 0 for at in range(layers)]
    settings = _sizes(2560, 10240, 8, 2, 512) | {
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
    }
    settings |= {"attention.sliding_window": 512, "attention.sliding_window_pattern": slides}
    settings |= {"attention.shared_kv_layers": max(layers - 24, 0), "embedding_length_per_layer_input": 256}
    settings |= {"final_logit_softcapping": 30.0}
    rest = _mlp(2560, 10240) | _norms(
        2560, "attn_norm", "ffn_norm", "post_attention_norm", "post_ffw_norm", "post_norm"
    )
    rest |= {"inp_gate": (Q, 256, 2560), "proj": (Q, 2560, 256), "layer_output_scale": (F, 1)}
    top = {"token_embd": ("Q6_K", 262144, 2560), "per_layer_token_embd": (Q, 262144, layers * 256)}
    top |= {
        "output_norm": (F, 2560),
        "per_layer_model_proj": ("BF16", layers * 256, 2560),
        "per_layer_proj_norm": (F, 256),
    }
    return "gemma4", settings, top, [rest | _attention(2560, 8, 2, 256 if each else 512) for each in slides]


def qwen3_moe(layers=48):
    settings = _sizes(2048, 6144, 32, 4, 128) | {
        "expert_count": 128,
        "expert_used_count": 8,
        "expert_feed_forward_length": 768,
    }
    block = _attention(2048, 32, 4, 128) | _experts(Q, 128, 2048, 768) | _norms(2048, "attn_norm", "ffn_norm")
    top = {"token_embd": (Q, 151936, 2048), "output": ("Q6_K", 151936, 2048), "output_norm": (F, 2048)}
    return "qwen3moe", settings, top, [block] * layers


def gpt_oss(layers=24):
    settings = _sizes(2880, 2880, 64, 8, 64) | {
        "expert_count": 32,
        "expert_used_count": 4,
        "expert_feed_forward_length": 2880,
    }
    block = {name: each for name, each in _attention(2880, 64, 8, 64).items() if "norm" not in name}
    block |= _experts("MXFP4", 32, 2880, 2880)
    block |= {f"{name}.bias.": (F, *each[1:-1]) for name, each in block.items()}
    block |= _norms(2880, "attn_norm", "post_attention_norm") | {"attn_sinks": (F, 64)}
    top = dict.fromkeys(("token_embd", "output"), (Q, 201088, 2880)) | {"output_norm": (F, 2880)}
    return "gpt-oss", settings | {"attention.sliding_window": 128}, top, [block] * layers


MODELS = {
    "Qwen3.5-0.8B": qwen35,
    "LFM2-1.2B": lfm2,
    "Gemma 4 E4B": gemma4,
    "Qwen3-30B-A3B": qwen3_moe,
    "gpt-oss-20b": gpt_oss,
}


def describe(name, *layers):
    """Give the architecture, metadata and tensors. Above, a name that ends in a dot has no ".weight"."""
    architecture, settings, top, blocks = MODELS[name](*layers)
    settings |= {
        "block_count": len(blocks),
        "context_length": 32768,
        "attention.layer_norm_rms_epsilon": 1e-6,
    }
    named = top | {
        f"blk.{at}.{part}": each for at, block in enumerate(blocks) for part, each in block.items()
    }
    return (
        architecture,
        settings,
        {name[:-1] if name.endswith(".") else f"{name}.weight": each for name, each in named.items()},
    )


def shaped(name, path, *layers):
    return write_zeros(path, *describe(name, *layers))

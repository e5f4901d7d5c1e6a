"""Tiny random models, and a count of dispatches."""

import pytest

TEXT = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = TEXT | {"intermediate_size": 96, "num_key_value_heads": 2}
CONFIGS = {
    "llama": DECODER,
    "qwen2": DECODER | {"tie_word_embeddings": True},
    "gemma2": DECODER | {"head_dim": 16},
    "phi3": DECODER,
    "mixtral": DECODER | {"num_local_experts": 2},
    "gpt_oss": DECODER | {"num_local_experts": 2, "num_experts_per_tok": 2, "head_dim": 16},
    "gpt2": TEXT,
    "opt": TEXT | {"ffn_dim": 96, "word_embed_proj_dim": 32},
    "gpt_neox": TEXT | {"intermediate_size": 96},
    "falcon": TEXT,
    "zamba2": TEXT | {"layers_block_type": ["hybrid", "hybrid"], "n_mamba_heads": 2, "chunk_size": 8},
    "mamba": {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 1},
}
EXPERTS = DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MORE_CONFIGS = {"qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 64}, "qwen3_moe": EXPERTS}


@pytest.fixture(params=CONFIGS)
def architecture(request):
    return request.param


@pytest.fixture
def tiny():
    """Makes a float32 model in which every parameter matters, biases and norms included."""
    import torch
    import transformers

    def make(kind="llama", **changes):
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
        config = transformers.AutoConfig.for_model(kind, **(CONFIGS | MORE_CONFIGS)[kind] | tokens | changes)
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter += 0.06 * torch.randn_like(parameter)
        return model

    return make


@pytest.fixture
def dispatches(monkeypatch):
    """Every matmul call, as `(op, x, packed)`."""
    from iron.operators import DynamicInt8Matmul, WeightOnlyMatmul

    calls = []
    for kind, real in [(kind, kind.__call__) for kind in (WeightOnlyMatmul, DynamicInt8Matmul)]:

        def spy(op, x, packed, real=real):
            calls.append((op, x, packed))
            return real(op, x, packed)

        monkeypatch.setattr(kind, "__call__", spy)
    return calls

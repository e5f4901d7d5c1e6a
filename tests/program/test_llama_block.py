"""examples/llama_block.py, against transformers."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from support.numerics import BF16
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from iron import Program, QuantizedWeight
from iron.operators import DequantI32, GemmI8, QuantizeI8, RMSNorm

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama_block.py"
PROMPT, TOKENS = 21, 25


def judged(scheme):
    """The dense weights, an input, its angles, and what transformers gives on the quantized weights."""
    config = LlamaConfig(hidden_size=256, intermediate_size=320, num_attention_heads=4, num_key_value_heads=2)
    config._attn_implementation = "eager"
    torch.manual_seed(0)
    layer, dense = LlamaDecoderLayer(config, 0), {}
    for name, parameter in layer.named_parameters():
        parameter.data.normal_(float(parameter.ndim == 1), 0.2 if parameter.ndim == 1 else 0.07)
        dense[name] = parameter.detach().numpy().copy()
        if parameter.ndim == 2:
            parameter.data = torch.tensor(QuantizedWeight.quantize(dense[name], scheme).dequantize("f32"))
    x = torch.randn(1, TOKENS, 256).bfloat16().float()
    cos, sin = LlamaRotaryEmbedding(config)(x, torch.arange(TOKENS)[None])
    mask = torch.full((TOKENS, TOKENS), -torch.inf).triu(1)[None, None]
    with torch.no_grad():
        y = layer(x, attention_mask=mask, position_embeddings=(cos, sin))
    return dense, x[0].numpy().astype(BF16), cos[0, :, :32].numpy(), sin[0, :, :32].numpy(), y[0].numpy()


def test_the_example_is_short():
    assert EXAMPLE.read_text().count("\n") < 40


@pytest.mark.parametrize("scheme", ["int4", pytest.param("int8", marks=pytest.mark.variants)])
def test_a_prompt_and_the_tokens_after_it(scheme, on):
    weights, x, cos, sin, expected = judged(scheme)
    block = runpy.run_path(str(EXAMPLE))["llama_block"](weights, 4, 2, TOKENS, scheme, **on)
    for part in (slice(0, PROMPT), *(slice(at, at + 1) for at in range(PROMPT, TOKENS))):
        y = block(x[part], cos[part], sin[part], part.start).astype(np.float32)
        added = expected[part] - x[part].astype(np.float32)  # or the residual would hide a fault
        assert np.linalg.norm(y - expected[part]) < 0.03 * np.linalg.norm(added)


@pytest.mark.parametrize("scheme", ["int4", "int8"])
def test_a_token_is_one_dispatch(scheme, target):
    weights, x, cos, sin, _ = judged(scheme)
    block = runpy.run_path(str(EXAMPLE))["llama_block"](weights, 4, 2, 2048, scheme, target=target)
    cost = block.cost(x[:1], cos[:1], sin[:1], 1000)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)


def test_an_int8_gemm_feeds_a_norm_with_no_host_step(on):
    quantize, gemm, dequantize, norm = QuantizeI8(**on), GemmI8(**on), DequantI32(-1, **on), RMSNorm(**on)
    rng = np.random.default_rng(0)
    weight = gemm.repack(rng.integers(-128, 128, (192, 128), np.int8))
    columns, gamma = rng.uniform(0.5, 2, (2, 192)).astype(np.float32)

    def function(a, scales):
        return norm(dequantize(gemm(a, weight), scales, columns), gamma)

    inputs, program = quantize(rng.normal(size=(40, 128)).astype(BF16)), Program(function)
    np.testing.assert_array_equal(program(*inputs), function(*inputs))
    assert program.cost(*inputs).host_steps == 0

"""A Llama block with its KV cache, from public operators. For one token it is one dispatch."""

import iron
from iron.operators import GLU, Add, Attention, Cast, DynamicInt8Matmul, RMSNorm, RoPE


def llama_block(weights, heads, kv_heads, context, scheme="int4", eps=1e-6, **place):
    """`weights` has the layer's dense tensors, by their names in transformers. "int8" gives W8A8."""
    norm, rope, cast, add = RMSNorm(eps, **place), RoPE(**place), Cast("bf16", **place), Add(**place)
    attention, glu, matmul = Attention(**place), GLU(**place), DynamicInt8Matmul(group_size=32, **place)

    def pack(*names):
        return matmul.repack(
            [iron.QuantizedWeight.quantize(weights[f"{n}_proj.weight"], scheme) for n in names]
        )

    qkv, o = pack("self_attn.q", "self_attn.k", "self_attn.v"), pack("self_attn.o")
    gate_up, down = pack("mlp.gate", "mlp.up"), pack("mlp.down")
    size, width = o.shape[1] // heads, down.shape[1]
    keys, values = (iron.Array.zeros((context, kv_heads, size), "bf16") for _ in range(2))

    @iron.Program
    def block(x, cos, sin, position):
        """x is [T, hidden], and cos and sin are [T, size / 2]."""
        end = position + len(x)
        fused = matmul(norm(x, weights["input_layernorm.weight"]), qkv).reshape(len(x), -1, size)
        rope(fused[:, heads:-kv_heads], cos, sin, out=keys[position:end])
        cast(fused[:, -kv_heads:], out=values[position:end])
        mixed = attention(rope(fused[:, :heads], cos, sin), keys[:end], values[:end])
        h, x = norm(
            matmul(mixed.reshape(len(x), -1), o), weights["post_attention_layernorm.weight"], residual=x
        )
        h = matmul(h, gate_up)
        return add(matmul(glu(h[:, :width], h[:, width:]), down), x)

    return block

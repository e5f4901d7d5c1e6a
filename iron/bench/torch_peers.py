"""The operators' jobs as a torch user would write them, eager and under `torch.compile`.

They compute in f32, on a flat list of groups. Inductor's code for other forms is two to four times slower.
"""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from iron.bench.timing import Thunk
from iron.bench.workloads import TimedCall
from iron.tensors import to_torch

_E4M3_MAX = 448.0


def set_num_threads(count: int) -> None:
    torch.set_num_threads(count)


def _both_ways(function: Callable[..., Any], *inputs: Any) -> dict[str, Thunk]:
    tensors = [to_torch(value) for value in inputs]
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    return {"eager": partial(function, *tensors), "compiled": partial(compiled, *tensors)}


def _groups(x: Tensor, scales: Tensor) -> Tensor:
    return x.view(scales.numel(), -1).float()


def _column(per_group: Tensor) -> Tensor:
    return per_group.view(-1, 1)


def _nibbles(packed: Tensor) -> Tensor:
    """This is faster than stacking the low and the high nibbles, which takes strided stores."""
    pairs = packed.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def _e4m3(x: Tensor) -> Tensor:
    return x.clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)


def dequant_i32(job: TimedCall) -> dict[str, Thunk]:
    def run(acc: Tensor, scales: Tensor) -> Tensor:
        return (_groups(acc, scales) * _column(scales)).bfloat16().view(acc.shape)

    return _both_ways(run, *job.plain)


def unpack_uint4(job: TimedCall) -> dict[str, Thunk]:
    return _both_ways(_nibbles, job.plain[0].view("u1"))


def dequant_int4(job: TimedCall) -> dict[str, Thunk]:
    def run(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        steps = _groups(_nibbles(packed), scales) - _column(zeros)
        return (steps * _column(scales)).bfloat16().view(len(packed), -1)

    (weight,) = job.plain
    return _both_ways(run, weight.codes, weight.scales.astype("f4"), weight.zeros.astype("f4"))


def dequant_int8(job: TimedCall) -> dict[str, Thunk]:
    (weight,) = job.plain
    return _both_ways(lambda codes, scales: (codes.float() * scales).bfloat16(), weight.codes, weight.scales)


def quantize_mx(job: TimedCall) -> dict[str, Thunk]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.view(-1, 32)
        exponents = blocks.abs().amax(-1, keepdim=True).float().view(torch.int32) >> 23
        scales = (exponents - 8).clamp(min=0)
        inverses = ((254 - scales) << 23).view(torch.float32)
        return _e4m3(blocks * inverses).view(x.shape), scales.to(torch.uint8).view(len(x), -1)

    return _both_ways(run, *job.plain)


def torchao_quantize_mx(job: TimedCall) -> dict[str, Thunk]:
    """It runs only eagerly, since Inductor's CPU back end has no e8m0."""
    logging.disable(logging.WARNING)  # on import it reports each GPU library that it cannot load
    try:
        from torchao.prototype.mx_formats.mx_tensor import to_mx
    finally:
        logging.disable(logging.NOTSET)

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        scales, codes = to_mx(x, torch.float8_e4m3fn, 32)
        return codes, scales.view(torch.uint8)

    return {"to_mx": partial(run, to_torch(job.plain[0]))}


def dequant_mx(job: TimedCall) -> dict[str, Thunk]:
    def run(codes: Tensor, scales: Tensor) -> Tensor:
        factors = (scales.to(torch.int32) << 23).view(torch.float32)
        return (_groups(codes, scales) * _column(factors)).bfloat16().view(codes.shape)

    return _both_ways(run, *job.plain)


def to_e4m3(job: TimedCall) -> dict[str, Thunk]:
    values, scale = job.plain
    return _both_ways(lambda x: _e4m3(x.float() * (1 / scale)), values)


def from_e4m3(job: TimedCall) -> dict[str, Thunk]:
    values, scale = job.plain
    return _both_ways(lambda x: (x.float() * scale).bfloat16(), values)


def quantize_i8(job: TimedCall) -> dict[str, Thunk]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.abs().amax(-1, keepdim=True).float() / 127
        return (x * (1 / scales)).round().to(torch.int8), scales

    return _both_ways(run, *job.plain)


def quantize_groups(job: TimedCall) -> dict[str, Thunk]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        groups = x.view(-1, 32).float()
        scales = groups.abs().amax(-1, keepdim=True) / 127
        scales = (scales.view(torch.int32) + 0x8000 & -0x10000).view(torch.float32)  # Inductor drops a cast
        return (groups * (1 / scales)).round().to(torch.int8).view(x.shape), scales.view(len(x), -1)

    return _both_ways(run, *job.plain)


def _normalized(x: Tensor, weight: Tensor) -> Tensor:
    return functional.rms_norm(x, weight.shape, weight.to(x.dtype), 1e-6).bfloat16()


def rms_norm(job: TimedCall) -> dict[str, Thunk]:
    return _both_ways(_normalized, *job.plain)


def add_rms_norm(job: TimedCall) -> dict[str, Thunk]:
    def run(x: Tensor, weight: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        total = x + residual
        return _normalized(total, weight), total

    return _both_ways(run, *job.plain)


def silu_glu(job: TimedCall) -> dict[str, Thunk]:
    return _both_ways(lambda gate, up: functional.silu(gate) * up, *job.plain)


def gelu_glu(job: TimedCall) -> dict[str, Thunk]:
    return _both_ways(lambda gate, up: functional.gelu(gate, approximate="tanh") * up, *job.plain)


def rope(job: TimedCall) -> dict[str, Thunk]:
    def run(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        c, s = cos[:, None], sin[:, None]
        return torch.cat(((a * c - b * s).bfloat16(), (b * c + a * s).bfloat16()), -1)

    return _both_ways(run, *job.plain)


def add(job: TimedCall) -> dict[str, Thunk]:
    return _both_ways(lambda a, b: a + b, *job.plain)


def gemm_i8(job: TimedCall) -> dict[str, Thunk]:
    a, b = map(to_torch, job.plain)
    return {"_int_mm": partial(torch._int_mm, a, b.T)}


def int4_matmul(job: TimedCall) -> dict[str, Thunk]:
    x, weight = job.plain
    codes = _nibbles(to_torch(weight.codes)).to(torch.int32)
    scales = to_torch(weight.scales).float()
    offsets = (8 - to_torch(weight.zeros).float()) * scales
    side = torch.stack((scales.T, offsets.T), -1).bfloat16().contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return {"_weight_int4pack_mm_for_cpu": partial(multiply, to_torch(x), packed, weight.group_size, side)}


def attention(job: TimedCall) -> dict[str, Thunk]:
    """Torch gets the cache head by head, as it likes it. Folding a group's heads into the rows is faster."""
    q, k, v = (to_torch(x).transpose(0, 1).contiguous()[None] for x in job.plain)
    _, heads, tokens, size = q.shape
    _, kv_heads, positions, _ = k.shape
    seen = torch.ones(tokens, positions, dtype=torch.bool).tril(positions - tokens)
    mask = None if tokens == 1 else seen
    folded_mask = None if tokens == 1 else seen.repeat(heads // kv_heads, 1)
    sdpa = torch.nn.functional.scaled_dot_product_attention

    def grouped() -> Tensor:
        return sdpa(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)

    def folded() -> Tensor:
        return sdpa(q.view(1, kv_heads, -1, size), k, v, folded_mask).reshape(q.shape[1:]).transpose(0, 1)

    return {"SDPA": grouped, "SDPA, folded": folded, "compiled": torch.compile(folded, dynamic=False)}

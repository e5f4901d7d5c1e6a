"""The operators' jobs as a torch user would write them, eager and under `torch.compile`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iron.bench.timing import Call
from iron.bench.workloads import Job
from iron.tensors import to_torch

_E4M3_MAX = 448.0


def set_num_threads(count: int) -> None:
    torch.set_num_threads(count)


def _both_ways(function: Callable[..., Any], *inputs: Any, name: str = "") -> dict[str, Call]:
    tensors = [value if isinstance(value, float) else to_torch(value) for value in inputs]
    compiled = torch.compile(function, dynamic=False, fullgraph=True)
    return {f"eager{name}": partial(function, *tensors), f"compiled{name}": partial(compiled, *tensors)}


def _grouped(x: Tensor, scales: Tensor) -> Tensor:
    return x.view(*scales.shape, -1)


def _stacked_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)


def _spread_nibbles(packed: Tensor) -> Tensor:
    """Without the strided stores of `stack`."""
    pairs = packed.to(torch.int16)
    return ((pairs | pairs << 4) & 0x0F0F).view(torch.uint8)


def dequant_i32(job: Job) -> dict[str, Call]:
    def run(acc: Tensor, scales: Tensor) -> Tensor:
        return (_grouped(acc, scales) * scales.float()[..., None]).bfloat16().flatten(1)

    return _both_ways(run, *job.plain)


def unpack_uint4(job: Job) -> dict[str, Call]:
    packed = job.plain[0].view("uint8")
    return _both_ways(_spread_nibbles, packed) | _both_ways(_stacked_nibbles, packed, name=", stack")


def dequant_int4(job: Job) -> dict[str, Call]:
    def scale(codes: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        steps = _grouped(codes, scales).view(torch.int8) - zeros.view(torch.int8)[..., None]
        return (steps * scales.float()[..., None]).bfloat16().flatten(1)

    def spread(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return scale(_spread_nibbles(packed), scales, zeros)

    def stacked(packed: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
        return scale(_stacked_nibbles(packed), scales, zeros)

    (weight,) = job.plain
    parts = weight.codes, weight.scales, weight.zeros
    return _both_ways(spread, *parts) | _both_ways(stacked, *parts, name=", stack")


def dequant_int8(job: Job) -> dict[str, Call]:
    (weight,) = job.plain
    return _both_ways(lambda codes, scales: (codes * scales).bfloat16(), weight.codes, weight.scales)


def quantize_mx(job: Job) -> dict[str, Call]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        blocks = x.view(len(x), -1, 32)
        exponents = blocks.abs().amax(-1, keepdim=True).float().view(torch.int32) >> 23
        scales = (exponents - 8).clamp(min=0)
        inverses = ((254 - scales) << 23).view(torch.float32).to(x.dtype)
        codes = (blocks * inverses).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
        return codes.flatten(1), scales.to(torch.uint8).flatten(1)

    return _both_ways(run, *job.plain)


def torchao_quantize_mx(job: Job) -> dict[str, Call]:
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        scales, codes = to_mx(x, torch.float8_e4m3fn, 32)
        return codes, scales.view(torch.uint8)

    return _both_ways(run, *job.plain)


def dequant_mx(job: Job) -> dict[str, Call]:
    def run(codes: Tensor, scales: Tensor) -> Tensor:
        factors = (scales.to(torch.int32) << 23).view(torch.float32).bfloat16()
        return (_grouped(codes, scales).bfloat16() * factors[..., None]).flatten(1)

    return _both_ways(run, *job.plain)


def to_e4m3(job: Job) -> dict[str, Call]:
    def run(x: Tensor, scale: float) -> Tensor:
        return (x * (1 / scale)).clamp(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)

    return _both_ways(run, *job.plain)


def from_e4m3(job: Job) -> dict[str, Call]:
    return _both_ways(lambda x, scale: x.bfloat16() * scale, *job.plain)


def quantize_i8(job: Job) -> dict[str, Call]:
    def run(x: Tensor) -> tuple[Tensor, Tensor]:
        scales = x.abs().amax(-1, keepdim=True).float() / 127
        return (x * (1 / scales)).round().to(torch.int8), scales

    return _both_ways(run, *job.plain)


def gemm_i8(job: Job) -> dict[str, Call]:
    a, b = map(to_torch, job.plain)
    return {"_int_mm": partial(torch._int_mm, a, b.T)}


def int4_matmul(job: Job) -> dict[str, Call]:
    x, weight = job.plain
    codes = _spread_nibbles(to_torch(weight.codes)).to(torch.int32)
    scales = to_torch(weight.scales).float()
    offsets = (8 - to_torch(weight.zeros).float()) * scales
    side = torch.stack((scales.T, offsets.T), -1).bfloat16().contiguous()
    packed = torch.ops.aten._convert_weight_to_int4pack_for_cpu(codes, 1)
    multiply = torch.ops.aten._weight_int4pack_mm_for_cpu
    return {"_weight_int4pack_mm_for_cpu": partial(multiply, to_torch(x), packed, weight.group_size, side)}

"""Synthetic checkpoints, packed with Python integers so that they share no code with the library.

Each `*_layer` returns `(tensors, dense)`: a layer's stored parts, and its exact float64 weights [N, K].
"""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from support.golden import DTYPES

_NAMES = {np.dtype(dtype): name for name, dtype in DTYPES.items()}


def pack_rows(fields, bits, word_bits=32):
    """Each row of unsigned fields as a little-endian bit stream in signed words."""
    size = -(-fields.shape[1] * bits // word_bits) * word_bits // 8
    rows = [sum(int(f) << (i * bits) for i, f in enumerate(row)).to_bytes(size, "little") for row in fields]
    return np.frombuffer(b"".join(rows), f"<i{word_bits // 8}").reshape(len(fields), -1).copy()


def _random_layer(n, k, bits, group_size, sym, act_order, seed, lowest_zero=0, scale_dtype=np.float16):
    rng = np.random.default_rng(seed)
    size = k if group_size == -1 else group_size
    shape = (n, -(-k // size))
    codes = rng.integers(0, 1 << bits, (n, k))
    zeros = np.full(shape, 1 << (bits - 1)) if sym else rng.integers(lowest_zero, 1 << bits, shape)
    scales = rng.normal(0, 0.01, shape).astype(scale_dtype)
    scales[0, 0] = 3 * 2.0**-24  # subnormal in fp16
    g_idx = np.arange(k, dtype=np.int32) // size
    if act_order:
        g_idx = rng.permutation(g_idx)
    dense = (codes - zeros[:, g_idx]) * scales.astype(np.float64)[:, g_idx]
    return codes, zeros, scales, g_idx, dense


def gptq_layer(
    n=32, k=64, *, bits=4, group_size=32, sym=False, v2=False, act_order=False, word_bits=32, seed=0
):
    lowest_zero = 0 if v2 else 1
    codes, zeros, scales, g_idx, dense = _random_layer(
        n, k, bits, group_size, sym, act_order, seed, lowest_zero
    )
    tensors = {
        "qweight": pack_rows(codes, bits, word_bits).T,
        "qzeros": pack_rows(zeros.T - lowest_zero, bits, word_bits),
        "scales": scales.T,
        "g_idx": g_idx,
    }
    return tensors, dense


def awq_layer(n=32, k=64, *, group_size=32, seed=0):
    codes, zeros, scales, _, dense = _random_layer(n, k, 4, group_size, False, False, seed)

    def pack(fields):
        eights = np.pad(fields.T, [(0, 0), (0, -n % 8)]).reshape(fields.shape[1], -1, 8)
        return pack_rows(eights[..., [0, 2, 4, 6, 1, 3, 5, 7]].reshape(len(eights), -1), 4)

    return {"qweight": pack(codes), "qzeros": pack(zeros), "scales": scales.T}, dense


def packed_layer(n=32, k=64, *, bits=4, group_size=32, sym=True, act_order=False, seed=0):
    """compressed-tensors' pack-quantized."""
    codes, zeros, scales, g_idx, dense = _random_layer(
        n, k, bits, group_size, sym, act_order, seed, scale_dtype=ml_dtypes.bfloat16
    )
    tensors = {
        "weight_packed": pack_rows(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.array([n, k]),
    }
    if not sym:
        tensors["weight_zero_point"] = pack_rows(zeros.T, bits).T
    if act_order:
        tensors["weight_g_idx"] = g_idx
    return tensors, dense


def fp8_layer(n=32, k=64, *, block=(16, 16), scale_name="weight_scale_inv", seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.normal(0, 50, (n, k)).astype(ml_dtypes.float8_e4m3fn)
    scales = rng.uniform(0.001, 0.01, (-(-n // block[0]), -(-k // block[1]))).astype(np.float32)
    dense = codes.astype(np.float64) * np.kron(scales.astype(np.float64), np.ones(block))[:n, :k]
    return {"weight": codes, scale_name: scales}, dense


def gptq_settings(**changes):
    return {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False} | changes


def awq_settings(**changes):
    return {
        "quant_method": "awq",
        "bits": 4,
        "group_size": 32,
        "version": "gemm",
        "zero_point": True,
    } | changes


def compressed_group(targets=("Linear",), **weights):
    args = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 32} | weights
    return {"targets": list(targets), "weights": args}


def compressed_settings(*groups, **changes):
    named = {f"group_{index}": group for index, group in enumerate(groups or [compressed_group()])}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": named,
    } | changes


def write_safetensors(path, tensors):
    header, data = {}, b""
    for name, array in tensors.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": list(array.shape), "data_offsets": offsets}
        data += array.tobytes()
    write_raw(path, header, data)


def write_raw(path, header, data):
    text = json.dumps(header).encode()
    Path(path).write_bytes(len(text).to_bytes(8, "little") + text + data)


def read_raw(path):
    """`(header, data)` of a safetensors file."""
    raw = Path(path).read_bytes()
    start = 8 + int.from_bytes(raw[:8], "little")
    return json.loads(raw[8:start]), raw[start:]


def write_checkpoint(folder, layers, settings, *, shards=1, config=None):
    """`layers` maps names to their parts. Shards take tensors in turn, so that every layer is split."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    config = (config or {"model_type": "llama"}) | ({"quantization_config": settings} if settings else {})
    (folder / "config.json").write_text(json.dumps(config))
    tensors = {f"{layer}.{part}": array for layer, parts in layers.items() for part, array in parts.items()}
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors)
        return folder
    files = [f"model-{index + 1:05}-of-{shards:05}.safetensors" for index in range(shards)]
    weight_map = {name: files[index % shards] for index, name in enumerate(tensors)}
    for file in files:
        write_safetensors(
            folder / file, {name: tensors[name] for name in tensors if weight_map[name] == file}
        )
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder

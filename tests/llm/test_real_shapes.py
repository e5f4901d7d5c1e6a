"""The programs of published models, on zeros. Layers and vocabularies are cut, as images ignore them."""

import subprocess

import numpy as np
import pytest

from iron.backends.npu import build
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.toolchain import find_mlir_aie
from iron.dataflow import encode, to_mlir
from iron.formats import SCHEME_TABLE, BlockWeight
from iron.llm.config import FAMILIES, Config
from iron.llm.decoder import Decoder
from iron.llm.model import Model
from iron.llm.packing import Packer
from iron.llm.rope import Rope
from iron.llm.weights import LayerWeights, LinearWeights

MLIR_AIE = find_mlir_aie()
# The family; hidden size, MLP width, heads, KV heads and head size; and the types of a Q4_K_M file.
MODELS = {
    "Llama 3.2 1B": ("llama", 2048, 8192, 32, 8, 64, ("q4_k", "q6_k")),
    "Llama 3.1 8B": ("llama", 4096, 14336, 32, 8, 128, ("q4_k", "q6_k")),
    "Qwen2.5 0.5B": ("qwen2", 896, 4864, 14, 2, 64, ("q5_0", "q8_0", "q4_k", "q6_k")),
    "Qwen3 4B": ("qwen3", 2560, 9728, 32, 8, 128, ("q4_k", "q6_k")),
    "Gemma 3 1B": ("gemma3", 1152, 6912, 4, 1, 256, ("q5_0", "q8_0", "q4_k", "q6_k")),
}


def zeros(scheme, n, k):
    block = SCHEME_TABLE[scheme].block
    return BlockWeight(scheme, np.zeros((n, k // block.values * block.nbytes), np.uint8))


def shaped(name, target, kv="bf16"):
    family, hidden, width, heads, kv_heads, size, types = MODELS[name]
    row, place = FAMILIES[family], {"backend": "cpu", "target": target}
    windows = (512, None) if family == "gemma3" else (None, None)
    ropes = tuple(Rope((float(bool(window)),) * (size // 2)) for window in windows)
    sizes = (1024, hidden, width, 2, heads, kv_heads, size, 1e-6, row.activation, frozenset(row.biases))
    config = Config(family, *sizes, row.qk_norm, row.sandwich_norms, 1, 0.1, True, 8192, windows, ropes)
    packer, blocks, norm = Packer(None, 32, False, **place), [], np.ones(hidden, np.float32)
    for layer in range(2):

        def linear(part, n, k, layer=layer):
            scheme = types[-2 + layer] if part == "down" else types[layer * (part == "v")]
            return LinearWeights(zeros(scheme, n, k), np.zeros(n, np.float32) if part in row.biases else None)

        q, k, v = (
            linear(p, n * size, hidden) for p, n in zip("qkv", (heads, kv_heads, kv_heads), strict=True)
        )
        mlp = linear("gate", width, hidden), linear("up", width, hidden), linear("down", hidden, width)
        more = [norm[:size] if row.qk_norm else None] * 2 + [norm if row.sandwich_norms else None] * 2
        blocks.append(
            packer.block(LayerWeights(norm, q, k, v, linear("o", hidden, heads * size), norm, *mlp, *more))
        )
    head = packer.head(LinearWeights(zeros(types[1], 1024, hidden), None), None)
    decoder = Decoder(config, blocks, norm, head, kv, **place)
    return Model(None, decoder, lambda ids: np.zeros((len(ids), hidden), np.float32), 8192)


@pytest.mark.first(1)
@pytest.mark.parametrize("name", sorted(MODELS, key=lambda name: MODELS[name][1]))
def test_a_token_is_one_dispatch_and_no_prompt_needs_the_host(name, target):
    model = shaped(name, target)
    cost = model.cost(position=5000)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    images = {design.image for design in model.designs()}
    for tokens in (5, 300):
        assert model.cost(tokens, position=100).host_steps == 0
        for program, inputs, _ in model.new_state().passes([0] * tokens, 5000):
            assert {design.image for design in program.designs(*inputs)} <= images


@pytest.mark.skipif(isinstance(MLIR_AIE, Obstacle), reason="needs mlir-aie's aiecc")
@pytest.mark.parametrize("name", MODELS)
def test_aiecc_accepts_the_images_and_encodes_as_we_do(name, target, tmp_path):
    calls = shaped(name, target).new_state().passes([0] * 33, 100)
    for design in {d.image: d for program, inputs, _ in calls for d in program.designs(*inputs)}.values():
        (tmp_path / "design.mlir").write_text(to_mlir(design))
        command = build.aiecc_command(MLIR_AIE.root, tmp_path, build.INSTRUCTION_FLAGS)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, f"{design.image.name}: {done.stderr[-2000:]}"
        assert (tmp_path / build.INSTRUCTIONS).read_bytes() == encode(design)

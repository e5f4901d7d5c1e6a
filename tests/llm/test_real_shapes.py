"""The programs of published models, on zeros. Layers and vocabularies are cut, as images ignore them."""

import subprocess

import pytest
from support import newer_shapes, real_shapes
from support.real_shapes import MODELS

import iron.llm
from iron.backends.npu import build
from iron.backends.npu.hardware import Obstacle
from iron.backends.npu.toolchain import find_mlir_aie
from iron.dataflow import encode, to_mlir

MLIR_AIE = find_mlir_aie()


def shaped(name, target, folder):
    return iron.llm.load(real_shapes.shaped(name, folder / "model.gguf"), backend="cpu", target=target)


@pytest.mark.first(1)
@pytest.mark.parametrize("name", sorted(MODELS, key=lambda name: MODELS[name][1]))
@pytest.mark.spread(2)
def test_a_token_is_one_dispatch_and_no_prompt_needs_the_host(name, target, tmp_path):
    model = shaped(name, target, tmp_path)
    cost = model.cost(position=5000)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    images = {design.image for design in model.designs()}
    for tokens in (5, 300):
        assert model.cost(tokens, position=100).host_steps == 0
        for program, inputs, *_ in model.new_state().passes([0] * tokens, 5000):
            assert {design.image for design in program.designs(*inputs)} <= images


@pytest.mark.skipif(isinstance(MLIR_AIE, Obstacle), reason="needs mlir-aie's aiecc")
@pytest.mark.parametrize("name", MODELS)
def test_aiecc_accepts_the_images_and_encodes_as_we_do(name, target, tmp_path):
    calls = shaped(name, target, tmp_path).new_state().passes([0] * 33, 100, "prompt")
    for design in {d.image: d for program, inputs, *_ in calls for d in program.designs(*inputs)}.values():
        (tmp_path / "design.mlir").write_text(to_mlir(design))
        command = build.aiecc_command(MLIR_AIE.root, tmp_path, build.INSTRUCTION_FLAGS)
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, f"{design.image.name}: {done.stderr[-2000:]}"
        assert (tmp_path / build.INSTRUCTIONS).read_bytes() == encode(design)


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("name", "layers", "dispatches"),
    [
        ("Qwen3.5-0.8B", 4, 1),
        ("LFM2-1.2B", 3, 1),
        ("Gemma 4 E4B", 30, 1),
        ("Qwen3-30B-A3B", 2, 3),
        ("gpt-oss-20b", 2, 3),
    ],
)
def test_the_newer_families_decode_on_one_image_of_npu2(name, layers, dispatches, tmp_path):
    model = iron.llm.outline(newer_shapes.shaped(name, tmp_path / "model.gguf", layers), target="npu2")
    cost = model.cost(position=1024)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (dispatches, 0, 0)
    # A second unit of matmuls would get a column or two, and be ten times slower.
    assert cost.seconds < 2 * cost.dram_bytes / 55e9

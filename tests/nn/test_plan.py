import subprocess
import sys

import pytest
import torch
from support import golden
from support.registry import trial_designs

import iron.nn
from iron.errors import CheckpointError
from iron.nn.plan import model_designs


def images_run(model, dispatches):
    """What the NPU would be given for the calls that decoding and two prompts make."""
    for length in (1, 2, 5, 130):
        model(torch.ones(1, length, dtype=torch.long))
    designs = set()
    for op, x, packed in dispatches:
        npu = type(op)(backend="npu", target="npu1")
        designs.update(npu.designs(x, packed), trial_designs(npu, x, packed))
    return images(designs)


def images(designs):
    return {design.image for design in designs}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("awq-4bit-g32", {}),
        ("ct-w4a16-g64-actorder", {"dtype": "f32"}),
        ("ct-w8a8-dynamic", {"activations": "int8"}),
    ],
)
def test_a_quantized_checkpoint(name, options, dispatches):
    planned = model_designs(golden.checkpoint(name), "npu1", **options)
    assert len(planned) == len(set(planned))
    model = iron.nn.load_model(golden.checkpoint(name), target="npu1", **options)
    assert images(planned) == images_run(model, dispatches)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2"])
def test_a_dense_checkpoint(kind, tiny, tmp_path, dispatches):
    tiny(kind).save_pretrained(tmp_path)
    model = iron.nn.load_model(tmp_path, target="npu1", quantize="int4")
    assert images(model_designs(tmp_path, "npu1", quantize="int4")) == images_run(model, dispatches)
    with pytest.raises(CheckpointError, match="no quantized layer"):
        model_designs(tmp_path, "npu1")


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["transformers"] = None
import iron.nn.plan
assert iron.nn.plan.model_designs(sys.argv[1], "npu2")
for name in iron.nn.__all__:
    try:
        getattr(iron.nn, name)
    except iron.errors.MissingDependencyError as error:
        print(error)
"""


def test_without_torch_only_planning_works():
    command = [sys.executable, "-c", WITHOUT_TORCH, golden.checkpoint("awq-4bit-g32")]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert output.count('pip install ".[torch]"') == 3

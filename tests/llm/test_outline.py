"""Costs without weights equal those of the loaded model."""

import shutil
import subprocess
import sys

import pytest
from support import decoders, golden, real_shapes
from support.fake_hub import hub  # noqa: F401

import iron.llm
from iron.checkpoints import sparse
from iron.errors import CheckpointError


def figures(model):
    costs = [model.cost(tokens, 7) for tokens in (1, 17)]
    counts = [(cost.dispatches, cost.image_switches, cost.host_steps, cost.dram_bytes) for cost in costs]
    return counts, model.nbytes, model.cache_nbytes(24), model.weights, model.config


@pytest.mark.first(1)
@pytest.mark.parametrize("options", [{}, {"head": "int4", "kv": "fp8", "target": "npu1"}])
@pytest.mark.parametrize("name", ["phi3-q5_1", "qwen2-q4_k_m-fallback"])
def test_of_a_gguf_file(name, options):
    path = decoders.locate(name)
    assert figures(iron.llm.outline(path, **options)) == figures(iron.llm.load(path, **options))


@pytest.mark.extensive
@pytest.mark.parametrize("name", [name for name in golden.CHECKPOINTS if name != "ct-w4a16-g64-actorder"])
def test_of_a_quantized_folder(name):
    """The folder that is left out gives q, k and v unrelated orders, which calibration never does."""
    path = golden.checkpoint(name)
    sketch, model = iron.llm.outline(path), iron.llm.load(path)
    assert (sketch.nbytes, sketch.weights) == (model.nbytes, model.weights)


def test_of_a_config_alone(tmp_path):
    folder, _ = decoders.random_model("qwen2", tmp_path, ["torch_dtype"], dtype="float32")
    model = iron.llm.load(folder, quantize="int4")
    (folder / "model.safetensors").unlink()
    for source in (folder, folder / "config.json"):
        sketch = iron.llm.outline(source, quantize="int4")
        assert (sketch.nbytes, sketch.cost().dram_bytes) == (model.nbytes, model.cost().dram_bytes)
    assert not hasattr(sketch, "generate") and not hasattr(sketch, "logits")
    shutil.copyfile(golden.checkpoint("ct-w8a16") / "config.json", folder / "config.json")
    with pytest.raises(CheckpointError, match="only its safetensors say"):
        iron.llm.outline(folder)


@pytest.mark.parametrize("is_gguf", [True, False])
def test_of_a_model_on_the_hub_takes_only_headers(hub, is_gguf, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sparse, "_FIRST_BYTES", 512)
    monkeypatch.setattr(sparse, "_SETTING_BYTES", 256)
    if is_gguf:
        path = decoders.locate("llama-iq4_xs")  # RoPE's factors are one of its tensors.
        hub.files["M-Q4_K_M.gguf"] = path.read_bytes()
    else:
        hub.add(path := golden.checkpoint("ct-w8a16"))  # Its shapes are tensors.
        del hub.files["expected.safetensors"]
    remote, local = iron.llm.outline("owner/M"), iron.llm.outline(path)
    assert (remote.nbytes, remote.config) == (local.nbytes, local.config)
    assert not [name for name in hub.sent if name.endswith((".gguf", ".safetensors"))]
    assert 0 < hub.sent_in_ranges < max(map(len, hub.files.values())) / 10


@pytest.mark.extensive
def test_a_large_model_takes_little_memory(tmp_path):
    path = real_shapes.shaped("Llama 3.1 8B", tmp_path / "m.gguf", layers=32, vocabulary=128256)
    code = f"""if True:
        import iron.llm
        model = iron.llm.outline({str(path)!r})
        assert model.cost(position=1024).dram_bytes > model.nbytes > 4e9
        print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
    """
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert int(done.stdout) < 400_000

"""Editing a saved model, and judging the result by transformers' own."""

import json
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

TOKENS = torch.tensor([[5, 17, 60, 3, 41, 9]])
W8A16 = {"num_bits": 8, "type": "int", "symmetric": True, "strategy": "channel"}
COMPRESSED = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": W8A16}},
}


def edit(folder, tensors=lambda tensors: None, **config):
    stored = load_file(folder / "model.safetensors")
    stored = {name: tensor.clone() for name, tensor in stored.items()}
    tensors(stored)
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


def compress(folder, chosen, flip=lambda name: False, kind=transformers.AutoModelForCausalLM):
    """Stores the chosen weights as int8. Returns transformers' own model of their new values."""
    codes = {}

    def round_weights(tensors):
        for name in [name for name in tensors if tensors[name].ndim == 2 and chosen(name)]:
            turn = torch.t if flip(name) else torch.clone
            scales = turn(tensors[name]).abs().amax(1, keepdim=True) / 127
            steps = (turn(tensors[name]) / scales).round().contiguous()
            codes.update({name: steps.to(torch.int8), f"{name}_scale": scales})
            tensors[name] = turn(steps * scales).contiguous()

    judge = kind.from_pretrained(shutil.copytree(edit(folder, round_weights), folder / "dense"))
    edit(folder, lambda tensors: tensors.update(codes), quantization_config=COMPRESSED)
    return judge


def assert_same_logits(model, judge):
    """Within 2% of the largest logit: the kernels round their inputs to bf16."""
    expected = judge(TOKENS).logits
    assert (model(TOKENS).logits - expected).abs().max() < 0.02 * expected.abs().max()


def drop(part):
    return lambda tensors: [tensors.pop(name) for name in list(tensors) if part in name]

"""What the rounding of activations costs: KL from the same quantized weights in float32, on transformers.

`cpu` multiplies in int8 groups, and `sim` for npu2 in the chip's block floats. MODEL is a dense one.
"""

import click
import torch
from perplexity import encode, reference_text
from transformers import AutoModelForCausalLM

import iron.llm

_GROUP = 32


@click.command(help=__doc__)
@click.argument("model")
@click.option("--tokens", default=256, show_default=True)
@click.option("--quantize", default="int4", show_default=True)
def main(model: str, tokens: int, quantize: str) -> None:
    ids = encode(iron.load_weights(model), reference_text())[:tokens]
    exact = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    for layer in exact.model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            weight = iron.QuantizedWeight.quantize(layer.weight.numpy(), quantize, _GROUP)
            layer.weight.copy_(torch.from_numpy(weight.dequantize("f32")))
    expected = exact(torch.tensor([ids])).logits[0].log_softmax(-1)
    for backend in ("cpu", "sim"):
        ours = iron.llm.load(model, quantize, "bf16", backend=backend, target="npu2", group_size=_GROUP)
        actual = torch.from_numpy(ours.logits(ids)).log_softmax(-1)
        click.echo(f"{backend}: KL {(expected.exp() * (expected - actual)).sum(-1).mean():.4f}")


if __name__ == "__main__":
    main()

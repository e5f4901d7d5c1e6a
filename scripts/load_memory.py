"""Peak memory of loading a quantized checkpoint, against its size on disk.

With no FOLDER, it writes a random Llama in GPTQ's 4-bit layout to a temporary folder. A fresh process imports
torch, transformers and iron, loads the model and runs one token. Figures are its peak resident size, less its
size after those imports. They include the modules that transformers imports on first use.
"""

import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import click
import numpy as np
import torch
import transformers
from safetensors.numpy import save_file

import iron.nn
from iron.linux import process_bytes

HIDDEN, INTERMEDIATE, KEY_VALUE, VOCABULARY = 2048, 8192, 512, 32000
SHAPES = {
    "self_attn.q_proj": (HIDDEN, HIDDEN),
    "self_attn.k_proj": (KEY_VALUE, HIDDEN),
    "self_attn.v_proj": (KEY_VALUE, HIDDEN),
    "self_attn.o_proj": (HIDDEN, HIDDEN),
    "mlp.gate_proj": (INTERMEDIATE, HIDDEN),
    "mlp.up_proj": (INTERMEDIATE, HIDDEN),
    "mlp.down_proj": (HIDDEN, INTERMEDIATE),
}


def write_checkpoint(folder: Path, layers: int, group_size: int) -> None:
    random, ones = np.random.default_rng(0), np.ones(HIDDEN, np.float16)
    embedding = random.standard_normal((VOCABULARY, HIDDEN), np.float32).astype(np.float16) / 50
    tensors = {"model.embed_tokens.weight": embedding, "model.norm.weight": ones}
    for index in range(layers):
        prefix = f"model.layers.{index}"
        tensors[f"{prefix}.input_layernorm.weight"] = ones
        tensors[f"{prefix}.post_attention_layernorm.weight"] = ones
        for name, (n, k) in SHAPES.items():
            tensors[f"{prefix}.{name}.qweight"] = random.integers(-(2**31), 2**31, (k // 8, n), np.int32)
            tensors[f"{prefix}.{name}.qzeros"] = np.full((k // group_size, n // 8), 0x77777777, np.int32)
            tensors[f"{prefix}.{name}.scales"] = np.full((k // group_size, n), 0.002, np.float16)
    save_file(tensors, folder / "model.safetensors")
    transformers.LlamaConfig(
        hidden_size=HIDDEN,
        intermediate_size=INTERMEDIATE,
        num_hidden_layers=layers,
        num_attention_heads=HIDDEN // 64,
        num_key_value_heads=KEY_VALUE // 64,
        vocab_size=VOCABULARY,
        tie_word_embeddings=True,
        dtype="float16",
        quantization_config={"quant_method": "gptq", "bits": 4, "group_size": group_size, "sym": True},
    ).save_pretrained(folder)


def measure(folder: Path, backend: str | None) -> dict[str, int]:
    imports = process_bytes("VmRSS")
    model = iron.nn.load_model(folder, backend)
    loaded = process_bytes("VmHWM")
    with torch.inference_mode():
        model(torch.tensor([[1]]))
    return {
        "peak while loading": loaded - imports,
        "peak with one token run": process_bytes("VmHWM") - imports,
    }


@click.command(help=__doc__)
@click.argument("folder", required=False, type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--layers", type=click.IntRange(min=1), default=12, show_default=True, help="Of the random model."
)
@click.option("--group-size", type=click.Choice(["32", "64", "128"]), default="128", show_default=True)
@click.option("--backend")
def main(folder: Path | None, layers: int, group_size: str, backend: str | None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if folder is None:
            folder = Path(scratch)
            write_checkpoint(folder, layers, int(group_size))
        size = sum(file.stat().st_size for file in folder.glob("*.safetensors"))
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            peaks = fresh.submit(measure, folder, backend).result()
    click.echo(f"on disk: {size / 1e6:.0f} MB")
    for label, peak in peaks.items():
        click.echo(f"{label}: {peak / 1e6:.0f} MB, {peak / size:.2f} times that")


if __name__ == "__main__":
    main()

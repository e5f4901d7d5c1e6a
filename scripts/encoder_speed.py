"""Time an encoder on `cpu` beside torch in f32 and ONNX Runtime, on real sentences.

They come from the Python language reference (PSF licence), as the standard library ships it for `help()`.
ONNX Runtime is timed if it is installed. Each peer gets batches of 32, sorted by length, as
sentence-transformers makes them. The times include tokenizing and pooling.
"""

import argparse
import importlib.util
import re
import time
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download

import iron.llm
from iron.backends.host import set_num_threads

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
TOPICS = ("objects", "execmodel", "import", "exceptions", "function", "class")
Embedder = Callable[[list[str]], np.ndarray]


def pooled(states: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embedder:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)

    def embed(texts: list[str]) -> np.ndarray:
        order = sorted(range(len(texts)), key=lambda index: -len(texts[index]))
        vectors = np.empty((len(texts), 384), np.float32)
        for first in range(0, len(texts), 32):
            chosen = order[first : first + 32]
            settings: dict[str, Any] = {"padding": True, "truncation": True, "max_length": 256}
            batch = dict(tokenizer([texts[index] for index in chosen], return_tensors="np", **settings))
            vectors[chosen] = np.einsum("bt,btd->bd", batch["attention_mask"].astype("f"), states(batch))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def contestants(threads: int) -> dict[str, Embedder]:
    torch.set_num_threads(threads)
    set_num_threads(threads)
    model = transformers.AutoModel.from_pretrained(MODEL, dtype=torch.float32)

    @torch.inference_mode()
    def in_torch(batch: dict[str, np.ndarray]) -> np.ndarray:
        return model(**{name: torch.from_numpy(each) for name, each in batch.items()})[0].numpy()

    found = {"torch, f32": pooled(in_torch)}
    if importlib.util.find_spec("onnxruntime"):
        onnxruntime = importlib.import_module("onnxruntime")
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"), options)
        found["ONNX Runtime, f32"] = pooled(lambda batch: session.run(None, batch)[0])
    for quantize in (None, "bf16"):
        found[f"iron, {quantize or 'int8'}"] = iron.llm.load_encoder(MODEL, quantize, "cpu").embed
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--sentences", type=int, default=256)
    arguments = parser.parse_args()
    words = " ".join(" ".join(topics[name] for name in TOPICS).split())
    texts = [each for each in re.split(r"(?<=[.?!]) ", words) if len(each) > 20][: arguments.sentences]
    # With one thread, the processor's time is the same figure, and other programs disturb it less.
    clock = time.process_time if arguments.threads == 1 else time.perf_counter
    embedders = contestants(arguments.threads)
    vectors = {name: embed(texts) for name, embed in embedders.items()}
    seconds = dict.fromkeys(embedders, float("inf"))
    for _ in range(3):
        for name, embed in embedders.items():
            start = clock()
            embed(texts)
            seconds[name] = min(seconds[name], clock() - start)
    for name, own in seconds.items():
        cosine = (vectors[name] * vectors["torch, f32"]).sum(axis=1).min()
        speed = f"{len(texts) / own:7.1f} sentences/s, {seconds['torch, f32'] / own:.2f} times torch"
        print(f"{name:18} {speed}; least cosine {cosine:.5f}")


if __name__ == "__main__":
    main()

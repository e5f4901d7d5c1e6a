"""Tiny models of each family that iron.llm runs. See tests/data/README.md."""

import functools
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
from support import golden

FAMILIES = ["llama", "mistral", "qwen2", "qwen3", "gemma3", "phi3"]
GGUFS = ["llama-iq4_xs", "gemma3-iq4_nl", "phi3-q5_1", "qwen2-q4_k_m-fallback"]
NEWER = Path(__file__).parents[1] / "data" / "families"
NEWER_GGUFS = sorted(NEWER.glob("*.gguf"))
NEWER_CONFIGS = sorted(path.parent for path in NEWER.glob("*/config.json"))
FULL_SET = Path(__file__).parents[3] / "shared" / "golden"  # more files, laid out alike, with all weights


@functools.cache
def root():
    folder = golden.root() / "decoders"
    with tarfile.open(golden.ARCHIVE.with_name("decoders.tar.xz")) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(folder)
    return folder


def full_set():
    """Parameters for an extensive test: the newer families, and all other models if they are here."""
    firsts = [
        path for path in FULL_SET.glob("gguf/*.gguf") if "-of-" not in path.name or "01-of" in path.name
    ]
    newer = {path.name: path for path in (*NEWER_GGUFS, *FULL_SET.glob("families/gguf/*.gguf"))}
    paths = sorted(
        [*firsts, *FULL_SET.glob("models/*"), *FULL_SET.glob("families/models/*"), *newer.values()]
    )
    return [pytest.param(path, id=path.name, marks=pytest.mark.extensive) for path in paths]


def locate(model):
    """The path of one of GGUFS, of FAMILIES (a folder with no weights), or of `full_set`."""
    if isinstance(model, Path):
        return model
    return root() / (f"models/{model}" if model in FAMILIES else f"gguf/{model}.gguf")


def _beside(model, name):
    path = locate(model)
    return path / name if path.is_dir() else path.with_name(f"{path.stem.split('-00001-of')[0]}.{name}")


def expected(model):
    """`input_ids`, and the last rows of `logits`."""
    return golden.read_safetensors(_beside(model, "expected.safetensors"))[0]


def assert_close(logits, expected):
    assert logits.dtype == np.float32 and logits.shape == expected.shape
    assert np.abs(logits - expected).max() < 0.6
    assert np.linalg.norm(logits - expected) < 0.045 * np.linalg.norm(expected)


def assert_follows(model, ids, expected):
    """For a prompt at once, token by token, and for a prompt and then its last token."""
    state, rows = model.new_state(), len(expected)
    assert_close(model.logits(ids)[-rows:], expected)
    assert_close(np.array([state.feed([token]) for token in ids])[-rows:], expected)
    state.truncate(0)
    assert_close(
        np.array([state.feed(ids[:-2]), state.feed(ids[-2:-1]), state.feed(ids[-1:])]), expected[-3:]
    )


def judged(model, ids):
    """The logits of a model of transformers."""
    import torch

    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


def tokens(model):
    return json.loads(_beside(model, "tokens.json").read_bytes())


def edit(path, drop=(), **values):
    old = json.loads(path.read_bytes()) if path.exists() else {}
    path.write_text(json.dumps({key: value for key, value in (old | values).items() if key not in drop}))


def text_folder(family, parent):
    """A copy of a family's folder that opens as a checkpoint, though it has no decoder's weights."""
    from safetensors.numpy import save_file

    folder = shutil.copytree(locate(family), parent / family)
    save_file({"nothing": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return folder


def random_model(family, parent, drop=(), **changes):
    """A family's folder with a changed config.json and random weights, and transformers' model of it."""
    import torch
    import transformers
    from safetensors.torch import save_file

    folder = shutil.copytree(locate(family), parent / locate(family).name)
    edit(folder / "config.json", drop, **changes)
    config = transformers.AutoConfig.from_pretrained(folder)
    is_wrapped = hasattr(config, "text_config")
    kind = transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM
    model = kind.from_config(config, dtype=torch.float32).eval()
    generator = torch.Generator().manual_seed(0)
    has_offset = config.model_type.startswith(("gemma3", "qwen3_5"))  # Their norms add 1 to the weight.
    buffers = {name: each for name, each in model.named_buffers() if name.endswith(("scalar", "expert_bias"))}
    tensors = dict(model.named_parameters()) | buffers
    for name, parameter in tensors.items():
        spread = parameter.shape[-1] ** -0.5 if parameter.ndim >= 2 else 0.3
        spread *= 0.7 if "qkv" in name else 1  # LongRoPE sharpens attention, which magnifies all rounding
        is_factor = ("norm" in name and (not has_offset or "linear_attn" in name)) or "scal" in name
        parameter.data.normal_(float(is_factor), spread, generator=generator)
        if config.model_type.startswith("gemma4") and "k_norm" in name:
            parameter.data *= len(parameter) ** -0.5  # Its scores have no scale but this weight.
    save_file({name: each.data for name, each in tensors.items()}, folder / "model.safetensors")
    return folder, model


def rewrite_gguf(model, path, metadata=(), tensors=()):
    """A copy of a GGUF file with these keys and tensors changed; None removes one."""
    import gguf

    reader = gguf.GGUFReader(locate(model))
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    values |= dict(metadata)
    writer = gguf.GGUFWriter(path, values.pop("general.architecture"))
    for key, value in values.items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        if tensor.name not in tensors:
            writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    for name, tensor in dict(tensors).items():
        if tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

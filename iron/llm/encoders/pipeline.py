"""What a sentence-transformers folder does around its transformer, such as prompts and pooling."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from iron.checkpoints import Checkpoint, side_files
from iron.checkpoints.files import blaming, brief, parse_json, read_bytes, read_object
from iron.checkpoints.settings import Settings
from iron.errors import CheckpointError, UnsupportedSettingError
from iron.llm.config import refuse_unread, size, unsupported, watched


def _weighted_mean(rows: np.ndarray, first: int) -> np.ndarray:
    return np.average(rows, axis=0, weights=np.arange(1, len(rows) + 1) + first)


# Each has its flag in older folders, and takes a text's rows from position `first` on.
# The results of several flags join in this order.
_POOLINGS: dict[str, tuple[str, Callable[[np.ndarray, int], np.ndarray]]] = {
    "cls": ("cls_token", lambda rows, first: rows[0]),
    "max": ("max_tokens", lambda rows, first: rows.max(axis=0)),
    "mean": ("mean_tokens", lambda rows, first: rows.mean(axis=0)),
    "mean_sqrt_len_tokens": ("mean_sqrt_len_tokens", lambda rows, first: rows.sum(axis=0) / len(rows) ** 0.5),
    "weightedmean": ("weightedmean_tokens", _weighted_mean),
    "lasttoken": ("lasttoken", lambda rows, first: rows[-1]),
}
_ON_THE_EMBEDDING = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")


class Pooling(NamedTuple):
    modes: tuple[str, ...]
    includes_prompt: bool = True

    def __call__(self, states: np.ndarray, prompt_tokens: int) -> np.ndarray:
        first = 0 if self.includes_prompt else min(prompt_tokens, len(states) - 1)
        return np.concatenate([_POOLINGS[mode][1](states[first:], first) for mode in self.modes])


class DenseStep(NamedTuple):
    folder: Path
    inputs: int
    outputs: int
    has_bias: bool
    has_tanh: bool


class NormalizeStep:
    """This scales each embedding to length 1."""


class Pipeline(NamedTuple):
    max_tokens: int  # This counts the prompt, and the tokens that the tokenizer adds.
    lowercases: bool
    cuts_start: bool  # A text that is too long loses its start, rather than its end.
    prompts: dict[str, str]
    default_prompt: str | None  # This is a name.
    pooling: Pooling
    steps: list[DenseStep | NormalizeStep]
    dimensions: int  # The model may keep only the first values of its result.


def read_pipeline(checkpoint: Checkpoint, hidden: int, context: int) -> Pipeline:
    """Read the folder of a transformer with so many values for a token, and so many positions."""
    tokenizer = side_files.side_file(checkpoint, "tokenizer_config.json")
    transformer = _transformer_settings(checkpoint)
    # transformers writes 1e30 for a tokenizer that has no limit.
    usual = int(min(tokenizer.number("model_max_length", context), context))
    max_tokens = min(size(transformer, "max_seq_length", usual), context)
    lowercases = transformer.flag("do_lower_case", False)
    neutral = {"transformer_task": "feature-extraction", "module_output_name": "token_embeddings"}
    empty: dict[str, object] = {
        key: {} for key in ("processing_kwargs", "model_args", "tokenizer_args", "config_args")
    }
    refuse_unread(transformer, "unpad_inputs", neutral | empty)

    model = side_files.side_file(checkpoint, "config_sentence_transformers.json")
    model.choice("model_type", ["sentencetransformer"], "sentencetransformer")
    prompts = {"query": "", "document": ""} | {
        name: text or "" for name, text in model.section("prompts").values.items()
    }
    if not all(isinstance(text, str) for text in prompts.values()):
        model.refuse(f"prompts must map names to texts, but is {brief(model.get('prompts'))}")
    if (default := model.get("default_prompt_name")) not in (None, *prompts):
        model.refuse(f"default_prompt_name is {brief(default)}, which is none of its prompts")

    pooling, steps = _read_modules(checkpoint)
    width = hidden * len(pooling.modes)
    for step in steps:
        if isinstance(step, DenseStep):
            if step.inputs != width:
                raise CheckpointError(f"{step.folder}: it takes {step.inputs} values, but is given {width}")
            width = step.outputs
    cuts_start = tokenizer.choice("truncation_side", ("right", "left"), "right") == "left"
    dimensions = min(size(model, "truncate_dim", width), width)
    return Pipeline(max_tokens, lowercases, cuts_start, prompts, default, pooling, steps, dimensions)


def _transformer_settings(checkpoint: Checkpoint) -> Settings:
    """Old folders name this file after the family."""
    names = [f"sentence_{family}_config.json" for family in ("bert", "roberta", "camembert", "xlm-roberta")]
    name = next((name for name in names if os.path.lexists(checkpoint.folder / name)), names[0])
    stored = side_files.side_file(checkpoint, name)
    settings = watched(stored.values, stored.file)
    if others := set(settings.section("modality_config").values) - {"text"}:
        unsupported(settings, "one of modality_config", min(others))
    return settings


def _read_modules(checkpoint: Checkpoint) -> tuple[Pooling, list[DenseStep | NormalizeStep]]:
    file = checkpoint.folder / "modules.json"
    if not os.path.lexists(file):  # This is how sentence-transformers pools a plain model.
        architectures = side_files.model_settings(checkpoint).strings("architectures")
        is_causal = any(name.endswith("ForCausalLM") for name in architectures[:1])
        return Pooling(("lasttoken" if is_causal else "mean",)), []
    with blaming(file):
        listed = parse_json(read_bytes(file), "the file")
    if not isinstance(listed, list) or not all(isinstance(entry, dict) for entry in listed):
        raise CheckpointError(f"{file}: it must be a list of modules, but is {brief(listed)}")
    modules = [Settings(entry, file) for entry in listed]
    kinds = [_kind(module) for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or set(kinds[2:]) - {"Dense", "Normalize"}:
        raise UnsupportedSettingError(
            f"{file}: its modules are {brief(kinds)}, but iron.llm runs only a Transformer, its Pooling, and "
            "then Dense and Normalize"
        )
    later = zip(modules[2:], kinds[2:], strict=True)
    steps = [_dense(_config_of(module)) if kind == "Dense" else NormalizeStep() for module, kind in later]
    return _pooling(_config_of(modules[1])), steps


def _kind(module: Settings) -> str:
    """Releases move their classes about, so only the last word counts, unless it is another package's."""
    name = str(module.get("type"))
    return name.rpartition(".")[2] if name.startswith("sentence_transformers.") else name


def _config_of(module: Settings) -> Settings:
    path = PurePosixPath(str(module.get("path", "")))
    if path.is_absolute() or ".." in path.parts or not path.parts:
        module.refuse(
            f"a module's path must be a folder beside this file, but is {brief(module.get('path'))}"
        )
    file = module.file.parent / path / "config.json"
    return watched(read_object(file), file)


def _pooling(settings: Settings) -> Pooling:
    flagged = [mode for mode, (flag, _) in _POOLINGS.items() if settings.flag(f"pooling_mode_{flag}", False)]
    modes = settings.strings("pooling_mode") or flagged or ["mean"]
    if others := set(modes) - set(_POOLINGS):
        unsupported(settings, "pooling_mode", min(others))
    pooling = Pooling(tuple(modes), settings.flag("include_prompt", True))
    refuse_unread(settings, "(word_)?embedding_dimension", {})
    return pooling


def _dense(settings: Settings) -> DenseStep:
    activation = settings.word("activation_function", "torch.nn.Tanh")
    name = activation.rpartition(".")[2]
    if not activation.startswith("torch.") or name not in ("identity", "tanh"):
        unsupported(settings, "activation_function", settings.get("activation_function"))
    sizes = size(settings, "in_features"), size(settings, "out_features")
    step = DenseStep(settings.file.parent, *sizes, settings.flag("bias", True), name == "tanh")
    refuse_unread(settings, "", _ON_THE_EMBEDDING | {"use_residual": False})
    return step

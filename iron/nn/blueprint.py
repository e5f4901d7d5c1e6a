"""The transformers side of loading: a checkpoint's model class, its names, and building it."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from iron.errors import CheckpointError
from iron.formats import Checkpoint
from iron.nn.configs import plain_folder


class Blueprint:
    """A checkpoint's model, as a skeleton on the meta device."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype) -> None:
        self._folder, self.dtype = checkpoint.folder, dtype
        file = self._folder / "config.json"
        if not file.exists():
            raise CheckpointError(f"{file} is missing, and a model cannot be built without it")
        _check_model_type(checkpoint.config, str(file))
        with plain_folder(checkpoint) as folder:
            try:
                self.skeleton = _skeleton(folder, dtype)
            except Exception as error:  # a bad value can fail anywhere in a model's constructor
                raise CheckpointError(f"{file}: transformers cannot build this model: {error}") from error
            self._generation_config = self._read_generation_config(folder)
        self._tensors = self.skeleton.state_dict()
        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

    def destination(self, key: str) -> tuple[str | None, bool]:
        """The model's name for a stored tensor, if any, and whether it is rearranged on the way."""
        prefix = self.skeleton.base_model_prefix
        name, converter = rename_source_key(key, self._renamings, self._converters, prefix, self._tensors)
        if name in self._tensors:
            return name, converter is not None
        return (key if key in self._tensors else None), False

    def build(self, tensors: dict[str, torch.Tensor]) -> tuple[Any, Collection[str]]:
        """The model over `tensors`, which it does not copy, and the names that it had no use for.

        transformers does the renaming and tying, and computes the buffers that are never stored.
        """
        try:
            with _quietly():
                model, report = type(self.skeleton).from_pretrained(
                    None,
                    config=self.skeleton.config,
                    state_dict=tensors,
                    dtype=self.dtype,
                    ignore_mismatched_sizes=True,
                    output_loading_info=True,
                    use_kernels=False,
                )
        except (RuntimeError, ValueError) as error:
            raise CheckpointError(
                f"{self._folder}: transformers cannot load these tensors: {error}"
            ) from error
        for name, stored, expected in sorted(report["mismatched_keys"]):
            raise CheckpointError(
                f"{self._folder}: {name} has shape {list(stored)}, but config.json calls for {list(expected)}"
            )
        if missing := report["missing_keys"]:
            raise CheckpointError(
                f"{self._folder} lacks {listing(missing)}, which {type(model).__name__} needs"
            )
        model.config.name_or_path = model.name_or_path = str(self._folder)
        model.generation_config = self._generation_config or model.generation_config
        return model.requires_grad_(False), report["unexpected_keys"]

    def _read_generation_config(self, folder: Path) -> Any:
        file = self._folder / "generation_config.json"
        try:
            return transformers.GenerationConfig.from_pretrained(folder) if file.exists() else None
        except (OSError, ValueError, TypeError) as error:
            raise CheckpointError(f"{file}: {error}") from error


def _skeleton(folder: Path, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # With these in place transformers would look for the quantizer's package.
    for owner in (config, config.get_text_config()):
        for section in ("quantization_config", "compression_config"):
            vars(owner).pop(section, None)
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, trust_remote_code=False)


def listing(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


def _check_model_type(config: dict[str, Any], file: str) -> None:
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise CheckpointError(
                f"{file}: model type {kind!r} needs remote code, shipped with the checkpoint, which we never "
                "run; load it densely with transformers and use iron.nn.quantize_model"
            )
        raise CheckpointError(
            f"{file}: model_type {kind!r} is unknown to transformers {transformers.__version__}"
        )
    if transformers.CONFIG_MAPPING[kind] not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise CheckpointError(f"{file}: expected a causal language model, but {kind!r} is not one")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """We report missing and stray tensors ourselves, and transformers' progress bar would cover no work."""
    settings = transformers.utils.logging
    verbosity, bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity(logging.ERROR)
    settings.disable_progress_bar()
    try:
        yield
    finally:
        settings.set_verbosity(verbosity)
        if bars:
            settings.enable_progress_bar()

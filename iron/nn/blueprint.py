"""The transformers side of loading: a checkpoint's model class, its names, and building it."""

import contextlib
import copy
import inspect
import logging
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
import transformers
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from iron.checkpoints import Checkpoint
from iron.checkpoints.side_files import generation_settings
from iron.errors import CheckpointError
from iron.nn import architecture, experts


class _ExpertPlace(NamedTuple):
    module: str  # transformers stacks the experts in this module.
    weight: str  # Ours gives the weight this name.


class Blueprint:
    """A checkpoint's model, as a skeleton on the meta device.

    Experts stay apart as linear layers where some are quantized, or with `apart` wherever they are stored so.
    """

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, apart: bool) -> None:
        self._folder, self.dtype = checkpoint.folder, dtype
        self._config = architecture.read_config(checkpoint)
        self.skeleton = architecture.skeleton(checkpoint, self._config, dtype)
        self._generation_config = _generation_config(checkpoint) if self.skeleton.can_generate() else None
        self._tensors = self.skeleton.state_dict()
        transforms = get_model_conversion_mapping(self.skeleton)
        self._renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
        self._converters = [each for each in transforms if isinstance(each, WeightConverter)]

        quantized = {f"{layer}.weight" for layer in checkpoint}
        found = {key: at for key in (*quantized, *checkpoint.dense_names) if (at := self._find_expert(key))}
        # For each module whose experts stay apart, this maps our names of their weights to the stored ones.
        self._unstacked: dict[str, dict[str, str]] = {
            at.module: {} for key, at in found.items() if apart or key in quantized
        }
        self._experts = {}
        for key, at in found.items():
            if at.module in self._unstacked:
                self._unstacked[at.module][at.weight] = key
                self._experts[key] = f"{at.module}.{at.weight}"
        for path in self._unstacked:
            experts.unstack(self.skeleton, path)

    def destination(self, key: str) -> tuple[str | None, bool]:
        """Return the model's name for a stored tensor, if any, and whether it is rearranged on the way."""
        if key in self._experts:
            return self._experts[key], False
        name, pattern = self._rename(key)
        if name in self._tensors:
            return name, pattern is not None
        return (key if key in self._tensors else None), False

    def is_spare(self, key: str) -> bool:
        """Tell whether a stored tensor belongs to a part that the model leaves out by design."""
        return architecture.is_spare(self._config, self.skeleton, key) and not self.destination(key)[0]

    def _rename(self, key: str) -> tuple[str, str | None]:
        prefix = self.skeleton.base_model_prefix
        return rename_source_key(key, self._renamings, self._converters, prefix, self._tensors)

    def _find_expert(self, key: str) -> _ExpertPlace | None:
        index = re.search(r"\.([0-9]{1,6})\.\w+\.weight$", key)
        if index is None:
            return None
        name, pattern = self._rename(key)
        path, _, stack = name.rpartition(".")
        if not (pattern and name in self._tensors and stack in experts.STACKS):
            return None
        sources = next(each.source_patterns for each in self._converters if pattern in each.source_patterns)
        layers = experts.STACKS[stack]
        if len(sources) != len(layers) or not experts.can_unstack(self.skeleton.get_submodule(path)):
            return None
        if (count := len(self._tensors[name])) <= int(index[1]):
            raise CheckpointError(f"{self._folder} has {key}, but config.json calls for {count} experts")
        return _ExpertPlace(path, f"{int(index[1])}.{layers[sources.index(pattern)]}.weight")

    def build(self, tensors: dict[str, torch.Tensor]) -> tuple[Any, Collection[str]]:
        """Return the model over `tensors`, which it does not copy, and the names that it had no use for.

        transformers does the renaming and tying, and computes the buffers that are never stored.
        """
        apart = {name: tensors.pop(key).to(self.dtype) for key, name in self._experts.items()}
        for name in (f"{path}.{stack}" for path in self._unstacked for stack in experts.STACKS):
            tensors[name] = torch.zeros((), dtype=self.dtype).expand(self._tensors[name].shape)
        try:
            with architecture.BUILDING, _quietly():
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
        mismatched, missing = set(report["mismatched_keys"]), set(report["missing_keys"])
        for path in self._unstacked:
            experts.unstack(model, path)
            model.get_submodule(path).stored_names = self._unstacked[path]
            for name, blank in model.get_submodule(path).state_dict(prefix=f"{path}.").items():
                if name not in apart:
                    missing.add(name)
                elif apart[name].shape != blank.shape:
                    mismatched.add((name, apart[name].shape, blank.shape))
                else:
                    model.get_submodule(name.removesuffix(".weight")).weight = torch.nn.Parameter(apart[name])
        for name, stored, expected in sorted(mismatched):
            raise CheckpointError(
                f"{self._folder}: {name} has shape {list(stored)}, but config.json calls for {list(expected)}"
            )
        _drop_unsaved(model, missing)
        if missing:
            raise CheckpointError(
                f"{self._folder} lacks {listing(missing)}, which {type(model).__name__} needs"
            )
        model.config.name_or_path = model.name_or_path = str(self._folder)
        if self._generation_config:
            model.generation_config = self._generation_config
        return model.requires_grad_(False), report["unexpected_keys"]


def _generation_config(checkpoint: Checkpoint) -> Any:
    """Without a file of their own, these settings are in config.json."""
    settings = generation_settings(checkpoint)
    try:
        if settings.file.name == "config.json":
            return transformers.GenerationConfig.from_model_config(copy.deepcopy(settings.values))
        return transformers.GenerationConfig.from_dict(settings.values)
    except Exception as error:  # a value of the wrong type can fail anywhere in its checks
        raise CheckpointError(f"{settings.file}: {error}") from error


def _drop_unsaved(model: Any, missing: set[str]) -> None:
    """Encoders are often saved without their pooler, and without what only training uses."""
    missing -= {name for name in missing if name.endswith("masked_spec_embed")}
    pooler = {name for name in missing if name.startswith("pooler.")}
    if pooler and "add_pooling_layer" in inspect.signature(type(model)).parameters:
        model.pooler = None
        missing -= pooler


def listing(names: Collection[str]) -> str:
    shown = sorted(names)[:3]
    return ", ".join(shown) + (f" and {len(names) - len(shown)} more" if len(names) > len(shown) else "")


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

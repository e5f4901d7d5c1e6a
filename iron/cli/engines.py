"""Which engine runs a model, and what the command line's options mean to it."""

import importlib.util
import warnings
from typing import Any

import click

from iron.checkpoints import Checkpoint, load_weights
from iron.cli.llm import load
from iron.dataflow import Design
from iron.errors import IronValueError, IronWarning, UnsupportedModelError

_OURS_ALONE = {"head": None, "kv": "bf16"}


def choose(engine: str, checkpoint: Checkpoint, options: dict[str, Any]) -> str:
    """Unless one is asked for: "iron" for the families of `iron.llm`, and "torch" for the rest."""
    from iron.llm.weights import read_config

    if engine == "torch":
        return engine
    needs_ours = engine == "iron" or _needs_ours(checkpoint, options)
    try:
        read_config(checkpoint)
    except UnsupportedModelError as error:
        if needs_ours:
            raise
        if not _has_torch():
            raise click.ClickException(
                f"{error}. torch may run it: `pip install torch transformers`, or the whole extra from the "
                'iron-quant checkout: pip install ".[torch]"'
            ) from error
        return "torch"
    # Only torch has activations of another dtype.
    return "torch" if options["dtype"] not in (None, "bf16") and not needs_ours and _has_torch() else "iron"


def for_iron(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `iron.llm.load`."""
    own = dict(options)
    lm_head, dtype, _ = own.pop("lm_head"), own.pop("dtype"), own.pop("activations")
    if lm_head and not own["quantize"]:
        raise IronValueError(
            "--lm-head goes with a scheme to quantize to, but none was given; --head takes one"
        )
    if dtype not in (None, "bf16"):
        message = f"--dtype {dtype} is for the torch engine; this one has bf16 activations and f32 sums"
        warnings.warn(message, IronWarning, stacklevel=2)
    return own | {"head": own["head"] or (own["quantize"] if lm_head else None)}


def for_torch(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `iron.nn.load_model`."""
    for name, default in _OURS_ALONE.items():
        if options[name] != default:
            raise click.UsageError(f"--{name} is not for the torch engine.")
    return {name: value for name, value in options.items() if name not in (*_OURS_ALONE, "context")}


def model_designs(
    source: str, target: str, engine: str, revision: str | None, *, both: bool = False, **options: Any
) -> list[Design]:
    """Designs on all the images that generating with these options needs on the NPU.

    With `both`, and no engine asked for, also those that `iron.nn.load_model` would run.
    """
    from iron.nn import plan

    checkpoint, designs = load_weights(source, revision=revision), []
    if choose(engine, checkpoint, options) == "iron":
        designs = load(
            checkpoint, needs_device=False, backend="npu", target=target, **for_iron(options)
        ).designs()
        has_layers = _has_torch() if options["quantize"] else bool(checkpoint)
        if not (both and engine == "auto" and has_layers and not _needs_ours(checkpoint, options)):
            return designs
    return designs + plan.model_designs(source, target, revision=revision, **for_torch(options))


def _needs_ours(checkpoint: Checkpoint, options: dict[str, Any]) -> bool:
    return bool(checkpoint.gguf) or any(options[name] != default for name, default in _OURS_ALONE.items())


def _has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))

"""Which engine runs a model, and what the command line's options mean to it."""

import importlib.util
import warnings
from typing import TYPE_CHECKING, Any

import click

from iron.backends import get_backend
from iron.checkpoints import Checkpoint, load_weights
from iron.cli import llm
from iron.cli.output import progress
from iron.dataflow import Design
from iron.errors import CheckpointError, IronValueError, IronWarning, UnsupportedModelError
from iron.nn.extra import require

if TYPE_CHECKING:
    from iron.llm.generation import Generator
    from iron.llm.protocols import LanguageModel

_OURS_ALONE = {"head": None, "kv": "bf16"}


class ModelLoader:
    """Opens a model in two steps, so that mistakes in its text, or in a prompt, show before the long wait.

    The keywords are those of `llm.model_options`.
    """

    def __init__(
        self,
        source: str | Checkpoint,
        engine: str,
        revision: str | None,
        chat_template: str | None,
        draft: str,
        **options: Any,
    ) -> None:
        get_backend(options["backend"], options["target"])  # A missing NPU is reported before any download.
        if not isinstance(source, Checkpoint):
            source = load_weights(source, revision=revision, check=lambda c: choose(engine, c, options))
        self._checkpoint = source
        self.engine = choose(engine, self._checkpoint, options)
        self.context = options["context"]  # If none was asked for, torch knows it only once it has loaded.
        self._template, self._draft = chat_template, draft
        self._place = {name: options[name] for name in ("backend", "target")}
        self._options = for_iron(options) if self.engine == "iron" else for_torch(options)
        self.text = self._iron_text() if self.engine == "iron" else self._torch_text()

    def load(self, for_many_answers: bool = False, is_brief: bool = False) -> "LanguageModel":
        """Read the weights, and build the kernels. On cpu, a brief prompt builds only those that it needs."""
        model = llm.load(self._checkpoint, **self._options) if self.engine == "iron" else self._torch_model()
        if not (is_brief and self.engine == "iron" and model.backend == "cpu"):
            llm.warm_up(model)
        if for_many_answers and self._draft != "none" and self.engine == "iron":
            with progress("Preparing drafts"):
                self.text.prepare_drafts(model.new_state())
        return model

    def load_draft(self) -> Any:
        """Turn --draft into the keyword of `generate`."""
        if self._draft in ("lookup", "none"):
            return None if self._draft == "none" else self._draft
        model = llm.load(self._draft, **self._place)
        self.text.check_draft(model)
        llm.warm_up(model)
        return model

    def _iron_text(self) -> "Generator":
        from iron.llm.families import read_config
        from iron.llm.generation import Generator

        config = read_config(self._checkpoint)
        self.context = self.context or config.context
        return Generator(self._checkpoint, config.vocabulary, chat_template=self._template)

    def _torch_text(self) -> "Generator":
        require("the torch engine", "torch", "transformers")
        from iron.llm.generation import Generator
        from iron.llm.tokenizer import Tokenizer
        from iron.nn.text import converted_tokenizer, vocabulary_size

        vocabulary = vocabulary_size(self._checkpoint)
        try:
            tokenizer = Tokenizer(self._checkpoint)
        except CheckpointError:
            # Other families keep their vocabularies in files that only transformers reads.
            with converted_tokenizer(self._checkpoint) as converted:
                if converted is None:
                    raise
                tokenizer = Tokenizer(converted)
        return Generator(self._checkpoint, vocabulary, tokenizer, self._template)

    def _torch_model(self) -> "LanguageModel":
        from iron.nn import load_model
        from iron.nn.text import TorchModel

        with llm.loading_progress(self._checkpoint, bool(self._options["quantize"])) as show:
            network = load_model(self._checkpoint, progress=show, **self._options)
        model = TorchModel(network, self._checkpoint, self.context)
        llm.announce(model)
        return model


def choose(engine: str, checkpoint: Checkpoint, options: dict[str, Any]) -> str:
    """Unless an engine is asked for, pick "iron" for the families of `iron.llm`, and else "torch"."""
    from iron.llm.families import read_config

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
    if needs_ours or options["dtype"] in (None, "bf16"):
        return "iron"
    return "torch" if _has_torch() else "iron"  # Only torch has activations of another dtype.


def for_iron(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the options into keywords of `iron.llm.load`."""
    own = dict(options)
    lm_head, dtype = own.pop("lm_head"), own.pop("dtype")
    del own["activations"]  # This engine's are int8 wherever the weights allow.
    if lm_head and not own["quantize"]:
        raise IronValueError(
            "--lm-head goes with a scheme to quantize to, but none was given; --head takes one"
        )
    if dtype not in (None, "bf16"):
        message = f"--dtype {dtype} is for the torch engine; this one has bf16 activations and f32 sums"
        warnings.warn(message, IronWarning, stacklevel=2)
    if lm_head and not own["head"]:
        own["head"] = own["quantize"]
    return own


def for_torch(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the options into keywords of `iron.nn.load_model`."""
    for name, default in _OURS_ALONE.items():
        if options[name] != default:
            raise click.UsageError(f"--{name} is not for the torch engine.")
    if options["quantize"] == "bf16":  # Unless it is to quantize, this engine leaves a model dense anyway.
        options = options | {"quantize": None, "lm_head": False, "dtype": options["dtype"] or "bf16"}
    return {name: value for name, value in options.items() if name not in (*_OURS_ALONE, "context")}


def model_designs(
    source: str, target: str, engine: str, revision: str | None, *, both: bool = False, **options: Any
) -> list[Design]:
    """Give designs on all the images that generating with these options needs on the NPU.

    With `both`, and no engine asked for, add those that `iron.nn.load_model` would run.
    """
    from iron.llm.encoders import load_encoder
    from iron.nn import plan

    checkpoint, designs = load_weights(source, revision=revision), []
    if engine != "torch" and _is_our_encoder(checkpoint):
        encoder = load_encoder(
            checkpoint, options["quantize"], "npu", target, group_size=options["group_size"]
        )
        designs = encoder.designs()
        if not (both and engine == "auto" and _has_torch_layers(checkpoint, options)):
            return designs
    elif choose(engine, checkpoint, options) == "iron":
        model = llm.load(checkpoint, needs_device=False, backend="npu", target=target, **for_iron(options))
        designs = model.designs()
        has_layers = _has_torch_layers(checkpoint, options)
        if not (both and engine == "auto" and has_layers and not _needs_ours(checkpoint, options)):
            return designs
    return designs + plan.model_designs(source, target, revision=revision, **for_torch(options))


def _is_our_encoder(checkpoint: Checkpoint) -> bool:
    from iron.llm.encoders.loading import is_encoder, read_encoder

    try:
        return is_encoder(checkpoint) and bool(read_encoder(checkpoint))
    except UnsupportedModelError:
        return False


def _has_torch_layers(checkpoint: Checkpoint, options: dict[str, Any]) -> bool:
    """Tell whether `iron.nn.load_model` would run any layer on the operators."""
    return _has_torch() if options["quantize"] not in (None, "bf16") else bool(checkpoint)


def _needs_ours(checkpoint: Checkpoint, options: dict[str, Any]) -> bool:
    return bool(checkpoint.gguf) or any(options[name] != default for name, default in _OURS_ALONE.items())


def _has_torch() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))

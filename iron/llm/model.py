"""Loading a language model, and all that it then does."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from iron.backends import backend_name, default_target, get_builder
from iron.checkpoints import Checkpoint, load_weights
from iron.checkpoints.files import brief
from iron.checkpoints.tables import Table
from iron.dataflow import TARGETS, Design
from iron.errors import IronTypeError, IronValueError
from iron.formats import SCHEMES
from iron.formats.checks import integer, one_of
from iron.llm.decoder import Decoder
from iron.llm.families import read_config, read_family
from iron.llm.packing import GROUP, Packer
from iron.llm.state import ForwardPass, State
from iron.llm.tokens import context_error
from iron.llm.weights import Tensors
from iron.operators.common.lazy import cached_property
from iron.program import Cost

if TYPE_CHECKING:
    from iron.llm.decoding import Generation
    from iron.llm.generation import Generator
    from iron.llm.template import Messages

__all__ = ["KV_TYPES", "Model", "State", "load"]

KV_TYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp8": "e4m3", "e4m3": "e4m3"}
_WARM_UP_TOKENS = 17  # They make the smallest block, and a single token.


class Model:
    """A language model, as `load` returns it. Threads may share it, each with a state of its own."""

    def __init__(
        self, checkpoint: Checkpoint, decoder: Decoder, embedding: Table, context: int, weights: str = ""
    ) -> None:
        self.weights = weights  # This says in words how the weights are held.
        self.checkpoint, self.config, self.context = checkpoint, decoder.config, context
        self._decoder, self._embedding = decoder, embedding

    @property
    def backend(self) -> str:
        return self._decoder.backend

    @property
    def target(self) -> str:
        return self._decoder.target

    @cached_property
    def text(self) -> "Generator":
        """The tokenizer, the chat template and the defaults for sampling. They are read on first use."""
        from iron.llm.generation import Generator

        return Generator(self.checkpoint, self.config.vocabulary)

    def encode(self, text: str) -> list[int]:
        """Tokenize text. Special tokens are recognized, and nothing is added."""
        return self.text.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.text.tokenizer.decode(ids)

    def new_state(self) -> State:
        return State(self._decoder, self._embedding, self.context, self.backend)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """Give the logits after each token, f32 [T, vocabulary]."""
        return self.new_state().feed_all(ids)

    def generate(
        self, prompt: "str | Messages | Sequence[int]", *, state: State | None = None, **settings: Any
    ) -> "Generation":
        """Continue a string, or answer messages. A `state` keeps what the next call can reuse.

        The settings are those of `Generator.generate`.
        """
        if state is None:
            state = self.new_state()
        elif not isinstance(state, State):
            raise IronTypeError(f"state must come from model.new_state(), but is {brief(state)}")
        elif state.decoder is not self._decoder:
            raise IronValueError(
                "this state belongs to another model; make one with this model's new_state()"
            )
        return self.text.generate(state, prompt, **settings)

    def warm_up(self) -> None:
        """Build the kernels that generating needs, so that no answer waits for a compiler."""
        self.new_state().feed_prompt([0] * min(_WARM_UP_TOKENS, self.context))

    def cost(self, tokens: int = 1, position: int = 0) -> Cost:
        """Model what it costs the NPU to feed so many tokens after `position` others."""
        if integer(tokens, "tokens") < 1 or integer(position, "position") < 0:
            raise IronValueError(
                f"expected at least 1 token and a position from 0, got {tokens} and {position}"
            )
        if position + tokens > self.context:
            raise context_error(f"there would be {position + tokens} tokens", self.context)
        costs = [forward.program.cost(*forward.inputs) for forward in self._npu_passes(tokens, position)]
        return reduce(operator.add, costs)

    def designs(self) -> list[Design]:
        """Give one design on each image that generating needs on the NPU, whatever the prompt."""
        by_image = {}
        for forward in self._npu_passes(min(33, self.context), 0):
            for design in forward.program.all_designs(*forward.inputs):
                by_image[design.image] = design
        return list(by_image.values())

    def _npu_passes(self, tokens: int, position: int) -> Iterator[ForwardPass]:
        return State(self._decoder, self._embedding, self.context, "npu").passes([0] * tokens, position)

    def __repr__(self) -> str:
        path, family = str(self.checkpoint.path), self.config.family
        return f"Model({path!r}, {family}, context={self.context}, weights={self.weights!r})"


def load(
    source: str | os.PathLike[str] | Checkpoint,
    quantize: str | None = None,
    head: str | None = None,
    kv: str = "bf16",
    context: int | None = None,
    backend: str | None = None,
    target: str | None = None,
    *,
    group_size: int = GROUP,
    revision: str | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """Load a model from anything that `iron.load_weights` opens. Quantized weights stay as they are.

    `quantize` is the scheme for the layers of a dense model, and `head` for the output head of any. Dense
    weights are otherwise held as int8 in groups of 32. `kv` is "bf16" or "fp8". `context` is the most tokens
    of a state, by default the model's limit. `chat_template` is a file, or a name such as "chatml", that
    replaces the model's own. `progress` is told (done, total) as layers are packed.
    """
    for name, scheme in (("quantize", quantize), ("head", head)):
        one_of(scheme, name, (None, *SCHEMES))
    kv_type = KV_TYPES[one_of(kv, "kv", KV_TYPES)]
    if group_size != GROUP and not (quantize or head):
        raise IronValueError("group_size goes with a scheme to quantize to, but none was given")
    target = default_target() if target is None else one_of(target, "target", TARGETS)
    place = {"backend": get_builder(backend_name(backend), target).name, "target": target}
    if not isinstance(source, Checkpoint):
        source = load_weights(source, revision=revision, check=read_config)
    checkpoint = source
    family = read_family(checkpoint)
    config = family.config
    family.check(checkpoint)
    packer = Packer.for_checkpoint(checkpoint, quantize, group_size, **place)
    context = config.context if context is None else integer(context, "context")
    if not 1 <= context <= config.context:
        raise IronValueError(
            f"context must be from 1 to the model's {config.context} tokens, but is {context}"
        )

    text = None
    if chat_template is not None:  # A mistake in it shows before the long wait.
        from iron.llm.generation import Generator

        text = Generator(checkpoint, config.vocabulary, chat_template=chat_template)

    tensors = Tensors(checkpoint, packer, place, head, progress)
    network = family.load(tensors)
    decoder = Decoder(config, network, kv_type, **place)
    model = Model(checkpoint, decoder, network.embedding, context, tensors.describe())
    if text:
        model.text = text
    return model

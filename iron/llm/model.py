"""Loading a language model, and all that it then does."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import TYPE_CHECKING, Any

import numpy as np

from iron.backends import backend_name, default_target, get_builder
from iron.checkpoints import Checkpoint, load_weights
from iron.dataflow import TARGETS, Design
from iron.errors import IronValueError
from iron.formats import SCHEME_TABLE, SCHEMES
from iron.formats.checks import integer, one_of
from iron.llm.decoder import Decoder
from iron.llm.packing import GROUP, Packer
from iron.llm.state import Call, State
from iron.llm.tokens import context_error
from iron.llm.weights import DecoderWeights, Matrix
from iron.operators.common.lazy import cached_property
from iron.program import Cost

if TYPE_CHECKING:
    from iron.llm.generation import Generation, Generator
    from iron.llm.template import Messages

__all__ = ["KV_TYPES", "Model", "State", "load"]

KV_TYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp8": "e4m3", "e4m3": "e4m3"}


class Model:
    """What `load` returns. Threads may share it, each with a state of its own."""

    def __init__(self, checkpoint: Checkpoint, decoder: Decoder, embedding: Matrix, context: int) -> None:
        self.checkpoint, self.config, self.context = checkpoint, decoder.config, context
        self._decoder, self._embedding = decoder, embedding

    @property
    def backend(self) -> str:
        return self._decoder.rms_norm.backend

    @property
    def target(self) -> str:
        return self._decoder.rms_norm.target

    @cached_property
    def text(self) -> "Generator":
        """The tokenizer, the chat template and the defaults for sampling. They are read on first use."""
        from iron.llm.generation import Generator

        return Generator(self.checkpoint, self.config.vocabulary)

    def encode(self, text: str) -> list[int]:
        """Special tokens are recognized, and nothing is added."""
        return self.text.tokenizer.encode(text)

    def decode(self, ids: Sequence[int]) -> str:
        return self.text.tokenizer.decode(ids)

    def new_state(self) -> State:
        return State(self._decoder, self._embedding, self.context, self.backend)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """After each token, f32 [T, vocabulary]."""
        return self.new_state().feed_all(ids)

    def generate(
        self, prompt: "str | Messages | Sequence[int]", *, state: State | None = None, **settings: Any
    ) -> "Generation":
        """Yields the text that follows a string, or answers messages. A `state` keeps what can be reused.

        Settings are max_tokens, temperature, top_k, top_p, min_p, repetition_penalty, seed and stop.
        """
        return self.text.generate(state or self.new_state(), prompt, **settings)

    def cost(self, tokens: int = 1, position: int = 0) -> Cost:
        """Of feeding so many tokens after `position` others, on the NPU."""
        if integer(tokens, "tokens") < 1 or integer(position, "position") < 0:
            raise IronValueError(
                f"expected at least 1 token and a position from 0, got {tokens} and {position}"
            )
        if position + tokens > self.context:
            raise context_error(f"there would be {position + tokens} tokens", self.context)
        calls = self._npu_calls(tokens, position)
        return reduce(operator.add, (program.cost(*inputs) for program, inputs, _ in calls))

    def designs(self) -> list[Design]:
        """One on each image that generating needs on the NPU, whatever the prompt."""
        calls = self._npu_calls(min(33, self.context), 0)
        found = (design for program, inputs, _ in calls for design in program.all_designs(*inputs))
        return list({design.image: design for design in found}.values())

    def _npu_calls(self, tokens: int, position: int) -> Iterator[Call]:
        return State(self._decoder, self._embedding, self.context, "npu").calls([0] * tokens, position)

    def __repr__(self) -> str:
        return f"Model({str(self.checkpoint.path)!r}, {self.config.family}, context={self.context})"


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
    progress: Callable[[int, int], None] | None = None,
) -> Model:
    """From anything that `iron.load_weights` opens. Quantized weights stay as they are.

    `quantize` is the scheme for the layers of a dense model, and `head` for the output head of any. Dense
    weights are otherwise held as int8 in groups of 32. `kv` is "bf16" or "fp8". `context` is the most tokens
    of a state, by default the model's limit. `progress` is told (done, total) as layers are packed.
    """
    for name, scheme in (("quantize", quantize), ("head", head)):
        one_of(scheme, name, (None, *SCHEMES))
    kv_type = KV_TYPES[one_of(kv, "kv", KV_TYPES)]
    if group_size != GROUP and not (quantize or head):
        raise IronValueError("group_size goes with a scheme to quantize to, but none was given")
    target = default_target() if target is None else one_of(target, "target", TARGETS)
    place = {"backend": get_builder(backend_name(backend), target).name, "target": target}
    checkpoint = source if isinstance(source, Checkpoint) else load_weights(source, revision=revision)
    weights = DecoderWeights(checkpoint)
    c = weights.config
    if quantize and checkpoint:
        raise IronValueError(f"{checkpoint.path} is quantized already, so leave out `quantize`")
    if not 1 <= (context := c.context if context is None else integer(context, "context")) <= c.context:
        raise IronValueError(f"context must be from 1 to the model's {c.context} tokens, but is {context}")

    # Weights that are floats multiply bf16. The others then do too, so that one unit serves them all.
    schemes = [quantize] if quantize else [checkpoint.describe(name).scheme for name in checkpoint]
    floats = 2 * sum(SCHEME_TABLE[scheme].kind == "float" for scheme in schemes) > len(schemes)
    packer = Packer(quantize, group_size, floats, **place)
    output, blocks = packer.head(weights.head(), head), []  # the largest goes first, while memory is free
    for index in range(c.layers):
        checkpoint.release()
        blocks.append(packer.block(weights.layer(index)))
        if progress:
            progress(index + 1, c.layers)
    checkpoint.release()
    return Model(
        checkpoint, Decoder(c, blocks, weights.norm(), output, kv_type, **place), weights.embedding(), context
    )

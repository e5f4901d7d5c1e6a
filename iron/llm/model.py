"""Loading a language model, and all that it then does."""

import operator
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import reduce
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from iron.backends import backend_name, default_target
from iron.checkpoints import Checkpoint, load_weights
from iron.checkpoints.files import brief
from iron.dataflow import TARGETS, Design
from iron.errors import IronTypeError, IronValueError
from iron.formats.checks import integer, one_of
from iron.llm.decoder import Decoder
from iron.llm.families import read_config, read_family
from iron.llm.packing import DENSE, GROUP, HOLDINGS, Packer
from iron.llm.passes import SHORT_ROWS, Feed
from iron.llm.state import ForwardPass, State
from iron.llm.tokens import context_error
from iron.llm.weights import Tensors
from iron.operators.common.lazy import cached_property
from iron.program import Cost, MeasuredStep, Program

if TYPE_CHECKING:
    from iron.llm.decoding import Generation
    from iron.llm.generation import Generator
    from iron.llm.template import Messages

__all__ = ["KV_TYPES", "Model", "State", "load"]

KV_TYPES = {"bf16": "bf16", "bfloat16": "bf16", "fp8": "e4m3", "e4m3": "e4m3"}
_WARM_UP_TOKENS = 16  # They make the smallest block.


class Model:
    """A language model, as `load` returns it. Threads may share it, each with a state of its own."""

    def __init__(self, tensors: Tensors, decoder: Decoder, context: int) -> None:
        self.weights = tensors.describe()  # This says in words how the weights are held.
        self.nbytes = tensors.nbytes  # This is the size of the packed matrices.
        self.checkpoint, self.config, self.context = tensors.checkpoint, decoder.config, context
        self._decoder, self._embedding = decoder, decoder.network.embedding

    @property
    def backend(self) -> str:
        return self._decoder.backend

    @property
    def target(self) -> str:
        return self._decoder.rope.target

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
        ids = [0] * min(_WARM_UP_TOKENS, self.context)
        self.new_state().feed_prompt(ids)
        self.new_state().feed(ids[:1])
        if self.backend == "npu":  # Longer prompts have images of their own.
            block = next(self.new_state().passes(ids, 0, "prompt", narrow=False))
            block.program(*block.inputs)
            if isinstance(block.program, Program):
                block.program.compile(*block.inputs)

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

    def measure(self, tokens: int = 1) -> list[list[MeasuredStep]]:
        """Time on the NPU each step of each pass over so many tokens, beside its modelled time."""
        if not 1 <= integer(tokens, "tokens") <= self.context:
            raise IronValueError(f"tokens must be from 1 to the context of {self.context}, but is {tokens}")
        return [each.program.measure(*each.inputs) for each in self._npu_passes(tokens, 0, "prompt")]

    def cache_nbytes(self, tokens: int) -> int:
        """Give the size of a state's cache on the NPU, once it holds so many tokens."""
        if not 1 <= integer(tokens, "tokens") <= self.context:
            raise IronValueError(f"tokens must be from 1 to the context of {self.context}, but is {tokens}")
        state = State(self._decoder, self._embedding, self.context, "npu")
        next(state.passes([0], tokens - 1))
        return state.nbytes

    def designs(self) -> list[Design]:
        """Give one design on each image that generating needs on the NPU, whatever the prompt."""
        by_image = {}
        short = [self._npu_passes(rows, 0) for rows in SHORT_ROWS if rows <= self.context]
        tokens = min(_WARM_UP_TOKENS, self.context)
        blocks = [self._npu_passes(tokens, 0, "prompt", narrow) for narrow in (False, True)]
        for forward in chain(*blocks, *short):
            for design in forward.program.all_designs(*forward.inputs):
                by_image[design.image] = design
        return list(by_image.values())

    def _npu_passes(
        self, tokens: int, position: int, feed: Feed = "last", narrow: bool = True
    ) -> Iterator[ForwardPass]:
        return State(self._decoder, self._embedding, self.context, "npu").passes(
            [0] * tokens, position, feed, narrow
        )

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
    weights are otherwise held as int8 in groups of 32, and "bf16" keeps them dense.
    `kv` is "bf16" or "fp8". `context` is the most tokens of a state, by default the model's limit.
    `chat_template` is a file, or a name such as "chatml", that replaces the model's own. `progress` is told
    (done, total) as layers are packed.
    """
    options = LoadOptions.checked(quantize, head, kv, backend, target, group_size)
    if not isinstance(source, Checkpoint):
        source = load_weights(source, revision=revision, check=read_config)
    text = None
    if chat_template is not None:  # A mistake in it shows before the long wait.
        from iron.llm.generation import Generator

        text = Generator(source, read_config(source).vocabulary, chat_template=chat_template)
    model = options.build(source, Tensors, context, progress)
    if text:
        model.text = text
    return model


class LoadOptions(NamedTuple):
    """These say how weights are held, and where they run."""

    quantize: str | None
    head: str | None
    kv: str
    group_size: int
    place: dict[str, str]

    @classmethod
    def checked(
        cls,
        quantize: str | None,
        head: str | None,
        kv: str,
        backend: str | None,
        target: str | None,
        group_size: int,
    ) -> Self:
        for name, scheme in (("quantize", quantize), ("head", head)):
            one_of(scheme, name, (None, *HOLDINGS))
        kv_type = KV_TYPES[one_of(kv, "kv", KV_TYPES)]
        if group_size != GROUP and not (quantize or head):
            raise IronValueError("group_size goes with a scheme to quantize to, but none was given")
        head = head or (DENSE if quantize == DENSE else None)
        target = default_target() if target is None else one_of(target, "target", TARGETS)
        # "auto" stays as it is, since only that may fall back to the CPU.
        return cls(quantize, head, kv_type, group_size, {"backend": backend_name(backend), "target": target})

    def tensors(
        self, checkpoint: Checkpoint, kind: type[Tensors], progress: Callable[[int, int], None] | None
    ) -> Tensors:
        packer = Packer.for_checkpoint(checkpoint, self.quantize, self.group_size, **self.place)
        return kind(checkpoint, packer, self.place, self.head, progress)

    def build(
        self,
        checkpoint: Checkpoint,
        kind: type[Tensors],
        context: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Model:
        family = read_family(checkpoint)
        limit = family.config.context
        if checkpoint.tensor_names or kind is Tensors:
            family.check(checkpoint)
        tensors = self.tensors(checkpoint, kind, progress)
        context = limit if context is None else integer(context, "context")
        if not 1 <= context <= limit:
            raise IronValueError(f"context must be from 1 to the model's {limit} tokens, but is {context}")
        with tensors.keeping() if kind is Tensors else nullcontext():
            network = family.load(tensors)
        decoder = Decoder(family.config, network, self.kv, tensors.packer.has_block_floats, **self.place)
        return Model(tensors, decoder, context)

"""A loaded encoder, and all that it does."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from iron.checkpoints import load_weights
from iron.checkpoints.files import brief
from iron.dataflow import Design
from iron.errors import IronTypeError, IronValueError, NonFiniteError
from iron.formats.checks import integer, one_of
from iron.formats.dtypes import F32
from iron.llm.encoders.pipeline import DenseStep, Pipeline
from iron.llm.encoders.texts import BATCH_TEXTS, Overflow, TextReader, batches, bucket
from iron.llm.packing import GROUP, Packer
from iron.llm.tokens import as_ids
from iron.llm.weights import Tensors
from iron.operators import Attention
from iron.operators.common.lazy import cached_property
from iron.program import Array, Cost, Program

_DENSE_ROWS = 16  # Embeddings go through a Dense step so many at a time.

_SAMPLE_TOKENS = 16


class EncoderNetwork(Protocol):
    """This takes texts that lie end to end."""

    config: Any  # It has `family`, `vocabulary`, `hidden` and `context`.

    def inputs(self, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Look up what the program needs, each with a row for each token."""

    def __call__(self, inputs: Sequence[Array], lengths: Array) -> Array:
        """Give the hidden states [T, hidden]."""


class Encoder:
    """An embedding model, as `load_encoder` returns it. Threads may share it."""

    def __init__(
        self, network: EncoderNetwork, pipeline: Pipeline, tensors: Tensors, place: Mapping[str, str]
    ) -> None:
        self.checkpoint, self.config, self.weights = tensors.checkpoint, network.config, tensors.describe()
        self.vocabulary, self.dimensions = network.config.vocabulary, pipeline.dimensions
        self.max_tokens, self.prompts = pipeline.max_tokens, pipeline.prompts
        self._network, self._pipeline, self._program = network, pipeline, Program(network.__call__)
        self._placed = tensors.operator(Attention)
        self._is_verified = False
        self._steps = [
            _Dense(step, place) if isinstance(step, DenseStep) else _normalize for step in pipeline.steps
        ]

    @property
    def backend(self) -> str:
        return "cpu" if self._program.has_left_npu else self._placed.backend

    @property
    def target(self) -> str:
        return self._placed.target

    @cached_property
    def _reader(self) -> TextReader:
        return TextReader(self.checkpoint, self._pipeline)

    def embed(self, texts: Iterable[str] | str, prompt_name: str | None = None) -> np.ndarray:
        """Give f32 [N, dimensions], or [dimensions] for one string. `prompt_name` is one of `prompts`."""
        if isinstance(texts, str):
            return self.embed([texts], prompt_name)[0]
        return self.embed_ids(self.tokenize(texts, prompt_name), self.prompt_tokens(prompt_name))

    def tokenize(
        self, texts: Iterable[str], prompt_name: str | None = None, overflow: Overflow = "warn"
    ) -> list[list[int]]:
        """Give each text's tokens, with the prompt and the added tokens.

        One of over `max_tokens` is cut with a warning, unless `overflow` is "cut" or "refuse".
        """
        one_of(overflow, "overflow", ("warn", "cut", "refuse"))
        if isinstance(texts, str | bytes) or not isinstance(texts, Iterable):
            raise IronTypeError(f"texts must be a list of strings, but is {brief(texts)}")
        return self._reader.tokenize(list(texts), prompt_name, overflow)

    def prompt_tokens(self, prompt_name: str | None = None) -> int:
        """Count the tokens that come before a text's own."""
        return self._reader.prompt_tokens(prompt_name)

    def embed_ids(self, texts: Iterable[Sequence[int]], prompt_tokens: int = 0) -> np.ndarray:
        """Embed lists of tokens. Some models leave the first `prompt_tokens` out of the pooling."""
        checked, pooling = [self._checked(ids) for ids in texts], self._pipeline.pooling
        vectors = np.empty((len(checked), self.config.hidden * len(pooling.modes)), F32)
        for batch in batches([len(ids) for ids in checked]):
            for index, states in zip(batch, self._run([checked[index] for index in batch]), strict=True):
                vectors[index] = pooling(states, prompt_tokens)
        for step in self._steps:
            vectors = step(vectors)
        return np.ascontiguousarray(_finite(vectors)[:, : self.dimensions])

    def hidden_states(self, ids: Sequence[int]) -> np.ndarray:
        """Give the last layer's result for each token, f32 [T, hidden]. This needs no tokenizer."""
        return _finite(self._run([self._checked(ids)])[0])

    def warm_up(self) -> None:
        """Build the kernels, so that no text waits for a compiler."""
        self.embed_ids([[0]])

    def cost(self, tokens: int = 128) -> Cost:
        """Model what one text of so many tokens costs the NPU."""
        if not 1 <= integer(tokens, "tokens") <= self.config.context:
            raise IronValueError(
                f"tokens must be from 1 to the model's {self.config.context}, but is {tokens}"
            )
        later = [step.program.cost(step.example) for step in self._steps if isinstance(step, _Dense)]
        return reduce(operator.add, later, self._program.cost(*self._inputs([[0] * tokens])))

    def designs(self) -> list[Design]:
        """Give one design on each image that embedding needs on the NPU, whatever the texts."""
        designs = self._program.all_designs(*self._inputs([[0]]))
        for step in self._steps:
            if isinstance(step, _Dense):
                designs += step.program.all_designs(step.example)
        return list({design.image: design for design in designs}.values())

    def _checked(self, ids: Sequence[int]) -> list[int]:
        tokens = as_ids(ids)
        if not 1 <= len(tokens) <= self.config.context:
            raise IronValueError(f"a text must have 1 to {self.config.context} tokens, but has {len(tokens)}")
        if max(tokens) >= self.vocabulary:
            raise IronValueError(f"there is no token {max(tokens)}: the model has {self.vocabulary}")
        return tokens

    def _inputs(self, texts: Sequence[Sequence[int]]) -> tuple[list[np.ndarray], np.ndarray]:
        lengths = np.array([len(ids) for ids in texts], np.int32)
        rows = bucket(int(lengths.sum()))
        return [_padded(each, rows) for each in self._network.inputs(texts)], _padded(lengths, BATCH_TEXTS)

    def _run(self, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        if not self._is_verified and self.backend == "npu":  # A first run checks a short text against cpu.
            spread = np.linspace(0, self.vocabulary - 1, min(_SAMPLE_TOKENS, self.config.context), dtype=int)
            self._program.verify(*self._inputs([spread.tolist()]))
            self._is_verified = self.backend == "npu"
        inputs, lengths = self._inputs(texts)
        states = self._program(inputs, lengths).astype(F32)
        return np.split(states, np.cumsum(lengths[: len(texts)]))[:-1]

    def __repr__(self) -> str:
        path, family = str(self.checkpoint.path), self.config.family
        return f"Encoder({path!r}, {family}, dimensions={self.dimensions}, weights={self.weights!r})"


class _Dense:
    """Its weights are few, and stay bf16."""

    def __init__(self, step: DenseStep, place: Mapping[str, str]) -> None:
        checkpoint = load_weights(step.folder)
        tensors = Tensors(checkpoint, Packer("bf16", GROUP, floats=True, block_floats=False, **place), place)
        self._linear = tensors.pack(tensors.matrix("linear", step.outputs, step.inputs, step.has_bias))
        tensors.refuse_unused("Dense", "")
        self._step, self.program = step, Program(self._apply)
        self.example = np.zeros((_DENSE_ROWS, step.inputs), F32)

    def _apply(self, x: Array) -> Any:
        (y,) = self._linear(x)
        return np.tanh(y) if self._step.has_tanh else y

    def __call__(self, vectors: np.ndarray) -> np.ndarray:
        result = np.empty((len(vectors), self._step.outputs), F32)
        for first in range(0, len(vectors), _DENSE_ROWS):
            rows = vectors[first : first + _DENSE_ROWS]
            result[first : first + len(rows)] = self.program(_padded(rows, _DENSE_ROWS))[: len(rows)]
        return result


def _normalize(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), np.float32(1e-12))


def _padded(array: np.ndarray, rows: int) -> np.ndarray:
    padded = np.zeros((rows, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded


def _finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise NonFiniteError("the result is not finite: the weights may be damaged, or a value overflowed")
    return values

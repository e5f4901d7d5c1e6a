"""A decoder's network as an encoder, as in Qwen3-Embedding and EmbeddingGemma: no head, and no cache."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from iron.formats.dtypes import F32
from iron.llm.family import Family
from iron.llm.layers import TokenContext
from iron.llm.parts import AttentionSpec
from iron.llm.rope import Rope
from iron.llm.weights import Tensors
from iron.operators import Attention, RoPE
from iron.program import Array

FAMILIES = ("qwen3", "gemma3", "qwen2", "llama", "mistral")


class HeadlessDecoder:
    def __init__(self, family: Family, tensors: Tensors) -> None:
        self.config, self.network = family.config, family.load(tensors, has_head=False)
        self.ropes, self.rope = self.network.ropes, tensors.operator(RoPE)
        self.attentions = {
            spec: tensors.operator(Attention, spec.scale, spec.window, causal=self.config.causal)
            for spec in self.network.memory.attentions
        }

    def inputs(self, texts: Sequence[Sequence[int]]) -> list[np.ndarray]:
        """Give the embeddings, and then the cosines and sines of each RoPE."""
        rows = self.network.embedding([token for ids in texts for token in ids])
        inputs = [np.multiply(rows, self.config.embedding_scale, dtype=F32)]
        for rope in self.ropes:
            angles = [rope.rows(np.arange(len(ids))) for ids in texts]
            inputs += [np.concatenate(each) for each in zip(*angles, strict=True)]
        return inputs

    def __call__(self, inputs: Sequence[Array], lengths: Array) -> Array:
        angles = dict(zip(self.ropes, zip(inputs[1::2], inputs[2::2], strict=True), strict=True))
        # The layers of these families only attend, and none has a router.
        return cast(Array, self.network.start(inputs[0], cast(TokenContext, _Batch(self, angles, lengths))))


class _Batch(NamedTuple):
    """Texts lie end to end, and each attends only to itself."""

    model: HeadlessDecoder
    angles: Mapping[Rope, tuple[Array, Array]]
    lengths: Array

    def attend(self, spec: AttentionSpec, q: Array, k: Array, v: Array) -> Array:
        q, k = self._turn(q, spec.query_rope), self._turn(k, spec.rope)
        return self.model.attentions[spec](q, k, v, lengths=self.lengths)

    def _turn(self, x: Array, rope: Rope | None) -> Array:
        return self.model.rope(x, *self.angles[rope]) if rope else x

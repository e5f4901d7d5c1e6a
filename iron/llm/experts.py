"""Layers with experts. A router picks a few for each token, and the host reads its choice."""

import abc
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from iron.llm.config import ModelSettings
from iron.llm.layers import Mixer, TokenContext
from iron.llm.parts import ModelParts
from iron.llm.weights import StoredMatrix
from iron.operators import GLU
from iron.program import Array, Program

MAX_EXPERTS = 1 << 12

# A folder may hold each expert apart, with its number for {}, or all in one tensor, as GGUF always does.
EXPERT_NAMES = {
    "router": ("mlp.gate", "ffn_gate_inp"),
    "expert_gate": ("mlp.experts.{}.gate_proj", "ffn_gate_exps"),
    "expert_up": ("mlp.experts.{}.up_proj", "ffn_up_exps"),
    "expert_down": ("mlp.experts.{}.down_proj", "ffn_down_exps"),
    "stacked_gate_up": ("mlp.experts.gate_up_proj", "ffn_gate_up_exps"),
    "stacked_down": ("mlp.experts.down_proj", "ffn_down_exps"),
}


class ExpertSizes(NamedTuple):
    total: int
    used: int  # for each token
    width: int

    @classmethod
    def read(
        cls,
        settings: ModelSettings,
        used_key: str = "num_experts_per_tok",
        width_key: str = "moe_intermediate_size",
    ) -> "ExpertSizes":
        usual = settings.get("num_experts", None)  # transformers takes either key, and this one is the older.
        count = settings.size("num_local_experts", "expert_count", usual, MAX_EXPERTS)
        used = settings.size(used_key, "expert_used_count", most=count)
        return cls(count, used, settings.size(width_key, "expert_feed_forward_length"))


class Choice(NamedTuple):
    experts: np.ndarray  # int [T, used]
    weights: np.ndarray  # f32 [T, used]


def largest(scores: np.ndarray, count: int) -> np.ndarray:
    """Give the indices of each row's largest scores. Of equals, the lowest index is first."""
    return np.argsort(-scores, axis=-1, kind="stable")[:, :count]


def softmax(logits: np.ndarray) -> np.ndarray:
    shares = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return shares / shares.sum(axis=-1, keepdims=True)


class ExpertMLP:
    """These are all the experts of a layer."""

    def __init__(self, parts: ModelParts, sizes: ExpertSizes) -> None:
        self.sizes, self.hidden = sizes, parts.config.hidden
        self.program = Program(self.__call__)
        gate, up, down = self.matrices(parts)
        self.gate_up, self.down = parts.tensors.pack_experts(gate, up), parts.tensors.pack_experts(down)
        self.glu = parts.operator(GLU, parts.config.activation)

    def matrices(self, parts: ModelParts) -> Sequence[list[StoredMatrix]]:
        """Find each expert's gate, up and down."""
        (count, _, width), hidden = self.sizes, parts.config.hidden
        if parts.has_stack("stacked_gate_up"):
            both = parts.stack("stacked_gate_up", count, 2 * width, hidden)
            gate, up = ([each.take(rows) for each in both] for rows in (slice(width), slice(width, None)))
        else:
            gate, up = (parts.stack(part, count, width, hidden) for part in ("expert_gate", "expert_up"))
        down = "stacked_down" if parts.has_stack("stacked_down") else "expert_down"
        return gate, up, parts.stack(down, count, hidden, width)

    def choose(self, logits: np.ndarray) -> Choice:
        """This runs on the host, on the router's f32 logits [T, count]."""
        chosen = largest(logits, self.sizes.used)
        return Choice(chosen, softmax(np.take_along_axis(logits, chosen, -1)))

    def activate(self, gate: Array, up: Array) -> Array:
        return self.glu(gate, up)

    def __call__(self, h: Array, chosen: Sequence[int]) -> Array:
        """Run n experts on h [T, hidden], or each on its own part of h [n, T, hidden], to [n, T, hidden]."""
        return self.down(self.activate(*self.gate_up(h, chosen)), chosen)[0]


class Routing(NamedTuple):
    """A block has come as far as its router. A program ends here, and the next one goes on."""

    inputs: Array  # for the experts, bf16 [T, hidden]
    logits: Array  # f32 [T, count]
    x: Array  # the residual stream
    beside: Array | None = None  # This is the result of a dense MLP beside the experts, bf16 [T, hidden].


class RoutedBlock(abc.ABC):
    """A block with experts has two halves, between which the host chooses."""

    experts: ExpertMLP

    @abc.abstractmethod
    def route(self, h: Array, x: Array, context: TokenContext) -> Routing: ...

    def finish(self, mixed: Array, x: Array, beside: Array | None) -> tuple[Array, Array]:
        """`mixed` is the weighted sum of the chosen experts' results. Return (h, x), as any block does."""
        return mixed if beside is None else mixed + beside, x


class ExpertBlock(RoutedBlock):
    """This is Llama's block, with experts in place of its MLP."""

    def __init__(self, parts: ModelParts, attention: Mixer, experts: ExpertMLP) -> None:
        self.attention_norm, self.attention = parts.norm("attention_norm"), attention
        self.mlp_norm, self.experts = parts.norm("mlp_norm"), experts
        self.router = parts.tensors.pack_wide(
            *parts.matrices(parts.config.hidden, router=experts.sizes.total)
        )

    def route(self, h: Array, x: Array, context: TokenContext) -> Routing:
        h, x = self.attention_norm(h, x)
        h, x = self.mlp_norm(self.attention(h, context), x)
        return Routing(h, self.router(h)[0], x)

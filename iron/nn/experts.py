"""Mixtures of experts. Checkpoints hold three linear layers an expert, which transformers stacks."""

from typing import Any

import torch

# transformers' stacked tensors, and the layers that each is made of, in order.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_VARIATIONS = ("is_transposed", "has_bias", "has_post_expert_norm")


def can_unstack(module: torch.nn.Module) -> bool:
    """Tell whether this is the plain form of the experts that transformers' models share."""
    return (
        hasattr(module, "_apply_gate")
        and module.state_dict().keys() == STACKS.keys()
        and not any(getattr(module, variation, False) for variation in _VARIATIONS)
    )


class Experts(torch.nn.Module):
    """Takes the place of `stacked`, and its activation. The layers start without weights."""

    def __init__(self, stacked: Any) -> None:
        super().__init__()
        self.num_experts, hidden, inner = stacked.down_proj.shape
        sizes = {"gate_proj": (hidden, inner), "up_proj": (hidden, inner), "down_proj": (inner, hidden)}
        for index in range(self.num_experts):
            layers = {name: torch.nn.Linear(*size, bias=False, device="meta") for name, size in sizes.items()}
            self.add_module(str(index), torch.nn.ModuleDict(layers))
        for name in STACKS:
            delattr(stacked, name)
        self.activation = stacked
        self.stored_names: dict[str, str] = {}  # It gives each weight's name in its checkpoint.
        self.train(stacked.training)

    def forward(
        self, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: torch.Tensor
    ) -> torch.Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for index in top_k_index[top_k_index < self.num_experts].unique().tolist():
            tokens, slots = torch.where(top_k_index == index)
            expert: Any = self.get_submodule(str(index))
            x = hidden_states[tokens]
            gated = self.activation._apply_gate(torch.cat([expert.gate_proj(x), expert.up_proj(x)], -1))
            total.index_add_(0, tokens, expert.down_proj(gated).float() * top_k_weights[tokens, slots, None])
        return total.to(hidden_states.dtype)


def unstack(model: torch.nn.Module, path: str) -> None:
    model.set_submodule(path, Experts(model.get_submodule(path)))

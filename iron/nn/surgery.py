"""Finding a model's dense linear layers, and putting ours in their place."""

import copy
import sys
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from iron.formats.migrations import refuse_to_save
from iron.nn import source
from iron.nn.linear import Linear


def is_transposed(module: torch.nn.Module) -> bool:
    """Tell whether this is the Conv1D of GPT-2 and its kin: a linear layer that stores [in, out]."""
    utilities = sys.modules.get("transformers.pytorch_utils")
    return utilities is not None and type(module) is utilities.Conv1D


def is_linear(module: torch.nn.Module) -> bool:
    """Tell whether calling `module` computes `x @ weight.T + bias` and nothing else."""
    if not isinstance(module, torch.nn.Linear):
        return is_transposed(module)
    if isinstance(module, NonDynamicallyQuantizableLinear):  # MultiheadAttention's, which it never calls
        return False
    return type(module).forward is torch.nn.Linear.forward or _acts_linear(module)


def _acts_linear(module: torch.nn.Linear) -> bool:
    """Tries a subclass's own forward on small whole numbers: Falcon's is plain, a router's is not."""
    numbers = torch.arange(-5, 7, dtype=torch.bfloat16, device="cpu")
    x, weight = numbers[4:].view(2, 4), numbers.view(3, 4)
    bias = None if module.bias is None else numbers[:3]
    parameters = {"weight": weight} if bias is None else {"weight": weight, "bias": bias}
    if parameters.keys() != module.state_dict().keys():
        return False
    try:
        result = torch.func.functional_call(module, parameters, (x,))
        return result.dtype == x.dtype and torch.equal(result, torch.nn.functional.linear(x, weight, bias))
    except Exception:  # whatever it objects to, a plain layer would not have
        return False


def dtype_of(module: Any) -> torch.dtype:
    return module.weight.dtype


def output_heads(model: Any) -> set[torch.nn.Module]:
    heads = {module for name, module in model.named_modules() if name.rpartition(".")[2] == "lm_head"}
    if hasattr(model, "get_output_embeddings"):
        heads.add(model.get_output_embeddings())
    return heads - {None}


def replace(model: torch.nn.Module, layers: Mapping[torch.nn.Module, Linear]) -> None:
    """Swaps each key of `layers` for its value, wherever the model refers to it."""
    paths = {name: old for name, old in model.named_modules(remove_duplicate=False) if old in layers}
    for name, old in paths.items():
        parent, _, leaf = name.rpartition(".")
        setattr(model.get_submodule(parent), leaf, layers[old].train(old.training))
    for prefix, module in model.named_modules():
        if paths and hasattr(module, "save_pretrained"):
            source.remember(module, getattr(model, "name_or_path", getattr(module, "name_or_path", "")))
            _adapt_pretrained(module, {path.removeprefix(f"{prefix}.") for path in paths})
    for head in output_heads(model):
        if type(head) is torch.nn.Linear and _plain_strides not in head._forward_pre_hooks.values():
            head.register_forward_pre_hook(_plain_strides)


def _plain_strides(head: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
    """Given a prompt's last position as a slice, torch would copy a whole weight that needs no gradient."""
    return tuple(x.reshape(-1).view(x.shape) for x in inputs)


def _adapt_pretrained(model: Any, replaced: set[str]) -> None:
    """Stops transformers from tying a dense weight back into our layers, or saving a model without them."""

    def untied(ties: Mapping[str, str]) -> dict[str, str]:
        return {
            target: source
            for target, source in ties.items()
            if not {target.rpartition(".")[0], source.rpartition(".")[0]} & replaced
        }

    for attribute in ("all_tied_weights_keys", "_tied_weights_keys"):
        if isinstance(ties := getattr(model, attribute, None), Mapping):
            setattr(model, attribute, untied(ties))
    model.save_pretrained = _Saver(model)


class _Saver:
    """Stands in for `save_pretrained`. Holding the model would keep its weights until a full collection.

    The twin shares the model's layers, and outlives it in `load_model(a).save_pretrained(b)`.
    """

    def __init__(self, model: Any) -> None:
        self.__setstate__((model, _twin(model)))

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        from iron.nn.save import save_pretrained  # it needs transformers, which this module does not

        save_pretrained(self._current(), *args, **kwargs)

    def _current(self) -> Any:
        model = self._model()
        return self._twin if model is None else model

    def __getstate__(self) -> tuple[Any, Any]:
        return self._current(), self._twin

    def __setstate__(self, state: tuple[Any, Any]) -> None:
        self._model, self._twin = weakref.ref(state[0]), state[1]


def _twin(model: Any) -> Any:
    twin = copy.copy(model)
    vars(twin).pop("save_pretrained", None)
    return twin


_refuse_to_save = refuse_to_save  # Pickles of version 1 look for it here.

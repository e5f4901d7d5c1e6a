"""The custom ops `iron::linear` and `iron::linear_backward`.

An op's arguments cannot be Python objects, so a layer passes a handle: a tensor that holds a key to its
packed weight. To torch.compile that is an ordinary input, so layers of one shape share a graph.
"""

import secrets
import weakref
from typing import Any

import torch

from iron.errors import IronError, IronValueError
from iron.nn.stack import Projection
from iron.tensors import as_numpy, to_torch

_PROJECTIONS: dict[int, Projection] = {}


def new_handle(projection: Projection) -> torch.Tensor:
    """Make a handle, which keeps `projection` alive. Copies of it are valid for as long as it lives."""
    key = secrets.randbits(63)  # so that a handle saved by another process finds nothing
    with torch.inference_mode(False):
        handle = torch.tensor(key, dtype=torch.int64, device="cpu")
    _PROJECTIONS[key] = projection
    weakref.finalize(handle, _PROJECTIONS.pop, key)
    return handle


def _linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    try:
        stack, member = _PROJECTIONS[handle.item()]  # type: ignore[index]
    except KeyError:
        raise IronValueError(
            "iron::linear was given the handle of a layer that is not alive in this process; "
            "a traced or exported graph does not carry the packed weights"
        ) from None
    output = stack.run(as_numpy(x, "x"), member)
    if output.shape[-1] != out_features:
        raise IronValueError(f"out_features must be {output.shape[-1]}, but got {out_features}")
    return to_torch(output)


def _linear_backward(gradient: torch.Tensor, in_features: int) -> torch.Tensor:
    raise IronError(
        "iron.nn.Linear is for inference and has no backward pass; "
        "detach its input, or keep this layer dense, to train around it"
    )


def _fake_linear(x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
    return x.new_empty((*x.shape[:-1], out_features))


def _fake_linear_backward(gradient: torch.Tensor, in_features: int) -> torch.Tensor:
    return gradient.new_empty((*gradient.shape[:-1], in_features))


# Library costs a few microseconds a call; custom_op, or an autograd kernel in Python, several times that.
_library = torch.library.Library("iron", "DEF")
_library.define("linear(Tensor x, Tensor handle, SymInt out_features) -> Tensor")
_library.define("linear_backward(Tensor gradient, SymInt in_features) -> Tensor")
for _name, _real, _fake in (
    ("linear", _linear, _fake_linear),
    ("linear_backward", _linear_backward, _fake_linear_backward),
):
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    _library.impl(_name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"iron::{_name}", _fake, lib=_library)

linear = torch.ops.iron.linear.default


class LinearWithoutGradient(torch.autograd.Function):
    """Makes `backward` fail, where the bare op would silently cut the graph.

    The failure is an op of its own, because torch.compile traces the backward pass even if it never runs.
    """

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, handle: torch.Tensor, out_features: int) -> torch.Tensor:
        ctx.in_features = x.shape[-1]
        return linear(x, handle, out_features)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        return torch.ops.iron.linear_backward(gradient, ctx.in_features), None, None

"""A torch module over a QuantizedWeight."""

import warnings
from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch

from iron.errors import IronTypeError, IronValueError, IronWarning
from iron.formats import QuantizedWeight
from iron.formats.minifloat import round_to
from iron.nn import ops
from iron.nn.stack import Matmuls, Projection, Stack, StackMember
from iron.operators import DynamicInt8Matmul
from iron.operators.common.weights import expect_weight
from iron.tensors import as_dtype, as_numpy, to_torch


class Linear(torch.nn.Module):
    """`x @ weight.T + bias`, for inference, in x's dtype: bfloat16, float16 or float32.

    The layer keeps only a packed copy of `weight`. With `activations="int8"` each row of x is quantized.
    """

    in_features: int
    out_features: int
    dtype: torch.dtype  # Other code sees `weight` and `bias` in it. It follows `.to()`.
    projection: Projection
    handle: torch.Tensor  # `torch.ops.iron.linear` takes it. Casts and moves skip it: it is no buffer.

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: Any = None,
        *,
        activations: str | None = None,
        backend: str | None = None,
        target: str | None = None,
    ) -> None:
        super().__init__()
        weight, op = expect_weight(weight), Matmuls(activations, backend, target).preferred()
        stack = Stack([StackMember.pack(op, weight, None if bias is None else as_numpy(bias, "bias"))])
        self._hold(Projection(stack, 0), torch.get_default_dtype())

    @classmethod
    def from_projection(cls, projection: Projection, dtype: torch.dtype) -> Self:
        """Make a layer over weights that are packed already, and perhaps shared with other layers."""
        layer = cls.__new__(cls)
        torch.nn.Module.__init__(layer)
        layer._hold(projection, dtype)
        return layer

    def _hold(self, projection: Projection, dtype: torch.dtype) -> None:
        self.projection, self.dtype = projection, dtype
        self.out_features, self.in_features = projection.shape
        self.handle = ops.new_handle(projection)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if not isinstance(input, torch.Tensor):
            raise IronTypeError(f"input must be a torch tensor, but got {type(input).__name__}")
        if input.requires_grad and torch.is_grad_enabled():
            return ops.LinearWithoutGradient.apply(input, self.handle, self.out_features)
        return ops.linear(input, self.handle, self.out_features)

    @property
    def scheme(self) -> str:
        return self.projection.stack.packed.scheme

    @property
    def activations(self) -> str | None:
        return "int8" if isinstance(self.projection.stack.op, DynamicInt8Matmul) else None

    @property
    def backend(self) -> str:
        return self.projection.stack.op.backend

    @property
    def weight(self) -> "WeightView":
        return WeightView(self)

    @property
    def bias(self) -> torch.Tensor | None:
        """This is a copy, since the bias that counts is packed with the weight."""
        stack, member = self.projection
        bias = stack.biases[member]
        return None if bias is None else torch.from_numpy(bias).to(self.dtype, copy=True)

    def dequantize(self) -> torch.Tensor:
        """Return the weight as a dense [out_features, in_features] tensor, for inspection."""
        stack, member = self.projection
        dense: np.ndarray = stack.op.unpack(stack.packed)[0]
        return to_torch(round_to(dense[stack.rows[member]], as_dtype(self.dtype)))

    def extra_repr(self) -> str:
        stack, member = self.projection
        fields = {
            "in_features": self.in_features,
            "out_features": self.out_features,
            "bias": stack.biases[member] is not None,
            "scheme": self.scheme,
            "group_size": stack.group_sizes[member],
            "activations": self.activations,
            "fused": len(stack.rows) if len(stack.rows) > 1 else None,
        }
        return ", ".join(f"{name}={value}" for name, value in fields.items() if value is not None)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(torch.empty(0, dtype=self.dtype, device="cpu")).dtype
        return super()._apply(fn, recurse)

    def get_extra_state(self) -> Projection:
        return self.projection

    def set_extra_state(self, state: Projection) -> None:
        if not isinstance(state, Projection) or state.shape != self.projection.shape:
            given = f"one of shape {state.shape}" if isinstance(state, Projection) else type(state).__name__
            raise IronValueError(
                f"expected a packed weight of shape {self.projection.shape}, but got {given}"
            )
        self._hold(state, self.dtype)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "handle"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.handle = ops.new_handle(self.projection)


class WeightView:
    """Stands in for a dense weight in model code that reaches past a layer's `forward`.

    Most such code wants only the dtype, device or shape, which cost nothing. The rest, such as Mamba's
    `dt_proj.weight @ x`, gets a temporary dense copy.
    """

    requires_grad = False
    ndim = 2

    def __init__(self, layer: Linear) -> None:
        self._layer = layer

    @property
    def dtype(self) -> torch.dtype:
        return self._layer.dtype

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def shape(self) -> torch.Size:
        return torch.Size((self._layer.out_features, self._layer.in_features))

    def __repr__(self) -> str:
        return f"WeightView({self._layer!r})"

    def _dense(self) -> torch.Tensor:
        warnings.warn(
            "the values of an iron.nn.Linear's weight were read directly: each read dequantizes the layer, "
            "which is slow, and writes to the result are lost",
            IronWarning,
            stacklevel=3,
        )
        return self._layer.dequantize()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(f"the weight of an iron.nn.Linear has no attribute {name!r}")
        return getattr(self._dense(), name)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._dense()[index]

    def __matmul__(self, other: torch.Tensor) -> torch.Tensor:
        return self._dense() @ other

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        def dense(value: Any) -> Any:
            if type(value) in (list, tuple):
                return type(value)(map(dense, value))
            return value._dense() if isinstance(value, cls) else value

        return function(*dense(args), **{name: dense(value) for name, value in (kwargs or {}).items()})

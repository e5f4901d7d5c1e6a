"""What `Linear.weight` returns."""

import warnings
from collections.abc import Callable
from typing import Any, Protocol

import torch

from iron.errors import IronWarning


class Layer(Protocol):
    in_features: int
    out_features: int
    dtype: torch.dtype

    def dequantize(self) -> torch.Tensor: ...


class WeightView:
    """Stands in for a dense weight in model code that reaches past a layer's `forward`.

    Most such code wants only the dtype, device or shape, which cost nothing. The rest, such as Mamba's
    `dt_proj.weight @ x`, gets a temporary dense copy.
    """

    requires_grad = False
    ndim = 2

    def __init__(self, layer: Layer) -> None:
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

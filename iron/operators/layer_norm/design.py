from iron.formats.dtypes import BF16
from iron.program import Array


def design(x: Array, weight: Array, bias: Array | None, eps: float) -> Array:
    """It is a formula, of three trips through x: for the mean, for the variance, and for the result."""
    centred = x - x.mean(-1, keepdims=True)
    variance = (centred * centred).mean(-1, keepdims=True)
    # A variance that overflows would make the scale zero. The second term makes it NaN instead.
    scale = (variance + eps) ** -0.5 + (variance - variance)
    y = centred * scale * weight
    result: Array = (y if bias is None else y + bias).astype(BF16)
    return result

"""GLU, against float64."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.arrays import layouts
from support.numerics import BF16, WIDE, bf16_ulps, cast, every_value, leading_axes, normal, seeds, wide

from iron.errors import IronValueError
from iron.operators import GLU

each_activation = pytest.mark.parametrize("activation", ["silu", "gelu"])


def assert_gated(y, gate, up, activation):
    g = wide(gate)
    inner = g / 2 if activation == "silu" else np.sqrt(2 / np.pi) * (g + 0.044715 * g**3)
    exact = g * (1 + np.tanh(inner)) / 2 * wide(up)
    assert ((bf16_ulps(y, exact) <= 2) | (np.abs(wide(y) - exact) <= 2.0**-12 * np.abs(wide(up)))).all()


@each_activation
@pytest.mark.parametrize("dtype", WIDE.values(), ids=WIDE)
def test_every_gate(dtype, activation, on):
    gate = every_value(dtype)
    gate = gate[np.abs(wide(gate)) < 3.38e38]
    up = cast(np.random.default_rng(0).uniform(0.5, 1, gate.shape), dtype)
    assert_gated(GLU(activation, **on)(gate, up), gate, up, activation)


@each_activation
def test_every_up_beside_the_gates_that_matter(activation, place):
    gates = every_value(BF16)
    gate, up = np.meshgrid(
        gates[(np.abs(wide(gates)) > 2.0**-4) & (np.abs(wide(gates)) < 16)], gates[0x3F80:0x4000]
    )
    for power in (1, -(2.0**100), 2.0**-100):
        scaled = cast(wide(up) * power, BF16)
        assert_gated(GLU(activation, **place)(gate, scaled), gate, scaled, activation)


@each_activation
def test_what_is_not_finite_stays_so(activation, on):
    nan = np.array([0x7FC0, 0xFFC0], np.uint16).view(BF16)
    gate, up = (
        cast([np.inf, -np.inf, *nan, 1, -1e30, 3e38], BF16),
        cast([2, 2, 0, 1, np.inf, np.nan, -2], BF16),
    )
    y = wide(GLU(activation, **on)(gate, up))
    assert not np.isfinite(y).any() and list(y[[0, 4, 6]]) == [np.inf, np.inf, -np.inf]


@given(leading_axes, st.integers(0, 1500), layouts, seeds)
def test_the_halves_of_any_product(place, rows, width, layout, seed):
    gate, up = np.split(layout(normal((*rows, 2 * width), BF16, seed)), 2, axis=-1)
    assert_gated(GLU(**place)(gate, up), gate, up, "silu")


@each_activation
def test_against_torch(activation, place):
    torch = pytest.importorskip("torch")
    gate, up, functional = 3 * torch.randn(5, 300), torch.randn(5, 300), torch.nn.functional
    active = functional.silu(gate) if activation == "silu" else functional.gelu(gate, approximate="tanh")
    torch.testing.assert_close(GLU(activation, **place)(gate, up).float(), active * up, rtol=2**-6, atol=1e-5)


def test_mistakes():
    with pytest.raises(IronValueError, match=r"silu.*gelu.*relu"):
        GLU("relu")
    with pytest.raises(IronValueError, match=r"up must.*\(2, 8\).*\(2, 9\)"):
        GLU()(normal((2, 8)), normal((2, 9)))

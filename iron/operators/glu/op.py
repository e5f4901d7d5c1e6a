from typing import Any

import numpy as np

from iron.formats.checks import one_of
from iron.formats.dtypes import BF16, NAMES, WIDE
from iron.formats.minifloat import round_to, to_float64
from iron.operators.common.accuracy import Verdict
from iron.operators.common.arrays import operand, sample
from iron.operators.common.base import Case
from iron.operators.forms.records import declare_with_records
from iron.operators.glu import fusion  # noqa: F401 - Importing it adds its rule.
from iron.operators.glu.design import design
from iron.operators.glu.reference import glu
from iron.operators.rows.accuracy import TINY, share_of, ulp
from iron.operators.rows.task import RowsOperator, alike, streamed
from iron.program import Array, Plan


class GLU(RowsOperator):
    """`op(gate, up)`: activation(gate) * up, as bf16. Within 2 ulp, or 2^-12 of |up|.

    The activation is "silu", "gelu" in its tanh form, or "gelu_erf".
    """

    name = "glu"
    tries_extremes = True
    cases = (
        Case("silu"),
        Case("gelu", {"activation": "gelu"}),
        Case("silu, f16", variant={"gate": "f16", "up": "f16"}),
        Case("gelu, f32", {"activation": "gelu"}, {"gate": "f32", "up": "f32"}),
    )

    def __init__(self, activation: str = "silu", **placement: Any) -> None:
        super().__init__(**placement)
        self.activation = one_of(activation, "activation", ("silu", "gelu", "gelu_erf"))

    def _plan(self, plan: Plan, gate: Array, up: Array) -> Array:
        gate = operand(gate, "gate", WIDE)
        up = alike(up, "up", gate, "gate")
        y = plan.output(gate.shape, BF16)
        sources, streams = streamed(plan, gate, up)
        declare_with_records(plan, self, design(gate, up, streams, self.activation), sources, (y,))
        return y

    def _reference(self, gate: np.ndarray, up: np.ndarray) -> np.ndarray:
        return round_to(glu(gate, up, self.activation), BF16)

    def _check(self, results: tuple[np.ndarray, ...], gate: np.ndarray, up: np.ndarray) -> Verdict:
        exact = glu(gate, up, self.activation)
        # A subnormal `up` may count as zero.
        flushed = 2 * TINY * (1 + np.abs(to_float64(gate)))
        allowed = np.maximum(2 * ulp(exact), 2.0**-12 * np.abs(to_float64(up))) + flushed
        return Verdict(share_of(allowed, results[0], exact), 1, "of the bound")

    def variant(self, gate: np.ndarray, up: np.ndarray) -> dict[str, Any]:
        return {"gate": NAMES[gate.dtype], "up": NAMES[up.dtype]}

    def example(
        self, shape: tuple[int, int], seed: int = 0, gate: str = "bf16", up: str = "bf16"
    ) -> tuple[np.ndarray, np.ndarray]:
        return sample(shape, gate, seed), sample(shape, up, seed + 1)

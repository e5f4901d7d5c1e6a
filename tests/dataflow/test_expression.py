import operator

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from iron.dataflow.expression import Slots, evaluate, maximum, minimum, parameter
from iron.errors import IronTypeError

P, Q = parameter(0, "position"), parameter(1, "count")
VALUES = (37, -5)
_SMALL = st.integers(-9, 9)


def _combined(inner):
    both = st.sampled_from([(f, f) for f in (operator.add, operator.sub, operator.mul)])
    both |= st.sampled_from([(minimum, min), (maximum, max)])
    divide = st.sampled_from([operator.floordiv, operator.mod])
    return st.builds(lambda f, a, b: (f[0](a[0], b[0]), f[1](a[1], b[1])), both, inner, inner) | st.builds(
        lambda f, a, n: (f(a[0], n), f(a[1], n)), divide, inner, _SMALL.filter(bool)
    )


@given(st.recursive(st.sampled_from([(P, 37), (Q, -5)]) | _SMALL.map(lambda n: (n, n)), _combined))
def test_the_arithmetic_is_pythons(pair):
    expression, expected = pair
    assert evaluate(expression, VALUES) == expected
    constant, slot = (slots := Slots()).add(expression)
    assert constant + slots.table(VALUES)[slot] == expected


def test_like_terms_cancel_and_share_a_slot():
    assert (P + 1 - P, (8 * P + 6) % 4, np.int64(2) * P - P - P) == (1, 2, 0)
    slots = Slots()
    _, slot = slots.add(64 * P)
    assert (slots.add(64 * P + 5), slots.add(64 * (P + 1)), slots.add(9)) == ((5, slot), (64, slot), (9, 0))
    assert len({P - 1, P - 2, P + Q - Q - 1}) == 2


@pytest.mark.parametrize(
    "use", [bool, int, float, range, np.asarray, lambda p: p == 0, lambda p: p != Q, lambda p: p < 3]
)
def test_nothing_can_branch_on_a_parameter(use):
    with pytest.raises(IronTypeError, match=r"2 \* position - 1 is not known while a program is traced"):
        use(2 * P - 1)

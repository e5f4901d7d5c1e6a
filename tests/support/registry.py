"""Parameters that cover whatever the registry holds."""

import functools
import re

import numpy as np
import pytest

from iron.dataflow.query import calls
from iron.operators import OPERATORS

each_operator = pytest.mark.parametrize("operator", OPERATORS.values(), ids=OPERATORS)
each_case = pytest.mark.parametrize(
    ("operator", "case"),
    [
        pytest.param(operator, case, id=f"{name}: {case.label}")
        for name, operator in OPERATORS.items()
        for case in operator.cases
    ],
)


def example(operator, shape=(37, 384), case=None, seed=0, **placement):
    """An operator and its inputs; by default those of its first case."""
    case = case or operator.cases[0]
    op = operator(**case.options, **placement)
    return op, op.example(shape, seed, **case.variant)


def kernel_names(op, inputs):
    return {call.kernel.name for design in op.designs(*inputs) for call in calls(design.image)}


@functools.cache
def leading_cases(operator):
    """The first case, and each later one that brings a kernel function of its own."""
    seen, leading = set(), []
    for case in operator.cases:
        names = kernel_names(*example(operator, case=case, backend="sim"))
        names = {re.sub(r"^(rows_[a-z]+)_.*", r"\1", name) for name in names}  # without its dtypes
        names = {re.sub(r"_(gemv|gemm|expand)_.*?(_slice)?$", r"_\1\2", name) for name in names}  # or format
        if not names <= seen:
            leading.append(case)
        seen |= names
    return leading


def trial_designs(op, *inputs):
    """The dispatches that certify the image of this call."""
    return [design for trial in op.trials(*inputs) for design in op.designs(*trial.inputs)]


def map_arrays(change, inputs):
    return tuple(change(each) if isinstance(each, np.ndarray) else each for each in inputs)


def as_out(arrays):
    """What `out=` takes for these results."""
    return arrays[0] if len(arrays) == 1 else tuple(arrays)

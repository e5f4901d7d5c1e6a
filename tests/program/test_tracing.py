"""A program gives what its plain function gives, or a clear error, whatever Python the function has."""

import copy
import gc
import json
import math
import numbers
import pickle
import weakref

import numpy as np
import pytest
import torch
from support.folds import SumAndDifference
from support.host_designs import WORDS, words
from support.numerics import BF16, assert_identical, normal

from iron import Array, IronError, Program
from iron.errors import IronTypeError, IronValueError
from iron.operators import OPERATORS, Cast, ConvertFP8

OP = SumAndDifference(backend="cpu")
X = np.ones((2, WORDS), np.uint32)


def caught(look):
    try:
        return look()
    except Exception:
        return False


def is_exactly_int(x, n):
    return x[0] if type(n) is int else x[1:]


VALUE_LOOKS = """
    x[0, 0] == 1; x[0, 0] != 1; x[0, 0] < 2; x[0, 0]; not x[0, 0]; int(x[0, 0]); float(x[0, 0]); 1 in x
    x[0, 0] in {1}; x[0, 0] in [1]; {1: True}.get(x[0, 0]); str(x[0, 0]) == "1"; f"{x[0, 0]:d}" == "1"
    x.any(); x.tolist(); x[0, 0].item(); hasattr(x, "T"); getattr(x, "flags", None); np.array_equal(x, x)
    caught(lambda: bool(x[0, 0])); caught(lambda: x.all()); [True, True][x[0, 0]]; max(x[0]) == 1
    n == 1; n != 1; 1 == n; n == 1.0; n < 2; n; n in {0, 1}; n in [1]; n in range(2); {1: True}.get(n)
    str(n) == "1"; f"{n}" == "1"; "%d" % n == "1"; repr(n) == "1"; hash(n) == 1; n.bit_length(); n & 1; abs(n)
    hasattr(n, "real"); n / 1 == 1; n * 0.5; math.sqrt(n); np.int64(n); [0, 1][n]; (n, 0) == (1, 0)
    caught(lambda: n > 0); caught(lambda: int(n)); json.dumps(n) == "1"; np.isscalar(n) and n; min(n, 5)
    x[:n].shape == (1, WORDS); x[:n].shape[0] in {1}; len(x[:n]); x[:n].size == WORDS; copy.copy(n) == 1
"""
KIND_LOOKS = """
    isinstance(n, int); isinstance(n, numbers.Integral); isinstance(n, np.integer); isinstance(n + 1, int)
    isinstance(n, float); n is None; n == None; n == "one"; n == n; np.isscalar(n); isinstance(n, tuple)
    isinstance(x, np.ndarray); isinstance(x, torch.Tensor); torch.is_tensor(x); isinstance(x, list)
    isinstance(OP(x, x)[0], np.ndarray); isinstance(x[0], np.ndarray); hasattr(x, "shape"); hasattr(x, "nope")
"""


def each_look(text):
    return pytest.mark.parametrize(
        "look", [each.strip() for each in text.strip().replace("\n", ";").split(";")]
    )


def branching_on(look):
    return eval(f"lambda x, n: x[0] if ({look}) else x[1:]", {"json": json, "numbers": numbers, **globals()})


@each_look(VALUE_LOOKS)
def test_a_look_at_a_value_is_refused(look):
    function = branching_on(look)
    with pytest.raises(TypeError if "json" in look else IronError):
        Program(function)(X, 1)


@each_look(KIND_LOOKS)
def test_a_look_at_a_kind_gets_the_plain_answer(look):
    function = branching_on(look)
    program = Program(function)
    for x, n in [(X, 1), (X, np.int64(1)), (torch.tensor(X), 0), (X, 2)]:
        assert program(x, n).shape == function(x, n).shape


def test_a_test_of_the_exact_type_is_refused_for_an_int_and_right_for_a_float():
    with pytest.raises(IronTypeError, match=r"use isinstance\(n"):
        Program(is_exactly_int)(X, 1)
    assert Program(lambda x, f: x[0] if type(f) is float else x)(X, 0.5).shape == (WORDS,)


@each_look(
    """
    n > 1; n == 0.5; n in {0.5}; n; math.sqrt(n) > 1; str(n) == "0.5"; int(n); 2 * n + 1 > 3; n.is_integer()
    np.exp(n) > 2; np.float32(n) > 1; json.dumps(n) == "0.5"; math.copysign(1, n) > 0; isinstance(n, float)
    round(n); n ** 2 > 1; np.array([n]).sum() > 1; copy.copy(n) > 1; divmod(3, n + 1)[0] > 1
    """
)
def test_a_look_at_a_float_gets_the_plain_answer(look):
    function = branching_on(look)
    program = Program(function)
    for n in (0.5, 2.0, 0.0, -0.0, 0.5, np.float64(2)):
        assert program(X, n).shape == function(X, n).shape


@pytest.mark.parametrize("operator", [ConvertFP8, Cast])
def test_a_float_argument_changes_without_tracing_again(anywhere, operator):
    op, x, calls = operator("e4m3", **anywhere), normal((2, 64), BF16), []

    @Program
    def scaled(x, scale):
        calls.append(1)
        return op(x, scale / 2), 3 * scale

    for scale in (0.5, 0.013, 2.0, -7.25):
        y, tripled = scaled(x, scale)
        assert_identical(y, op(x, scale / 2))
        assert tripled == 3 * scale
    with pytest.raises(IronValueError, match="scale must be a finite"):
        scaled(x, math.inf)
    assert scaled.cost(x, 0.25).dispatches == 1
    assert len(calls) == 1


def test_a_division_by_zero_or_a_huge_product_is_named():
    for function in (lambda x, n: x[n % 0], lambda x, n: x[n // 0], lambda x, n: x[1 % (n - 7)]):
        with pytest.raises(IronValueError, match="by zero"):
            Program(function)(X, 7)
    with pytest.raises(IronValueError, match="does not fit 64 bits"):
        Program(lambda x, n: OP(x[n * n * n * n % 2], x[0]))(X, 1 << 30)


class Layer:
    def __init__(self, k=1):
        self.bias = np.full(WORDS, k, np.uint32)

    @Program
    def forward(self, x):
        return OP(x[0], self.bias)[0]

    first = Program(lambda self, x: x[0])
    second = Program(lambda self, x: x[1:])


@pytest.mark.parametrize("change", ["in place", "rebound", "derived", "an Array", "a float"])
def test_what_a_program_closes_over_is_fixed_by_its_first_call(change):
    held = {"bias": np.ones(WORDS, np.uint32), "state": Array(X), "scale": 2.0}
    widen, y = ConvertFP8("f32", backend="cpu"), normal(64, BF16)

    def function(x):
        bias = held["bias"] + 1 if change == "derived" else held["bias"]
        return OP(OP(x[0], bias)[0], held["state"][0])[0], widen(y, held["scale"])

    program = Program(function)
    before = program(X)
    if change in ("in place", "derived"):
        held["bias"] *= 5
    else:
        held.update(
            {"rebound": {"bias": 5 * X[0]}, "an Array": {"state": Array(5 * X)}}.get(change, {"scale": 3.0})
        )
    for old, same in zip(before, program(X), strict=True):
        assert_identical(old, same)
    with pytest.raises(IronValueError, match="has changed since its first call"):
        program(X[:1])
    program.clear()
    for rows in (1, 2):
        for result, expected in zip(program(X[:rows]), function(X[:rows]), strict=True):
            assert_identical(result, np.asarray(expected))


def test_constants_may_depend_on_the_shapes():
    program = Program(lambda x: OP(x, np.full(x.shape, len(x), np.uint32))[0])
    for rows in (1, 2, 3):
        assert (program(words(rows, WORDS)) == words(rows, WORDS) + rows + 1).all()


def test_a_method_follows_pythons_rules():
    class Overriding(Layer):
        def forward(self, x):
            return super().forward(x) + 100

    class Nested(Layer):
        @Program
        def forward(self, x):
            return OP(super().forward(x), x[0])[0]

    overriding, layer = Overriding(), Layer()
    assert [overriding.forward(X)[0], overriding.forward(X)[0], Nested().forward(X)[0]] == [103, 103, 5]
    assert (layer.first(X).shape, layer.second(X).shape) == ((WORDS,), (1, WORDS))
    assert layer.forward(X)[0] == 3
    for other in (copy.copy(layer), copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        other.bias = 50 * layer.bias
        assert other.forward(X)[0] == 52


def test_a_method_does_not_keep_its_instance_alive():
    layer = Layer()
    layer.forward(X)
    alive = weakref.ref(layer)
    del layer
    gc.collect()
    assert alive() is None
    assert [Layer(k).forward(X)[0] for k in (1, 2, 3)] == [3, 4, 5]


def test_a_method_of_a_class_with_slots_needs_a_weak_reference():
    members = {"forward": Program(lambda self, x: x)}
    with pytest.raises(IronTypeError, match="__weakref__"):
        type("Slotted", (), {"__slots__": (), **members})().forward(X)
    assert_identical(type("Slotted", (), {"__slots__": ("__weakref__",), **members})().forward(X), X)


@pytest.mark.parametrize("operator", OPERATORS.values())
def test_a_mistyped_option_is_named(operator):
    with pytest.raises(IronTypeError, match=f"{operator.__name__} has no option 'taget'; it has .*target"):
        operator(**operator.cases[0].options, taget="npu1")

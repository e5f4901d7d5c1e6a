import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import golden

from iron.errors import IronValueError
from iron.formats.minifloat import ELEMENTS, round_to
from iron.formats.mx import SCALE_RULES, dequantize_mx, quantize_mx

every_element = pytest.mark.parametrize("element", ELEMENTS)
every_rule = pytest.mark.parametrize("rule", SCALE_RULES)


@every_element
@pytest.mark.parametrize("rule", ["floor", "rceil", "ceil", "even"])
def test_rules_match_torchao(element, rule):
    vectors = golden.vectors(f"mx_{element}")
    plain = [not row.startswith("special") for row in golden.edge_rows(f"mx_{element}")]
    for dtype in ("f32", "bf16"):
        for case, rows in [(f"random.{dtype}", slice(None)), (f"edge.{dtype}", plain)]:
            codes, scales = quantize_mx(vectors[f"{case}.x"][rows], element, rule)
            assert_array_equal(scales, vectors[f"{case}.{rule}.scales"][rows])
            assert_array_equal(codes, vectors[f"{case}.{rule}.codes"][rows])


@every_element
@pytest.mark.parametrize("case", ["edge.f32", "edge.bf16", "random.f32"])
def test_floor_matches_gfloat_on_tiny_blocks_too(element, case):
    vectors = golden.vectors(f"mx_{element}")
    finite = np.isfinite(vectors[f"{case}.x"].astype(np.float32)).all(axis=1)
    values = dequantize_mx(*quantize_mx(vectors[f"{case}.x"][finite], element, "floor"), element)
    assert_array_equal(values, vectors[f"{case}.gfloat.dequant"][finite])


@every_element
def test_every_code_decodes(element):
    vectors = golden.vectors(f"mx_{element}")
    values = dequantize_mx(vectors["decode.codes"], vectors["decode.scales"], element)
    assert_array_equal(round_to(values, np.float32), vectors["decode.dequant"])


def test_amax_rule_matches_the_combine_vectors():
    vectors = golden.vectors("combine_quantize")
    codes, scales = quantize_mx(vectors["out"], "e4m3", "amax")
    assert_array_equal(scales, vectors["scales"])
    assert_array_equal(codes, vectors["q"])


@every_element
@every_rule
def test_special_blocks(element, rule):
    spec = ELEMENTS[element]
    x = np.ones((3, 32), np.float32)
    x[0], x[1, 0], x[2, 0] = -0.0, np.nan, -np.inf
    codes, scales = quantize_mx(x, element, rule)
    values = dequantize_mx(codes, scales, element)

    assert scales[0] == 0 and np.signbit(values[0]).all() and not values[0].any()
    if rule == "amax" and element != "e2m1":
        assert scales[1] == 127
        assert_array_equal(values[1], x[1])
    else:
        assert scales[1] == 255 and (codes[1] == (0 if element == "e2m1" else 0x7F)).all()
    assert scales[2] == (254 if rule == "amax" else 255 - spec.emax)
    assert values[2, 0] == -spec.largest * 2.0 ** (int(scales[2, 0]) - 127)


@every_element
@pytest.mark.parametrize("shape", [(2, 3, 45), (1,), (0, 32), (3, 0)])
def test_a_short_block_acts_as_if_padded_with_zeros(element, shape):
    x = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -shape[-1] % 32)])
    (codes, scales), (full_codes, full_scales) = quantize_mx(x, element), quantize_mx(padded, element)
    assert codes.shape[-1] == -(-shape[-1] * ELEMENTS[element].bits // 8)
    assert_array_equal(codes, full_codes[..., : codes.shape[-1]])
    assert_array_equal(scales, full_scales)


def test_bad_arguments():
    with pytest.raises(IronValueError, match=r"floor.*'round'"):
        quantize_mx(np.ones(32), "e4m3", "round")
    with pytest.raises(IronValueError, match=r"\[2\].*\[1\]"):
        dequantize_mx(np.ones(64, np.uint8), np.ones(1, np.uint8), "e4m3")

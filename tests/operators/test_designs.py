"""Shapes and data live in the runtime sequence, so that few images and instruction streams are built."""

import re

import numpy as np
import pytest
from support.numerics import BF16, F32, normal
from support.processes import finish, start_python
from support.registry import each_case, each_operator, example, trial_designs
from support.weights import FORMATS, INTEGER_FORMATS, random_weight

from iron.backends import get_backend
from iron.dataflow import check
from iron.operators import (
    BlockFloatMatmul,
    CombineBackwardMX,
    ConvertFP8,
    DequantI32,
    DynamicInt8Matmul,
    GemmI8,
    QuantizeI8,
    QuantizeMX,
    WeightOnlyMatmul,
)

# Hidden size, the width of keys and values, the MLP's width, and the vocabulary.
MODELS = {
    "Llama 3.2 1B": (2048, 512, 8192, 128256),
    "Llama 3 8B": (4096, 1024, 14336, 128256),
    "Qwen2.5 0.5B": (896, 128, 4864, 151936),
}


def without_sequence(text):
    rest, count = re.subn(r"    aie\.runtime_sequence.*?\n    }\n", "", text, flags=re.DOTALL)
    assert count == 1
    return rest


@each_case
def test_two_shapes_differ_only_in_the_runtime_sequence(operator, case, target):
    width = 96 if operator is BlockFloatMatmul else 100  # It multiplies a ragged K in int8.
    op, small = example(operator, (3, width), case, target=target)
    large = op.example((1100, 640), **case.variant)
    assert op.mlir(*small) != op.mlir(*large)
    assert without_sequence(op.mlir(*small)) == without_sequence(op.mlir(*large))
    assert f"aie.device({target})" in op.mlir(*small)


@each_case
def test_a_trial_runs_on_the_same_image(operator, case):
    op, inputs = example(operator, case=case)
    assert {d.image for d in trial_designs(op, *inputs)} == {d.image for d in op.designs(*inputs)}


@each_operator
def test_designs_lists_what_a_call_runs(operator, monkeypatch):
    op, inputs = example(operator, (700, 512), backend="sim", num_aie_columns=1, num_channels=1)
    ran = []
    monkeypatch.setattr(get_backend("sim"), "simulate", lambda design, _: ran.append(design))
    op(*inputs)
    assert ran == op.designs(*inputs)
    assert set(ran) <= set(op.all_designs(*inputs))


@each_operator
@pytest.mark.variants
@pytest.mark.first(4)
def test_a_call_after_compile_builds_nothing(operator, place, monkeypatch):
    op, inputs = example(operator, tile_size=3000, **place)
    op.compile(*inputs)
    monkeypatch.setattr("subprocess.Popen", lambda command, **_: pytest.fail(f"ran {command}"))
    assert op.check(op(*inputs), *inputs).ok


@pytest.mark.parametrize(
    ("matmul", "kind"),
    [(WeightOnlyMatmul, kind) for kind in FORMATS] + [(DynamicInt8Matmul, kind) for kind in INTEGER_FORMATS],
)
@pytest.mark.first(4)
def test_two_images_serve_every_layer_of_three_models(matmul, kind, target):
    """Each real K with a small N, and each real N with a small K, so that little is packed."""
    op, images = matmul(target=target), {1: set(), 40: set()}
    for hidden, keys, mlp, _ in MODELS.values():
        for shape in [(32, hidden), (32, mlp), (keys, 128), (hidden, 128), (mlp, 128)]:
            packed = op.repack(
                random_weight(shape, **FORMATS[kind]), normal(keys) if shape[0] == keys else None
            )
            for rows, seen in images.items():
                seen.update(d.image for d in op.designs(np.zeros((rows, shape[1]), BF16), packed))
    assert [len(seen) for seen in images.values()] == [1, 1]


@pytest.mark.parametrize("matmul", [WeightOnlyMatmul, DynamicInt8Matmul])
def test_the_largest_layers_pass_the_design_checks(matmul, target):
    op, (hidden, _, mlp, _), vocabulary = (
        matmul(target=target),
        MODELS["Llama 3 8B"],
        MODELS["Qwen2.5 0.5B"][3],
    )
    images = set()
    for n, k in [(hidden, mlp), (vocabulary, 128)]:
        for design in op.all_designs(np.zeros(k, BF16), op.repack(random_weight((n, k)))):
            check(design)
            images.add(design.image)
    assert len(images) == 2


@pytest.mark.parametrize("matmul", [WeightOnlyMatmul, DynamicInt8Matmul])
def test_no_row_count_needs_a_new_image(matmul, target):
    op = matmul(target=target)
    packed = op.repack(random_weight((100, 256)))
    used = {
        d.image
        for rows in (*range(10), 127, 128, 129, 1000)
        for d in op.designs(np.zeros((rows, 256), BF16), packed)
    }
    assert len(used) == 2 and used == {d.image for d in op.all_designs(np.zeros(256, BF16), packed)}


def test_no_row_count_needs_a_new_gemm_i8_image():
    op, b = GemmI8(), np.zeros((100, 256), np.int8)
    designs = [d for rows in (0, 1, 129, 700) for d in op.designs(np.zeros((rows, 256), np.int8), b)]
    assert len({d.image for d in designs}) == 1


@pytest.mark.parametrize("operator", [QuantizeMX, QuantizeI8])
def test_any_length_runs_on_one_image(operator):
    op = operator(num_aie_columns=1)
    (image,) = {design.image for design in op.all_designs(np.zeros((1, 256), BF16))}
    for rows in (1, 33, 100, 1000, 5000, 20001):
        assert {design.image for design in op.designs(np.zeros((rows, 256), BF16))} == {image}


def test_a_scale_and_routing_are_data():
    op, x = ConvertFP8("e4m3"), normal(100)
    assert op.designs(x, 1.0) == op.designs(x, -0.37)
    op, dout, weights = CombineBackwardMX(), normal((1, 4, 64), BF16), np.ones((1, 4, 2), F32)
    assert op.designs(dout, np.int32([[0, 1, 7]]), weights) == op.designs(dout, np.int32([[-1] * 3]), weights)


@pytest.mark.parametrize("shape", [(512, 576), (1, 32), (999, 4128)])
def test_only_the_last_object_has_padding(shape, target):
    op = DequantI32(target=target)
    inputs = op.example(shape)
    cost, an_object = op.cost(*inputs), 2 * 4096 * (4 + 2 + 2 / 32)
    assert cost.dispatches == 1 and 0 <= cost.dram_bytes - op.traffic(*inputs) < an_object


@pytest.mark.extensive
def test_the_text_is_the_same_in_every_process():
    code = """
        from iron.operators import OPERATORS
        from support.registry import example
        for op, inputs in map(example, OPERATORS.values()):
            print(op.mlir(*inputs))
    """
    first, second = (start_python(code, PYTHONHASHSEED=seed) for seed in (1, 2))
    assert finish(first) == finish(second)

"""No dispatch is modelled at over 1 s, since the driver resets one after 2 s."""

from collections import Counter
from functools import partial

import numpy as np
import pytest
from support import real_shapes
from support.numerics import assert_identical
from support.registry import each_operator

import iron.llm
from iron import Array, Program
from iron.operators import Attention
from iron.program import CoreStep, dispatch, watchdog
from iron.program.compile import for_npu


def test_long_attention_is_cut_between_its_waves_by_the_size_of_its_cache(monkeypatch):
    op = Attention(backend="sim", target="npu1")
    q, k, v = op.example((64, 128), tokens=40)

    def attend(capacity):
        keys, values = (Array(np.resize(each, (capacity, *each.shape[1:]))) for each in (k, v))
        return Program(lambda q, end: op(q, keys[:end], values[:end]))

    q = np.tile(q, (1, 4, 1))
    for module in (watchdog, dispatch):
        monkeypatch.setattr(module, "MAX_SECONDS", 0.1)
    small, large = attend(64), attend(1 << 16)
    assert small.cost(q, 64).dispatches == 1 < large.cost(q, 64).dispatches
    assert_identical(large(q, 64), small(q, 64))


@pytest.mark.parametrize("name", ["RMSNorm", "Softmax", "LayerNorm"])
@pytest.mark.first(1)
def test_rows_are_cut_only_where_the_cores_keep_nothing(name, monkeypatch):
    """`sim` starts each dispatch on junk. Rows this wide take several waits, with a scan before them."""
    make = partial(getattr(iron.operators, name), backend="sim", target="npu1", num_aie_columns=1)
    inputs = make().example((40, 20_000))
    whole = make()(*inputs)
    for module in (watchdog, dispatch):
        monkeypatch.setattr(module, "MAX_SECONDS", 0)
    assert len(make().designs(*inputs)) > 1
    assert_identical(make()(*inputs), whole)


@pytest.mark.extensive
@each_operator
def test_a_tasks_slowdown_bounds_its_modelled_time(operator):
    case = operator.cases[0]
    op = operator(**case.options, backend="sim", target="npu1")
    inputs = op.example((512, 1024), **case.variant)
    plan = for_npu(Program(op).plan(*inputs))
    bound = watchdog.Watchdog(plan)
    for step, cost in zip(plan.steps, Program(op).cost(*inputs).steps, strict=True):
        assert not isinstance(step, CoreStep) or cost.seconds <= bound.seconds(step), step.label


@pytest.mark.extensive
@pytest.mark.parametrize("name", ["Llama 3.2 1B", "Llama 3.1 8B"])
def test_a_model_at_the_end_of_its_context(name, tmp_path):
    path = real_shapes.shaped(name, tmp_path / "model.gguf", context=1 << 17)
    model = iron.llm.load(path, backend="npu", target="npu1")
    for tokens in (1, 8, 1025):
        seconds = Counter()
        for step in model.cost(tokens, model.context - tokens).steps:
            seconds[step.dispatch] += step.seconds
        assert max(seconds.values()) <= 1, tokens

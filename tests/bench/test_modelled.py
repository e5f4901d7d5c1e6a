"""The modelled time that `iron bench --modelled` reports, against counts from running the call on `sim`."""

from collections import defaultdict

import numpy as np
import pytest
from support import decoders
from support.real_shapes import shaped
from support.registry import each_case, example

import iron.llm
from iron.backends.host import profile
from iron.bench.modelled import summary
from iron.dataflow import Call
from iron.dataflow.query import statements
from iron.errors import DesignError
from iron.llm.layers import MLP
from iron.operators import GLU, Attention, DynamicInt8Matmul, LayerNorm, QuantizeMX, RMSNorm, UnpackInt
from iron.operators.attention.op import random_inputs
from iron.program import cycles


def assert_agrees_with_sim(cost, call):
    """Compares the busiest core of each kind, in each dispatch."""
    with profile() as runs:
        call()
    runs = list(runs)
    assert cost.dram_bytes == sum(run.dram_read + run.dram_written for run in runs)
    for modelled, run in zip(cost.core_cycles, runs, strict=True):
        kinds = defaultdict(list)
        for worker in run.design.image.workers:
            names = frozenset(s.kernel.name for s in statements(worker.body) if isinstance(s, Call))
            kinds[names].append(worker.tile)
        for tiles in kinds.values():
            counted = max(run.cores[tile].cycles for tile in tiles)
            # A core that has no work still takes its next command.
            assert max(modelled[tile] for tile in tiles) == pytest.approx(counted, rel=0.03, abs=64)


@each_case
@pytest.mark.first(2)
def test_the_model_has_the_cycles_that_sim_counts(operator, case):
    op, inputs = example(operator, (192, 576), case, backend="sim", target="npu1")
    if case.variant.get("sequences"):  # Their lengths are data, so the model takes one long sequence.
        inputs = op.trial_inputs(*inputs)
    assert_agrees_with_sim(op.cost(*inputs), lambda: op(*inputs))


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("operator", "inputs"),
    [
        (RMSNorm, lambda op: op.example((512, 2048))),
        (LayerNorm, lambda op: op.example((700, 384))),
        (Attention, lambda op: random_inputs(512, tokens=512)),
        (Attention, lambda op: random_inputs(5000, tokens=4)),
        (
            lambda **on: DynamicInt8Matmul(32, **on),
            lambda op: op.example((1024, 2048), scheme="q4_0", rows=300),
        ),
    ],
)
def test_so_it_has_for_calls_far_larger_than_their_samples(operator, inputs):
    op = operator(backend="sim", target="npu2")
    inputs = inputs(op)
    assert_agrees_with_sim(op.cost(*inputs), lambda: op(*inputs))


@pytest.mark.extensive
@pytest.mark.parametrize("tokens", [1, 5, 209])
def test_so_it_has_for_a_decoder(tokens):
    state = iron.llm.load(decoders.locate(decoders.GGUFS[0]), backend="sim", target="npu1").new_state()
    state.feed([1] * 20)
    for forward in state.passes([2] * tokens, 20):
        assert_agrees_with_sim(forward.program.cost(*forward.inputs), lambda f=forward: f.program(*f.inputs))


def test_a_step_that_waits_for_its_cores_takes_twice_the_busiest_ones_bound():
    op = GLU(backend="sim", target="npu1", num_aie_columns=1)
    cost = op.cost(*op.example((64, 1024)))
    bound = max(cost.core_cycles[0].values()) / 1.03e9
    assert summary(cost)["limit"] == "compute"
    assert cost.steps[-1].seconds == pytest.approx(2 * bound, rel=1e-3)
    assert cost.seconds_at(2.9) - cost.seconds == pytest.approx(0.9 * bound, rel=1e-3)


def test_a_kernel_that_no_sample_reaches_is_an_error(monkeypatch):
    monkeypatch.setattr(cycles, "_operator_means", {})
    monkeypatch.setattr(cycles, "_means", lambda cores: {})
    with pytest.raises(DesignError, match="none of its trials calls unpack_int"):
        print(UnpackInt(target="npu1").cost(np.zeros(4096, np.uint8)))


@pytest.mark.extensive
@pytest.mark.parametrize("npu", ["npu1", "npu2"])
def test_a_formula_and_a_lora_in_each_block_cost_little(npu, tmp_path, monkeypatch):
    path = shaped("Llama 3.2 1B", tmp_path / "model.gguf", 16, 128256, "Q4_0")
    plain = iron.llm.outline(path, target=npu).cost(position=1024)
    a, b, mlp = np.ones((2048, 16), np.float32), np.ones((16, 2048), np.float32), MLP.__call__
    monkeypatch.setattr(
        MLP, "__call__", lambda self, h: 30 * np.tanh((mlp(self, h) + 0.5 * (h @ a @ b)) / 30)
    )
    cost = iron.llm.outline(path, target=npu).cost(position=1024)
    assert (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)
    assert plain.seconds < cost.seconds < 1.12 * plain.seconds


@pytest.mark.extensive
@pytest.mark.parametrize(
    ("layer_type", "npu", "most_ms"),
    [
        ("Q4_0", "npu2", {1: 15.7, 4: 17.5, 8: 20.5, 1024: 172}),
        (None, "npu2", {1: 16.4, 1024: 186}),
        ("Q4_0", "npu1", {1: 60.5, 1024: 1860}),
    ],
    ids=["Q4_0 on npu2", "Q4_K_M on npu2", "Q4_0 on npu1"],
)
def test_llama_1b_keeps_its_published_times(layer_type, npu, most_ms, tmp_path):
    """A time that falls far below fails too, since the manual is then out of date, or the model is wrong."""
    path = shaped("Llama 3.2 1B", tmp_path / "model.gguf", 16, 128256, layer_type)
    model = iron.llm.outline(path, target=npu)
    for tokens, most in most_ms.items():
        cost = model.cost(tokens, position=1024 if tokens <= 8 else 0)
        assert 0.94 * most < 1e3 * cost.seconds <= most, str(cost)
        assert tokens > 8 or (cost.dispatches, cost.image_switches, cost.host_steps) == (1, 0, 0)


def test_each_switch_is_paid_for_and_so_is_the_one_into_the_next_token():
    a = UnpackInt(target="npu2").cost(np.zeros(4096, np.uint8))
    b = QuantizeMX(target="npu2").cost(np.zeros(4096, np.float32))
    for total, parts, switches in [
        (a + a, [a, a], 0),
        (a + a + b, [a, a, b], 2),
        (a + b + a + b, [a, b, a, b], 4),
    ]:
        found = summary(total)
        assert (found["dispatches"], found["image_switches"]) == (len(parts), switches)
        assert found["seconds"] == pytest.approx(sum(part.seconds for part in parts) + switches * 2.67e-3)

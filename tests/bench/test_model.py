"""Scaling a small run's counts, and turning counts into times."""

import pytest
from support.host_designs import kernel

from iron import IronError
from iron.backends.host import CoreCounts, KernelCounts, RunCounts, profile
from iron.bench.counts import extrapolate, sample_counts
from iron.bench.model import Npu, estimate, image_switches
from iron.dataflow.device import Tile
from iron.dataflow.patterns.stream import Stream, stream_design
from iron.dataflow.patterns.wiring import Grid
from iron.operators import OPERATORS, UnpackInt


@pytest.mark.parametrize(
    ("name", "variant", "shape", "npu"),
    [
        ("dequant_i32_bf16", {}, (1280, 1024), "npu2"),  # two dispatches
        ("dequant_weight_bf16", {}, (2048, 1024), "npu1"),
        ("quantize_mx", {}, (1024, 1024), "npu2"),
        ("quantize_i8", {}, (384, 1536), "npu2"),
        ("weight_only_matmul", {"bias": True}, (2048, 640), "npu1"),
        ("dynamic_int8_matmul", {}, (3000, 1024), "npu2"),
        ("dynamic_int8_matmul", {"scheme": "int8", "group_size": -1, "rows": 128}, (2048, 384), "npu2"),
    ],
)
@pytest.mark.first(2)
def test_scaled_counts_equal_a_real_run(name, variant, shape, npu):
    op = OPERATORS[name](backend="sim", target=npu)
    inputs = op.example(shape, **variant)
    with profile() as real:
        op(*inputs)
    sample = sample_counts(op, variant, shape[1])
    assert op.designs(*inputs) != [sample.design]
    assert [extrapolate(sample, design) for design in op.designs(*inputs)] == real


def test_counts_of_another_image_are_refused():
    sample = sample_counts(UnpackInt(backend="sim"), {})
    other = UnpackInt(signed=True, backend="sim")
    with pytest.raises(IronError, match="the sample's image"):
        extrapolate(sample, other.designs(*other.example((1, 64)))[0])


def dispatch(name="copy", cycles=0):
    """Two columns each read 6,400 bytes and write 12,800."""
    design = stream_design(Stream(kernel(name), (64,), (128,)), Grid("npu2", 2, 1), 100)
    cores = {Tile.core(i, 0): CoreCounts({name: KernelCounts(100, {}, i * cycles)}, {}, {}) for i in range(2)}
    return RunCounts(design, 12_800, 25_600, cores)


@pytest.mark.parametrize(
    ("cycles", "dram_rate", "overhead", "limit", "seconds"),
    [
        (5000, 38_400, 1, "compute", 1 + 5),
        (1000, 38_400, 1, "stream", 1 + 3.2),
        (1000, 3_840, 1, "DRAM", 1 + 10),
        (1000, 38_400, 7, "dispatch", 7 + 3.2),
    ],
)
def test_a_dispatch_takes_its_overhead_and_its_slowest_part(cycles, dram_rate, overhead, limit, seconds):
    result = estimate([dispatch(cycles=cycles)] * 2, Npu(1000, 4, dram_rate, overhead, 0))
    assert (result.limit, result.seconds) == (limit, pytest.approx(2 * seconds))


def test_doubling_the_cycles_can_change_the_limit():
    runs, npu = [dispatch(cycles=2000)], Npu(1000, 4, 38_400, 0, 0)
    assert [estimate(runs, npu, factor).limit for factor in (1, 2)] == ["stream", "compute"]


def test_switches_include_the_one_into_the_next_token():
    a, b = dispatch("a"), dispatch("b")
    assert [image_switches(runs) for runs in ([a, a], [a, a, b], [a, b, a, b])] == [0, 2, 4]

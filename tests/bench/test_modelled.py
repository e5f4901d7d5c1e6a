"""The modelled time that `iron bench --modelled` reports, against counts from running the call on `sim`."""

import numpy as np
import pytest

from iron.backends.host import profile
from iron.bench.modelled import summary
from iron.operators import OPERATORS, QuantizeMX, UnpackInt


@pytest.mark.parametrize(
    ("name", "variant", "shape", "npu", "clock_hz"),
    [
        ("quantize_mx", {"dtype": "f16"}, (64, 1024), "npu1", 1.03e9),
        ("glu", {"gate": "f16", "up": "f16"}, (64, 1024), "npu2", 1.8e9),
    ],
)
@pytest.mark.first(1)
def test_a_step_that_waits_for_its_cores_takes_twice_the_busiest_ones_bound(
    name, variant, shape, npu, clock_hz
):
    op = OPERATORS[name](backend="sim", target=npu, num_aie_columns=1, num_channels=1)
    inputs = op.example(shape, **variant)
    with profile() as runs:
        op(*inputs)
    cycles = max(core.cycles for core in runs[-1].cores.values())
    cost = op.cost(*inputs)
    assert summary(cost)["limit"] == "compute"
    assert cost.steps[-1].seconds == pytest.approx(2 * cycles / clock_hz, rel=0.05)
    assert cost.dram_bytes == sum(run.dram_read + run.dram_written for run in runs)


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

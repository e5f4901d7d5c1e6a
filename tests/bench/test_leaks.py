"""A quick form of `scripts/scaling.py --only leaks`."""

import gc
import runpy
import weakref
from pathlib import Path

import pytest

from iron.backends.host import build
from iron.operators import OPERATORS, QuantizeI8, WeightOnlyMatmul

scaling = runpy.run_path(str(Path(__file__).parents[2] / "scripts" / "scaling.py"))


@pytest.mark.extensive
def test_new_shapes_need_no_new_cache_entry(monkeypatch):
    scaling["changing_calls"](12 * len(OPERATORS), seed=0)
    # Counting entries would also count those of tests that run beside this one.
    monkeypatch.setattr(build, "get_or_build", lambda *_: pytest.fail("a new shape asked for a build"))
    scaling["changing_calls"](10 * len(OPERATORS), seed=1)


@pytest.mark.extensive
def test_calls_keep_no_memory():
    for _ in range(2):
        scaling["changing_calls"](220, seed=2)
    before = scaling["held"]()
    scaling["changing_calls"](220, seed=2)
    after = scaling["held"]()
    assert after.python_blocks - before.python_blocks < 200
    assert after.resident_bytes - before.resident_bytes < 4e6


@pytest.mark.parametrize("kind", [WeightOnlyMatmul, QuantizeI8])
def test_the_design_of_an_old_shape_is_freed(kind):
    op = kind(backend="cpu", num_aie_columns=1, num_channels=1, tile_size=128)

    def call(chunks):
        inputs = op.example((1, 128 * chunks))
        op(*inputs)
        return weakref.ref(op.designs(*inputs)[0])

    designs = [call(chunks) for chunks in range(1, 300)]
    gc.collect()
    assert designs[0]() is None
    assert designs[-1]() is not None

"""The sweep over the registry. tests/support/sweeps.py makes the points."""

from dataclasses import asdict

import pytest


@pytest.mark.hardware
@pytest.mark.spread(120)
def test_point(point, request):
    result = point.run() if request.config.getoption("--backend") else point.run(repeats=1)
    request.node.user_properties.append(("sweep", asdict(result)))
    assert result.ok, result.error
    assert result.latency_us > 0 and result.gb_per_s > 0 and result.modelled_us > 0

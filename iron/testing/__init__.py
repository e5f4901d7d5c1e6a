"""Sweeps of an operator over sizes and grids, for `iron sweep` and for anyone's tests. It needs no pytest.

@pytest.mark.parametrize("point", iron.testing.sweep("quantize_mx", sizes=[1024], columns=[1, 2]))
def test_point(point):
    result = point.run()
    assert result.ok, result
"""

from iron.testing.grid import sweep
from iron.testing.point import Point, Result

__all__ = ["Point", "Result", "sweep"]

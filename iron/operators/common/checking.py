"""An operator's reference, and how a result is held against it."""

from abc import ABC, abstractmethod
from typing import Any

import numpy as np

from iron.operators.common import calls
from iron.operators.common.accuracy import Verdict, ulps
from iron.operators.common.arrays import as_tuple, like, plain
from iron.tensors import as_numpy


class Checked(ABC):
    @abstractmethod
    def _reference(self, *inputs: Any, **keywords: Any) -> Any:
        """The same in plain NumPy, for inputs that are known to be valid."""

    def _allowed_ulps(self, *inputs: Any, **keywords: Any) -> int:
        return 0

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        """For results that have the right shapes and dtypes."""
        expected = as_tuple(self._reference(*inputs, **keywords))
        worst = max(ulps(a, e) for a, e in zip(results, expected, strict=True))
        return Verdict(worst, self._allowed_ulps(*inputs, **keywords), "ulp")

    def reference(self, *inputs: Any, **keywords: Any) -> Any:
        """The exact result, rounded once, in plain NumPy."""
        calls.outputs(self, inputs, keywords)  # validates
        result = self._reference(*map(plain, inputs), **{name: plain(v) for name, v in keywords.items()})
        return like((*inputs, *keywords.values()), result)

    def check(self, result: Any, *inputs: Any, **keywords: Any) -> Verdict:
        """How far `result` is from the reference, against what the operator promises."""
        results = tuple(as_numpy(each, "result") for each in as_tuple(result))
        wanted = calls.outputs(self, inputs, keywords)
        if [(r.shape, r.dtype) for r in results] != [(w.shape, w.dtype) for w in wanted]:
            return Verdict(np.inf, 0, "in shape or dtype")
        return self._check(results, *map(plain, inputs), **{name: plain(v) for name, v in keywords.items()})

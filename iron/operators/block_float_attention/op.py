from typing import Any

import numpy as np

from iron.dataflow import COLUMNS
from iron.dataflow.patterns.wiring import Grid
from iron.formats.dtypes import BF16, F32
from iron.operators.attention.design import AttentionTask
from iron.operators.attention.layout import MOST_TOKENS
from iron.operators.attention.op import Attention, random_inputs
from iron.operators.attention.reference import verdict
from iron.operators.block_float_attention import design, reference
from iron.operators.common.accuracy import Verdict
from iron.operators.common.base import Case
from iron.operators.common.trials import Trial
from iron.program import Array
from iron.program.steps import AnyTask


class BlockFloatAttention(Attention):
    """`op(q, k, v)`: like Attention, but on npu2 a block of tokens runs in block floats, on the GEMM's cores.

    That takes bf16 heads of 64 or 128, a multiple of 4 tokens above 8, and no option but `scale`. Any other
    call, npu1 and `cpu` run as Attention does, and so does a chip on which these kernels fail. About 1% is
    usual in the 2-norm.
    """

    name = "block_float_attention"
    cases = (
        Case("40 tokens", variant={"tokens": 40}),
        Case("100 tokens, heads of 128 in threes", variant={"tokens": 100, "heads": 6, "head_size": 128}),
    )

    @staticmethod
    def accepts(heads: int, kv_heads: int, head_size: int) -> bool:
        """Tell whether block floats take heads like these."""
        return design.fits(heads, kv_heads, head_size)

    def _block_task(self, task: AttentionTask, *operands: Any) -> AnyTask:
        if not (self._may_take_block_floats(*operands) and design.reaches(task)):
            return task
        counts = [self.grid.columns] if self.num_aie_columns else range(COLUMNS[self.target], 0, -1)
        return design.in_block_floats(task, [Grid(self.target, n, self.grid.channels) for n in counts])

    def _check(self, results: tuple[np.ndarray, ...], *inputs: Any, **keywords: Any) -> Verdict:
        q, k, v, scoring = self._problem(*inputs, **keywords)
        return verdict(results[0], q, k, v, scoring, reference.leeway(q, k, v, scoring))

    def trials(self, *inputs: Any, **keywords: Any) -> list[Trial]:
        """Every core gets several spans. In the second trial the softmax must rescale its sums."""
        q, k, v, *others = self._prepare(*inputs, **keywords)
        if not self._may_take_block_floats(q, k, *others):
            return super().trials(*inputs, **keywords)
        # Rows that lie far apart, as in a slice, may still keep the call from block floats.
        is_sliced = any(isinstance(each, Array) and not each.where.is_contiguous for each in (k, v))
        size = q.shape[2]
        q, k, v = random_inputs(203, tokens=100, heads=8, head_size=size)
        q = (q.astype(F32) * self._unit_k_scale(size)).astype(BF16)
        rising = (k.astype(F32) * np.linspace(1, 12, len(k), dtype=F32)[:, None, None]).astype(BF16)
        own = [Trial("random values", (q, k, v)), Trial("rising scores", (q, rising, v))]
        return own + super().trials(*inputs, **keywords) if is_sliced else own

    def _may_take_block_floats(self, q: Any, k: Any, k_scale: Any, v_scale: Any, *extras: Any) -> bool:
        has_options = self.window or self.softcap or not self.causal or self.tile_size
        has_scales = any(type(scale) is not float or scale != 1 for scale in (k_scale, v_scale))
        if self.target != "npu2" or has_options or has_scales or any(each is not None for each in extras):
            return False
        tokens, heads, size = q.shape
        is_block = tokens > MOST_TOKENS and tokens % 4 == 0  # Each of a column's cores gets as many.
        return is_block and q.dtype == k.dtype == BF16 and self.accepts(heads, k.shape[1], size)

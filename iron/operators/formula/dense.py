"""`x @ w`, for a constant w: a matmul on weights that are packed as bf16."""

import hashlib
from collections.abc import Sequence
from weakref import WeakValueDictionary

from iron.formats.dtypes import F32
from iron.operators.matmul.design import MatmulTask
from iron.operators.matmul.layout import STRIP
from iron.operators.matmul.packed import PackedWeight
from iron.operators.weight_only_matmul.op import WeightOnlyMatmul
from iron.program import Array, CoreStep, Plan, Step
from iron.tensors import as_bytes

# Each shape is traced anew, and would otherwise pack and hold its own copy of the same weights.
_packed: WeakValueDictionary[object, PackedWeight] = WeakValueDictionary()


def dense_product(plan: Plan, x: Array, w: Array, out: Array, neighbours: Sequence[Step]) -> Array:
    """Return the product. It is in `out`, unless its rows must lie further apart than those of that."""
    # Cores make one dtype, but those for bf16 can give f32 too. Choose those that the other matmuls have.
    tasks = [step.task for step in neighbours if isinstance(step, CoreStep)]
    has_f32_cores = any(isinstance(task, MatmulTask) and task.unit.output == "f32" for task in tasks)
    out_dtype = "f32" if x.dtype == F32 and not has_f32_cores else None
    matmul = WeightOnlyMatmul(out_dtype, backend=plan.backend, target=plan.target)

    buffer = w.where.store.buffer
    assert buffer is not None
    weight = w.where.over(buffer.data)
    key = out_dtype, weight.shape, weight.dtype, hashlib.sha256(as_bytes(weight).data).digest()
    packed = _packed.get(key) or _packed.setdefault(key, matmul.repack(weight.T))
    is_dense = out.shape[-1] % STRIP == 0 or out.size == out.shape[-1]
    result: Array = matmul(x, packed, out=out if is_dense else None)
    return result

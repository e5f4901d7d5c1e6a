"""`x @ w`, for a constant w: a matmul on weights that are packed as bf16."""

import hashlib
from typing import Any
from weakref import WeakValueDictionary

from iron.operators.matmul.packed import PackedWeight
from iron.operators.weight_only_matmul.op import WeightOnlyMatmul
from iron.program import Array, Plan
from iron.tensors import as_bytes

# Each shape is traced anew, and would otherwise pack and hold its own copy of the same weights.
_packed: WeakValueDictionary[object, PackedWeight] = WeakValueDictionary()


def dense_product(plan: Plan, x: Array, w: Array, out: Array) -> None:
    matmul = WeightOnlyMatmul(backend=plan.backend, target=plan.target)
    buffer = w.where.store.buffer
    assert buffer is not None
    weight: Any = w.where.over(buffer.data)
    key = weight.shape, weight.dtype, hashlib.sha256(as_bytes(weight).data).digest()
    packed = _packed.get(key) or _packed.setdefault(key, matmul.repack(weight.T))
    matmul(x, packed, out=out)

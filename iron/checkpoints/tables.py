"""An embedding that stays in its file, and is read a row at a time."""

import math
import os
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from iron.checkpoints.files import CHANGED, blaming, file_version
from iron.checkpoints.safetensors import StoredTensor
from iron.errors import IronValueError
from iron.formats.packing import row_chunks

Table = Callable[[Sequence[int]], np.ndarray]  # from token ids to their rows, as f32

_CHUNK_BYTES = 1 << 19  # so that a chunk is still in the CPU's cache when it is summed


class StoredTable:
    """`table(ids)` reads those rows as f32, and they are what the file held at first or else an error.

    A memory map would follow a file that is written over, and kill the process if it is cut short. So the
    file stays open, which lets it be moved or deleted, and each row is checked against a sum that is taken
    on opening. Any thread or forked process may read.
    """

    def __init__(self, tensor: StoredTensor, decode: Callable[[np.ndarray], np.ndarray]) -> None:
        """`decode` turns rows, as they are stored, into f32."""
        self._tensor, self._decode = tensor, decode
        self._where = f"{tensor.file}: tensor {tensor.name}"
        self._row_bytes = tensor.shape[-1] * tensor.dtype.itemsize
        count = math.prod(tensor.shape[:-1])
        self._sums = np.zeros(count, np.uint64)
        with blaming(self._where):
            self._descriptor = os.open(tensor.file, os.O_RDONLY | os.O_NONBLOCK)
            weakref.finalize(self, os.close, self._descriptor)
            for chunk in row_chunks(count, self._row_bytes, _CHUNK_BYTES):
                rows = np.empty((len(self._sums[chunk]), self._row_bytes), np.uint8)
                self._read_into(rows, chunk.start)
                self._sums[chunk] = _checksums(rows)
            if file_version(self._descriptor) != tensor.version:
                raise IronValueError(CHANGED)

    def __call__(self, ids: Sequence[int]) -> np.ndarray:
        rows = np.empty((len(ids), self._row_bytes), np.uint8)
        with blaming(self._where):
            for row, index in zip(rows, ids, strict=True):
                self._read_into(row, int(index))
            if not np.array_equal(_checksums(rows), self._sums.take(ids)):
                raise IronValueError(CHANGED)
            return self._decode(rows.view(self._tensor.dtype))

    def _read_into(self, out: np.ndarray, first_row: int) -> None:
        offset = self._tensor.offset + first_row * self._row_bytes
        if os.preadv(self._descriptor, [out.data], offset) != out.size:
            raise IronValueError(CHANGED)


def _checksums(rows: np.ndarray) -> np.ndarray:
    """Sum each row of bytes, in the widest words that it divides into."""
    return rows.view(f"u{math.gcd(rows.shape[1], 8)}").sum(axis=1, dtype=np.uint64)

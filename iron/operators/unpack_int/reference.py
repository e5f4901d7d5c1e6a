import numpy as np


def unpack_int(packed: np.ndarray, bits: int, signed: bool) -> np.ndarray:
    shifts = np.arange(0, 8 * packed.itemsize, bits)
    fields = (packed.astype(np.int64)[..., None] >> shifts) & (2**bits - 1)
    if signed:
        fields -= (fields >> (bits - 1)) << bits
    return fields.astype(np.int8 if signed else np.uint8).reshape(
        *packed.shape[:-1], packed.shape[-1] * len(shifts)
    )

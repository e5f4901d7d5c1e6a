import numpy as np


def gemm_i8(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    # float64 holds every partial sum exactly, and has a fast matmul.
    return (a.astype(np.float64) @ b.astype(np.float64).T).astype(np.int32)

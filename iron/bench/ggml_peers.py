"""llama.cpp's Q4_0 matmul, through the ggml libraries that llama-cpp-python compiles when it is installed."""

import ctypes
import importlib.util
import itertools
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from iron.bench.timing import Thunk
from iron.bench.workloads import TimedCall
from iron.errors import MissingDependencyError
from iron.formats import QuantizedWeight
from iron.formats.minifloat import unpack_nibbles

_F32, _Q4_0 = 0, 2  # enum ggml_type
_CONTEXT_BYTES = 1 << 20  # for tensor headers and a graph; the data lives in buffers
_Q4_0_BLOCK = np.dtype([("scale", "f2"), ("codes", "u1", 16)])


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


# Each signature has the result's type, and then those of the arguments.
_SIGNATURES = {
    "init": (c_void_p, _InitParams),
    "free": (None, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph": (c_void_p, c_void_p),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "get_data": (c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "cpu_has_avx2": (c_int,),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
def _drop_log(*_: object) -> None:
    """ggml reports each tensor that it repacks."""


@cache
def _ggml() -> SimpleNamespace:
    spec = importlib.util.find_spec("llama_cpp")
    if spec is None or spec.origin is None:
        raise MissingDependencyError("llama-cpp-python is not installed")
    folder = Path(spec.origin).parent / "lib"
    ctypes.CDLL(str(folder / "libggml-base.so"))
    library, ggml = ctypes.CDLL(str(folder / "libggml-cpu.so")), SimpleNamespace()
    for name, (result, *arguments) in _SIGNATURES.items():
        function = getattr(library, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
        setattr(ggml, name, function)
    ggml.log_set(_drop_log, None)
    ggml.backend = ggml.backend_cpu_init()
    return ggml


def set_num_threads(count: int) -> None:
    ggml = _ggml()
    ggml.backend_cpu_set_n_threads(ggml.backend, count)


def _repacking_buffer_type() -> int | None:
    """By default llama.cpp keeps Q4_0 weights in this kind of buffer, interleaved for its fastest kernels."""
    ggml = _ggml()
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    if not address or not ggml.cpu_has_avx2():
        return None
    listed = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(ggml.backend_get_device(ggml.backend))
    kinds = itertools.takewhile(bool, (listed[i] for i in itertools.count()))
    return next((kind for kind in kinds if ggml.backend_buft_name(kind) == b"CPU_REPACK"), None)


def _q4_0(weight: QuantizedWeight) -> np.ndarray:
    """A block has 32 codes: the first 16 in the low nibbles, and the rest in the high ones."""
    halves = unpack_nibbles(weight.codes).reshape(weight.shape[0], -1, 2, 16)
    blocks = np.empty(halves.shape[:2], _Q4_0_BLOCK)
    blocks["scale"] = weight.scales.repeat(weight.group_size // 32, axis=1)
    blocks["codes"] = halves[:, :, 0] | halves[:, :, 1] << 4
    return blocks


class _MulMatGraph:
    """A graph of one `mul_mat`, which quantizes x to int8 in each run."""

    def __init__(self, x: np.ndarray, weight: QuantizedWeight, weight_buffer_type: int) -> None:
        ggml, (n, k) = _ggml(), weight.shape
        weights, activations = (ggml.init(_InitParams(_CONTEXT_BYTES, None, True)) for _ in range(2))
        w_tensor = ggml.new_tensor_2d(weights, _Q4_0, k, n)
        x_tensor = ggml.new_tensor_2d(activations, _F32, k, len(x))
        y_tensor = ggml.mul_mat(activations, w_tensor, x_tensor)
        for context, kind in ((weights, weight_buffer_type), (activations, ggml.backend_cpu_buffer_type())):
            weakref.finalize(self, ggml.free, context)
            buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, kind)
            weakref.finalize(self, ggml.backend_buffer_free, buffer)
        for tensor, data in ((w_tensor, _q4_0(weight)), (x_tensor, x)):
            ggml.backend_tensor_set(tensor, data.ctypes.data, 0, data.nbytes)
        self._graph = ggml.new_graph(activations)
        ggml.build_forward_expand(self._graph, y_tensor)
        y = ctypes.cast(ggml.get_data(y_tensor), POINTER(ctypes.c_float))
        self._y = np.ctypeslib.as_array(y, (len(x), n))

    def __call__(self) -> np.ndarray:
        """The result is a view of ggml's own buffer, which lasts as long as this object."""
        ggml = _ggml()
        ggml.backend_graph_compute(ggml.backend, self._graph)
        return self._y


def q4_0_matmul(job: TimedCall) -> dict[str, Thunk]:
    x, weight = job.plain
    kinds = {"Q4_0": _ggml().backend_cpu_buffer_type(), "Q4_0, repacked": _repacking_buffer_type()}
    return {name: _MulMatGraph(x, weight, kind) for name, kind in kinds.items() if kind}

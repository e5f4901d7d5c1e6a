import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from iron.errors import IronError, IronTypeError
from iron.formats.checks import dtype_name
from iron.tensors import as_dtype, as_numpy, is_torch, to_torch

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu"]
)
def test_torch_tensors_cross_both_ways_without_a_copy(torch, name):
    tensor = torch.tensor([[1.0, 2.0, 4.0], [0.5, 8.0, 0.25]]).to(getattr(torch, name)).T
    array = as_numpy(tensor, "x")
    assert is_torch(tensor) and not is_torch(array)
    assert array.dtype == as_dtype(tensor.dtype) == np.dtype(name)
    assert array.astype(np.float32).tolist() == tensor.float().tolist()
    back = to_torch(array)
    assert (back.data_ptr(), back.dtype, back.stride()) == (tensor.data_ptr(), tensor.dtype, tensor.stride())


def test_parameters_are_detached_and_unusable_tensors_refused(torch):
    assert as_numpy(torch.nn.Parameter(torch.tensor(2.0, dtype=torch.bfloat16)), "x") == 2
    with pytest.raises(IronTypeError, match=r"x must be on the CPU.*meta"):
        as_numpy(torch.empty(2, device="meta"), "x")
    with pytest.raises(IronTypeError, match=r"x must be a dense tensor.*sparse"):
        as_numpy(torch.eye(2).to_sparse(), "x")


def test_arrays_that_torch_cannot_hold_are_copied(torch):
    assert to_torch(np.arange(3)[::-1]).tolist() == [2, 1, 0]
    assert to_torch(np.broadcast_to(np.float32(1), (2,))).tolist() == [1, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.int32, ml_dtypes.bfloat16])
def test_byte_swapped_arrays_become_native(dtype):
    native = np.array([1, 2, 3]).astype(dtype)
    array = as_numpy(native.byteswap().view(native.dtype.newbyteorder("S")), "x")
    assert array.dtype == native.dtype and array.tobytes() == native.tobytes()


@pytest.mark.parametrize("value", [None, "text", [[1], [1, 2]], {"a": 1}])
def test_what_is_not_an_array_is_refused(value):
    with pytest.raises(IronTypeError, match="x must be an array of numbers"):
        as_numpy(value, "x")


def test_dtype_names():
    names = {"bf16": "bfloat16", "f16": "float16", "torch.float32": "float32", "e4m3": "float8_e4m3fn"}
    assert {name: as_dtype(name).name for name in names} == names
    for wrong in (None, "fp7", [1], 3):
        with pytest.raises(IronTypeError, match="dtype"):
            as_dtype(wrong)


def test_formats_import_neither_torch_nor_the_hub():
    code = "import sys, iron.formats; sys.exit('torch' in sys.modules or 'huggingface_hub' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_an_error_about_a_dtype_lists_the_names():
    assert as_dtype("fp8") == as_dtype("e4m3") and dtype_name("FP8") == "e4m3"
    for refuse in (as_dtype, dtype_name):
        with pytest.raises(IronError, match=r"bf16, f16, f32, e4m3, e5m2, fp8 \(which is e4m3\).*'fp9'"):
            refuse("fp9")
    with pytest.raises(IronError, match="one of bf16, f32, but got 'fp8'"):
        dtype_name("fp8", ("bf16", "f32"))

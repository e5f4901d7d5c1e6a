"""A GGUF file, or the parts of a split one, as tensors and as quantized layers."""

import abc
import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints.files import blaming, brief, check_regular, file_version
from iron.checkpoints.gguf_header import Header, TensorInfo, check_start, parse_header
from iron.checkpoints.gguf_names import part_names
from iron.checkpoints.readers.base import LayerInfo, Parts, StoredLayer
from iron.checkpoints.safetensors import StoredTensor
from iron.checkpoints.tables import StoredTable, Table
from iron.errors import CheckpointError, IronValueError
from iron.formats.block_weight import BlockWeight
from iron.formats.checks import check_size, either
from iron.formats.dtypes import BF16, F16, F32, I8, U8
from iron.formats.packing import round_up, row_chunks
from iron.formats.quantize import quantize_int8_groups
from iron.formats.schemes import SCHEME_TABLE, Scheme
from iron.formats.weight import QuantizedWeight
from iron.limits import MAX_ELEMENTS, check_limit

_DENSE = {0: F32, 1: F16, 30: BF16}
_QUANTIZED = {row.gguf_type: row for row in SCHEME_TABLE.values() if row.gguf_type is not None}
_TYPE_NAMES = """F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0
    TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0""".split()  # noqa: SIM905
# These types have blocks of 256 values, in so many bytes.
_WIDENED_BYTES = {
    _TYPE_NAMES.index(name): size
    for name, size in (
        ("IQ1_S", 50),
        ("IQ1_M", 56),
        ("IQ2_XXS", 66),
        ("IQ2_XS", 74),
        ("IQ2_S", 82),
        ("IQ3_XXS", 98),
        ("IQ3_S", 110),
        ("TQ1_0", 54),
        ("TQ2_0", 66),
    )
}
_WIDENED_VALUES, _WIDENED_GROUP = 256, 32
_NOT_ZERO = re.compile(rb"[^\0]")


class GGUFModel(NamedTuple):
    first_part: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # blocks are uint8, with the bytes of a row as the last axis
    layers: dict[str, StoredLayer]


class _OpenFile(NamedTuple):
    path: Path
    version: tuple[int, int]
    data: mmap.mmap  # only for the header: a map kills the process if its file is cut short


_File = Path  # Each layer of a pickled checkpoint of version 2 names this class, with the path of its file.


class _RowsLayer(StoredLayer):
    """Each row of the weight is a row of bytes. A stack of experts, [E, N, K], is E * N rows."""

    def __init__(self, tensor: StoredTensor, info: LayerInfo) -> None:
        check_size(*info.shape)
        self._tensor, self.info = tensor, info
        self.parts = Parts(tensor.name.removesuffix(".weight"), {"weight": tensor})

    @abc.abstractmethod
    def _weight(self, rows: np.ndarray) -> QuantizedWeight: ...

    def read(self) -> QuantizedWeight:
        return self._weight(self._tensor.read().reshape(self.info.shape[0], self._tensor.shape[-1]))

    def table(self) -> Table:
        return StoredTable(self._tensor, lambda rows: self._weight(rows).dequantize(F32))


class _BlockLayer(_RowsLayer):
    """The weight keeps the file's own blocks, which the kernels read."""

    def __init__(self, tensor: StoredTensor, shape: tuple[int, int], spec: Scheme) -> None:
        assert spec.group_size
        super().__init__(
            tensor, LayerInfo(shape, spec.name, spec.group_size, F32, spec.zero_point != 0, False)
        )

    def _weight(self, rows: np.ndarray) -> QuantizedWeight:
        return BlockWeight(self.info.scheme, rows)


class _WidenedLayer(_RowsLayer):
    """No kernel reads this type, so the `gguf` package decodes it, and it is held as int8 in groups."""

    def __init__(self, tensor: StoredTensor, shape: tuple[int, int], kind: int) -> None:
        super().__init__(tensor, LayerInfo(shape, "int8", _WIDENED_GROUP, BF16, False, False))
        self._kind = kind

    def _weight(self, rows: np.ndarray) -> QuantizedWeight:
        import gguf

        n, k = len(rows), self.info.shape[1]
        codes, scales = np.empty((n, k), I8), np.empty((n, k // _WIDENED_GROUP), BF16)
        for chunk in row_chunks(n, k):
            with np.errstate(invalid="ignore"):
                values = gguf.dequantize(rows[chunk], gguf.GGMLQuantizationType(self._kind))
            if not np.isfinite(values).all():
                raise IronValueError("some of its scales are NaN or Inf")
            codes[chunk], scales[chunk] = quantize_int8_groups(values, _WIDENED_GROUP)
        return QuantizedWeight((n, k), "int8", codes, scales, None, _WIDENED_GROUP)


@contextmanager
def _opened(path: Path) -> Iterator[_OpenFile]:
    check_regular(path)
    with path.open("rb") as stream:
        check_start(stream.read(24))
        with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield _OpenFile(path, file_version(stream.fileno()), data)


def read_gguf(path: Path) -> GGUFModel:
    """Check the headers of all parts of a file, given any one of them."""
    names = part_names(path.name)
    count, first = len(names), path.with_name(names[0])
    if path.name not in names:
        raise CheckpointError(f"{path}: its name numbers it outside its parts, which are 1 to {count}")
    contents = GGUFModel(first, {}, {}, {})
    for index, name in enumerate(names):
        part = path.with_name(name)
        with blaming(part):
            if count > 1 and not os.path.exists(part):
                raise IronValueError(f"part {index + 1} of {count} is missing")
            with _opened(part) as file:
                header = parse_header(file.data)
                if index == 0:
                    contents.metadata.update(header.metadata)
                _check_part(header.metadata, contents.metadata, index, count)
                _add_tensors(contents, file, header)
    stated = contents.metadata.get("split.tensors.count", len(contents.tensors))
    if count > 1 and stated != len(contents.tensors):
        raise CheckpointError(
            f"{first}: its parts should hold {brief(stated)} tensors, but hold {len(contents.tensors)}"
        )
    return contents


def _check_part(own: dict[str, Any], first: dict[str, Any], index: int, count: int) -> None:
    number, total = own.get("split.no", 0), own.get("split.count", 1)
    if type(number) is not int or type(total) is not int:
        raise IronValueError(f"split.no and split.count must be integers, but are {brief((number, total))}")
    total = total or 1  # llama-gguf-split leaves 0 in a file that it has merged
    if count == 1 and total > 1:
        raise IronValueError(
            f"this is part {number + 1} of {total}, and the other parts are found by name; "
            f"name it NAME-{number + 1:05}-of-{total:05}.gguf, and them likewise"
        )
    if count > 1 and (number, total) != (index, count):
        raise IronValueError(
            f"its name says part {index + 1} of {count}, but it is part {number + 1} of {total}"
        )
    if own.get("split.tensors.count") != first.get("split.tensors.count"):
        raise IronValueError(
            "it is part of another model: its split.tensors.count differs from the first part's"
        )


def _add_tensors(contents: GGUFModel, file: _OpenFile, header: Header) -> None:
    tensors = []
    for entry in header.entries:
        with blaming(f"{file.path}: tensor {brief(entry.name)}"):
            tensor, layer = _describe(entry, file)
            if entry.name in contents.tensors or (layer and layer.parts.name in contents.layers):
                raise IronValueError("it is stored twice")
        tensors.append(tensor)
        contents.tensors[entry.name] = tensor
        if layer:
            contents.layers[layer.parts.name] = layer
    _check_coverage(tensors, header, file.data)


def _describe(entry: TensorInfo, file: _OpenFile) -> tuple[StoredTensor, StoredLayer | None]:
    name, shape, kind, offset = entry
    readable = (*_DENSE, *_QUANTIZED, *_WIDENED_BYTES)
    if kind not in readable:
        given = _TYPE_NAMES[kind] if kind < len(_TYPE_NAMES) else f"number {kind}"
        known = either([_TYPE_NAMES[each] for each in readable])
        raise IronValueError(f"its type, {given}, is not supported; we read {known}")
    check_limit("its number of elements", math.prod(max(size, 1) for size in shape), MAX_ELEMENTS)
    if kind in _DENSE:
        return StoredTensor(name, _DENSE[kind], shape, file.path, offset, file.version), None

    spec = _QUANTIZED.get(kind)
    if spec and spec.block:
        block_values, block_bytes = spec.block.values, spec.block.nbytes
    else:
        block_values, block_bytes = _WIDENED_VALUES, _WIDENED_BYTES[kind]
    n, k = math.prod(shape[:-1]), shape[-1] if shape else 1
    count, rest = divmod(k, block_values)
    if rest:
        raise IronValueError(
            f"a row of {_TYPE_NAMES[kind]} is blocks of {block_values} values, but it has {k}"
        )
    tensor = StoredTensor(name, U8, (*shape[:-1], count * block_bytes), file.path, offset, file.version)
    return tensor, _BlockLayer(tensor, (n, k), spec) if spec else _WidenedLayer(tensor, (n, k), kind)


def _check_coverage(tensors: list[StoredTensor], header: Header, data: mmap.mmap) -> None:
    """Tensors lie end to end, each padded to the alignment, so most damage to a size shows here."""
    size = len(data)
    for tensor in tensors:
        if (end := tensor.offset + tensor.nbytes) > size:
            raise IronValueError(
                f"the file is truncated or damaged: tensor {brief(tensor.name)} "
                f"ends at byte {end:,} of {size:,}"
            )
    position = header.data_start
    for tensor in sorted(tensors, key=lambda tensor: (tensor.offset, tensor.nbytes)):
        if tensor.offset != position:
            if tensor.offset % header.alignment:
                fault = "has an offset that is not aligned"
            elif tensor.offset < position:
                fault = "overlaps another"
            else:
                fault = "follows a gap"
            raise IronValueError(f"the header is damaged: tensor {brief(tensor.name)} {fault}")
        position += round_up(tensor.nbytes, header.alignment)
    # Some tools pad a file with zeros.
    if _NOT_ZERO.search(data, position):
        raise IronValueError(
            f"the file is damaged: its tensors end at byte {position:,}, but it has {size:,}"
        )

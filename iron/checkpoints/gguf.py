"""A GGUF file, or the parts of a split one, as tensors and as layers that are views of a memory map."""

import math
import mmap
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from iron.checkpoints.files import blaming, brief, check_regular, file_version
from iron.checkpoints.gguf_header import Header, TensorInfo, check_start, parse_header
from iron.checkpoints.gguf_names import part_names
from iron.checkpoints.readers.base import LayerInfo, Parts, StoredLayer
from iron.checkpoints.safetensors import StoredTensor
from iron.errors import CheckpointError, IronValueError
from iron.formats.block_weight import BlockWeight
from iron.formats.checks import check_size, either
from iron.formats.dtypes import BF16, F16, F32, U8
from iron.formats.packing import round_up
from iron.formats.schemes import SCHEME_TABLE, Scheme
from iron.limits import MAX_ELEMENTS, check_limit

_DENSE = {0: F32, 1: F16, 30: BF16}
_QUANTIZED = {row.gguf_type: row for row in SCHEME_TABLE.values() if row.gguf_type is not None}
_TYPE_NAMES = """F32 F16 Q4_0 Q4_1 Q4_2 Q4_3 Q5_0 Q5_1 Q8_0 Q8_1 Q2_K Q3_K Q4_K Q5_K Q6_K Q8_K IQ2_XXS IQ2_XS
    IQ3_XXS IQ1_S IQ4_NL IQ3_S IQ2_S IQ4_XS I8 I16 I32 I64 F64 IQ1_M BF16 Q4_0_4_4 Q4_0_4_8 Q4_0_8_8 TQ1_0
    TQ2_0 IQ4_NL_4_4 IQ4_NL_4_8 IQ4_NL_8_8 MXFP4 NVFP4 Q1_0""".split()  # noqa: SIM905


class GGUFModel(NamedTuple):
    first_part: Path
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]  # blocks are uint8, with the bytes of a row as the last axis
    layers: dict[str, StoredLayer]


class _MappedFile:
    """All the layers of a file share one memory map, since each map holds a file descriptor."""

    def __init__(self, path: Path) -> None:
        check_regular(path)
        with path.open("rb") as stream:
            check_start(stream.read(24))
            self.path, self.version = path, file_version(stream.fileno())
            self.data = mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.path,)


class _BlockLayer(StoredLayer):
    """A stack of experts, [E, N, K], is one weight of E * N rows."""

    def __init__(self, file: _MappedFile, tensor: StoredTensor, spec: Scheme, k: int) -> None:
        assert spec.block and spec.group_size
        shape = math.prod(tensor.shape[:-1]), k
        check_size(*shape)
        self._file, self._tensor = file, tensor
        self.parts = Parts(tensor.name.removesuffix(".weight"), {"weight": tensor})
        self.info = LayerInfo(shape, spec.name, spec.group_size, F32, spec.zero_point != 0, False)

    @property
    def mapping(self) -> mmap.mmap:
        return self._file.data

    def read(self) -> BlockWeight:
        tensor, data = self._tensor, self._file.data
        # Touching a map beyond the end of a file that has shrunk would kill the process.
        if not self._file.version == file_version(tensor.file) == tensor.version:
            raise IronValueError("the file has changed since it was opened; load it again")
        blocks = np.frombuffer(data, U8, tensor.nbytes, tensor.offset)
        return BlockWeight(self.info.scheme, blocks.reshape(self.info.shape[0], tensor.shape[-1]))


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
            file = _MappedFile(part)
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


def _add_tensors(contents: GGUFModel, file: _MappedFile, header: Header) -> None:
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
    _check_coverage(tensors, header, len(file.data))


def _describe(entry: TensorInfo, file: _MappedFile) -> tuple[StoredTensor, StoredLayer | None]:
    name, shape, kind, offset = entry
    if kind not in _DENSE and kind not in _QUANTIZED:
        given = _TYPE_NAMES[kind] if kind < len(_TYPE_NAMES) else f"number {kind}"
        known = either([_TYPE_NAMES[each] for each in (*_DENSE, *_QUANTIZED)])
        raise IronValueError(f"its type, {given}, is not supported; we read {known}")
    check_limit("its number of elements", math.prod(max(size, 1) for size in shape), MAX_ELEMENTS)
    if kind in _DENSE:
        return StoredTensor(name, _DENSE[kind], shape, file.path, offset, file.version), None
    spec, k = _QUANTIZED[kind], shape[-1] if shape else 1
    assert spec.block
    count, rest = divmod(k, spec.block.values)
    if rest:
        raise IronValueError(
            f"a row of {_TYPE_NAMES[kind]} is blocks of {spec.block.values} values, but it has {k}"
        )
    tensor = StoredTensor(name, U8, (*shape[:-1], count * spec.block.nbytes), file.path, offset, file.version)
    return tensor, _BlockLayer(file, tensor, spec, k)


def _check_coverage(tensors: list[StoredTensor], header: Header, size: int) -> None:
    """Tensors lie end to end, each padded to the alignment, so most damage to a size shows here."""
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
    if position < size:
        raise IronValueError(
            f"the file is damaged: its tensors end at byte {position:,}, but it has {size:,}"
        )

"""Dataflow designs: the model, its checks, its MLIR text and the common patterns."""

from iron.dataflow.device import ARCHITECTURES, COLUMNS, CORES_PER_COLUMN, TARGETS, Device, Tile
from iron.dataflow.expression import Expression, Int, maximum, minimum
from iron.dataflow.image_checks import check_image
from iron.dataflow.instructions import encode
from iron.dataflow.mlir import image_mlir, to_mlir
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
    Instruction,
    Kernel,
    KernelSource,
    Link,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    RuntimeSequence,
    Statement,
    Transfer,
    Wait,
    Worker,
)
from iron.dataflow.query import kernel_sources, object_name
from iron.dataflow.sequence_checks import check, check_step

__all__ = [
    "ARCHITECTURES",
    "COLUMNS",
    "CORES_PER_COLUMN",
    "TARGETS",
    "Acquire",
    "Buffer",
    "Call",
    "Design",
    "Device",
    "Expression",
    "Image",
    "Instruction",
    "Int",
    "Kernel",
    "KernelSource",
    "Link",
    "Loop",
    "ObjectFifo",
    "Release",
    "Rtp",
    "RuntimeSequence",
    "Statement",
    "Tile",
    "Transfer",
    "Wait",
    "Worker",
    "check",
    "check_image",
    "check_step",
    "encode",
    "image_mlir",
    "kernel_sources",
    "maximum",
    "minimum",
    "object_name",
    "to_mlir",
]

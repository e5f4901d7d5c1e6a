"""The structs of aie_kernels/host/executor, field for field: `XStruct` here is `X` there.

Each keeps alive all that it points to.
"""

from collections.abc import Sequence
from ctypes import POINTER, Structure, c_char, c_char_p, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

MAX_ARGUMENTS = 6
MAX_PLACES = 16
SHIM = -1
SLOTS = ("A", "B", "S", "M", "V", "loads")

Status = IntEnum("Status", "DONE BAD_BUFFERS INTERRUPTED OUT_OF_MEMORY FAILED", start=0)
VariableKind = IntEnum("VariableKind", "INPUT OUTPUT BUFFER INTEGER", start=0)
OpCode = IntEnum("OpCode", "ACQUIRE RELEASE CALL LOOP RTP_LOOP NEXT ROUND_START ROUND_END", start=0)
WorkCode = IntEnum("WorkCode", "CORES COPY TAKE", start=0)
StepCode = IntEnum("StepCode", "TRANSFER WAIT", start=0)


@cache
def span_of(item: Any) -> Any:
    return type("Span", (Structure,), {"_fields_": (("data", POINTER(item)), ("size", c_int64))})


def span(item: Any, values: Sequence[Any]) -> Any:
    return span_of(item)(_array_of(item, len(values).bit_length())(*values), len(values))


@cache
def _array_of(item: Any, size_class: int) -> Any:
    """Sizes go up in powers of two, since each new array type is slow to make."""
    return item * (1 << size_class)


def _integers(names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, c_int64) for name in names.split())


class VariableStruct(Structure):
    _fields_ = (*_integers("kind value"), ("name", c_char_p), *_integers("bursts"))


class OpStruct(Structure):
    _fields_ = (
        *_integers("code variable jump number argument_count"),
        ("arguments", c_int64 * MAX_ARGUMENTS),
        ("kernel", c_void_p),
        ("bind_core", c_void_p),
        ("name", c_char_p),
    )


class ProgramStruct(Structure):
    _fields_ = (
        ("tile", c_char_p),
        ("ops", span_of(OpStruct)),
        ("variables", span_of(VariableStruct)),
        ("port_count", c_int64),
    )


class ArgumentStruct(Structure):
    _fields_ = _integers("written")


class ValueStruct(Structure):
    _fields_ = _integers("base slot")


class PlaceStruct(Structure):
    _fields_ = (("buffer", c_int64), ("offset", ValueStruct), ("nbytes", ValueStruct))


class TransferStruct(Structure):
    _fields_ = (
        ("place", c_int64),
        ("offset", ValueStruct),
        ("length", ValueStruct),
        ("counts", ValueStruct * 3),
        ("strides", c_int64 * 3),
    )


class PortPlanStruct(Structure):
    _fields_ = (("transfers", span_of(TransferStruct)), *_integers("offset period shared"))


class CorePlanStruct(Structure):
    _fields_ = (
        ("program", POINTER(ProgramStruct)),
        ("ports", span_of(PortPlanStruct)),
        ("column", c_int64),
    )


class AxisStruct(Structure):
    _fields_ = (("count", ValueStruct), *_integers("to source"))


class WorkStruct(Structure):
    _fields_ = (
        ("code", c_int64),
        ("places", span_of(PlaceStruct)),
        ("cores", span_of(CorePlanStruct)),
        ("axes", span_of(AxisStruct)),
        ("nbytes", ValueStruct),
    )


class PlanStruct(Structure):
    _fields_ = (("arguments", span_of(ArgumentStruct)), ("steps", span_of(WorkStruct)))


class RingStruct(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_integers("nbytes depth"),
        ("writers", span_of(c_int64)),
        ("readers", span_of(c_int64)),
    )


class EndStruct(Structure):
    _fields_ = _integers("ring offset batch")


class FifoStruct(Structure):
    _fields_ = (("name", c_char_p), *_integers("nbytes shim_column source"), ("sinks", span_of(c_int64)))


class SimCoreStruct(Structure):
    _fields_ = (("program", POINTER(ProgramStruct)), ("ends", span_of(c_int64)), ("first_tally", c_int64))


class NetworkStruct(Structure):
    _fields_ = (
        ("rings", span_of(RingStruct)),
        ("ends", span_of(EndStruct)),
        ("fifos", span_of(FifoStruct)),
        ("cores", span_of(SimCoreStruct)),
    )


class StepStruct(Structure):
    _fields_ = (
        *_integers("code fifo argument offset length bd token"),
        ("counts", c_int64 * 3),
        ("strides", c_int64 * 3),
    )


class SimSequenceStruct(Structure):
    _fields_ = (
        ("network", POINTER(NetworkStruct)),
        ("arguments", span_of(ArgumentStruct)),
        ("steps", span_of(StepStruct)),
    )


class TallyStruct(Structure):
    _fields_ = (*_integers("calls cycles"), ("slots", c_int64 * len(SLOTS)))


class ReportStruct(Structure):
    _fields_ = (
        ("tallies", POINTER(TallyStruct)),
        ("objects", POINTER(c_int64)),
        ("message", POINTER(c_char)),
        *_integers("message_size dram_read dram_written"),
    )

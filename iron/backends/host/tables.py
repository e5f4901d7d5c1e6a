"""The structs of aie_kernels/host/executor, field for field. Each keeps alive all that it points to."""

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
Kind = IntEnum("Kind", "INPUT OUTPUT BUFFER INTEGER", start=0)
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


class Variable(Structure):
    _fields_ = (*_integers("kind value"), ("name", c_char_p), *_integers("bursts"))


class Op(Structure):
    _fields_ = (
        *_integers("code variable jump number argument_count"),
        ("arguments", c_int64 * MAX_ARGUMENTS),
        ("kernel", c_void_p),
        ("bind_core", c_void_p),
        ("name", c_char_p),
    )


class Program(Structure):
    _fields_ = (
        ("tile", c_char_p),
        ("ops", span_of(Op)),
        ("variables", span_of(Variable)),
        ("port_count", c_int64),
    )


class Argument(Structure):
    _fields_ = _integers("written")


class Value(Structure):
    _fields_ = _integers("base slot")


class Place(Structure):
    _fields_ = (("buffer", c_int64), ("offset", Value), ("nbytes", Value))


class Transfer(Structure):
    _fields_ = (
        ("place", c_int64),
        ("offset", Value),
        ("length", Value),
        ("counts", Value * 3),
        ("strides", c_int64 * 3),
    )


class PortPlan(Structure):
    _fields_ = (("transfers", span_of(Transfer)), *_integers("offset period shared"))


class CorePlan(Structure):
    _fields_ = (
        ("program", POINTER(Program)),
        ("ports", span_of(PortPlan)),
        ("column", c_int64),
    )


class Axis(Structure):
    _fields_ = (("count", Value), *_integers("to source"))


class Work(Structure):
    _fields_ = (
        ("code", c_int64),
        ("places", span_of(Place)),
        ("cores", span_of(CorePlan)),
        ("axes", span_of(Axis)),
        ("nbytes", Value),
    )


class Plan(Structure):
    _fields_ = (("arguments", span_of(Argument)), ("steps", span_of(Work)))


class Ring(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_integers("nbytes depth"),
        ("writers", span_of(c_int64)),
        ("readers", span_of(c_int64)),
    )


class End(Structure):
    _fields_ = _integers("ring offset batch")


class Fifo(Structure):
    _fields_ = (("name", c_char_p), *_integers("nbytes shim_column source"), ("sinks", span_of(c_int64)))


class SimCore(Structure):
    _fields_ = (("program", POINTER(Program)), ("ends", span_of(c_int64)), ("first_tally", c_int64))


class Network(Structure):
    _fields_ = (
        ("rings", span_of(Ring)),
        ("ends", span_of(End)),
        ("fifos", span_of(Fifo)),
        ("cores", span_of(SimCore)),
    )


class Step(Structure):
    _fields_ = (
        *_integers("code fifo argument offset length bd token"),
        ("counts", c_int64 * 3),
        ("strides", c_int64 * 3),
    )


class SimSequence(Structure):
    _fields_ = (("network", POINTER(Network)), ("arguments", span_of(Argument)), ("steps", span_of(Step)))


class Tally(Structure):
    _fields_ = (*_integers("calls cycles"), ("slots", c_int64 * len(SLOTS)))


class Report(Structure):
    _fields_ = (
        ("tallies", POINTER(Tally)),
        ("objects", POINTER(c_int64)),
        ("message", POINTER(c_char)),
        *_integers("message_size dram_read dram_written"),
    )

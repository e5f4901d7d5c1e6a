"""Does each transfer fit its fields and its buffer? aiecc silently cuts or splits several that do not."""

from iron.dataflow.checks.hardware import (
    INT32,
    LIMITS,
    MAX_COUNT,
    MAX_HOST_BUFFERS,
    MAX_OFFSET,
    MAX_REPEAT,
    MAX_STRIDE,
)
from iron.dataflow.model import ObjectFifo, RuntimeSequence, Transfer
from iron.dataflow.sequences import WORD, is_linear, known, pattern
from iron.errors import DesignError

_SHIM = LIMITS["shim"]


def fifo_error(fifo: ObjectFifo, message: str) -> DesignError:
    shim = fifo.producer if fifo.producer.kind == "shim" else fifo.consumers[0]
    return DesignError(f"{shim}, fifo {fifo.name}: {message}")


def check_arguments(sequence: RuntimeSequence) -> None:
    if (count := len(sequence.arguments)) > MAX_HOST_BUFFERS:
        raise DesignError(
            f"the runtime sequence has {count} host buffers, but the limit is {MAX_HOST_BUFFERS}; "
            "pack two into one"
        )
    for number, nbytes in enumerate(map(known, sequence.arguments)):
        if nbytes <= 0:
            raise DesignError(f"host buffer {number} has {nbytes} bytes, which XRT refuses; remove it")


def check_transfer(transfer: Transfer, arguments: tuple[int, ...]) -> None:
    if fault := _shape_fault(transfer) or _place_fault(transfer, arguments):
        raise fifo_error(transfer.fifo, fault)


def check_shape(transfer: Transfer) -> None:
    if fault := _shape_fault(transfer):
        raise fifo_error(transfer.fifo, fault)


def _shape_fault(transfer: Transfer) -> str | None:
    length, repeat = known(transfer.length), known(transfer.repeat)
    if not 1 <= repeat <= MAX_REPEAT:
        return f"repeat must be from 1 to {MAX_REPEAT}, not {repeat}; use several transfers"
    if length <= 0 or length % WORD:
        return f"a length must be a positive multiple of {WORD}, not {length:,}; pad it"
    if len(transfer.dims) > 2:
        return f"a transfer has {len(transfer.dims)} dims, but the limit is 2; use repeat and stride too"
    dims = [(known(count), stride) for count, stride in transfer.dims]
    for count, stride in (*dims, (repeat if transfer.stride else 1, transfer.stride)):
        if count < 1:
            return f"a count must be positive, not {count:,}; leave the transfer out"
        if stride % WORD or not (count > 1) * WORD <= stride <= MAX_STRIDE:
            return f"a stride must be a multiple of {WORD} from {WORD} to {MAX_STRIDE:,}, not {stride:,}"
    if (nbytes := known(transfer.nbytes) // repeat) > _SHIM.descriptor_bytes:
        return f"a transfer has {nbytes:,} bytes, but the limit is {_SHIM.descriptor_bytes:,}; split the work"
    sizes, strides = pattern(transfer)
    if not is_linear(sizes, strides) and max(sizes[2:]) > MAX_COUNT:
        return (
            f"a strided transfer has {sizes[2]:,} runs of {sizes[3]:,} words, but the limit is "
            f"{MAX_COUNT:,} of each; use several transfers"
        )
    if any(known(word) not in INT32 for words in transfer.command for word in words):
        return f"a command's words must be int32, but are {transfer.command}"
    return None


def _place_fault(transfer: Transfer, arguments: tuple[int, ...]) -> str | None:
    offset, end = known(transfer.offset), known(transfer.end)
    if not 0 <= transfer.argument < len(arguments):
        return f"there is no host buffer {transfer.argument}; the sequence has {len(arguments)}"
    if not 0 <= transfer.bd < _SHIM.descriptors:
        return f"bd must be from 0 to {_SHIM.descriptors - 1}, not {transfer.bd}"
    if not 0 <= offset <= MAX_OFFSET or offset % WORD:
        return f"an offset must be a multiple of {WORD} from 0 to {MAX_OFFSET:,}, not {offset:,}"
    if end > arguments[transfer.argument]:
        return (
            f"a transfer ends at byte {end:,}, past the end of host buffer {transfer.argument}, "
            f"which has {arguments[transfer.argument]:,}; enlarge the buffer"
        )
    if transfer.is_output and not transfer.token:
        return "an output cannot be awaited without a token; set token=True and add a Wait"
    return None

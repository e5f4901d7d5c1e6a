"""Prints a design as MLIR text, in the spelling of mlir-aie 1.4.3 and later.

The printer prints what it is given: `check` a design before its text goes to a compiler.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate, count

from iron.dataflow.device import COLUMNS, WORD, Tile
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Design,
    Image,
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
from iron.dataflow.query import Channel, calls, ends, known, object_name, pattern, shim_channels

_FOR_EVER = (1 << 63) - 1


def to_mlir(design: Design, with_ports: bool = False) -> str:
    """`with_ports` spells a fifo's DMA channel as releases after 1.4.4 may want it."""
    return _module(design.image, _sequence(design.sequence), with_ports)


def image_mlir(image: Image) -> str:
    """Print all but the runtime sequence, which is what two designs that share an xclbin have in common."""
    return _module(image, ())


def _module(image: Image, sequence: Iterable[str], with_ports: bool = False) -> str:
    target, columns = image.device.target, image.device.columns
    device = target if columns == COLUMNS[target] else f"{target}_{columns}col"
    inner = _block(f"aie.device({device})", (*_image(image, with_ports), *sequence))
    return "\n".join(_block("module", inner)) + "\n"


def _block(head: str, lines: Iterable[str], tail: str = "") -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), f"}}{tail}"]


def _tile(tile: Tile) -> str:
    return f"%tile_{tile.column}_{tile.row}"


def _bytes(nbytes: int) -> str:
    return f"memref<{nbytes}xi8>"


class _MemrefTypes:
    """Everything is bytes, but for the buffers that hold commands."""

    def __init__(self, image: Image) -> None:
        self._words = {worker.command.name for worker in image.workers if worker.command}

    def of(self, value: ObjectFifo | Buffer | int) -> str:
        if not isinstance(value, ObjectFifo | Buffer):
            return "i32"
        return f"memref<{value.nbytes // 4}xi32>" if value.name in self._words else _bytes(value.nbytes)

    def signature(self, call: Call) -> str:
        return f"({', '.join(map(self.of, call.arguments))})"


def _image(image: Image, with_ports: bool) -> Iterator[str]:
    types = _MemrefTypes(image)
    tiles = {tile for fifo in image.fifos for tile in ends(fifo)}
    tiles |= {buffer.tile for buffer in image.buffers} | {worker.tile for worker in image.workers}
    for tile in sorted(tiles):
        yield f"{_tile(tile)} = aie.tile({tile.column}, {tile.row})"
    for name, call in {call.kernel.name: call for call in calls(image)}.items():
        link = f'link_with = "{object_name(call.kernel.source)}"'
        yield f"func.func private @{name}{types.signature(call)} attributes {{{link}}}"
    channels = shim_channels(image)
    yield from (_fifo(fifo, channels.get(fifo.name), with_ports) for fifo in image.fifos)
    yield from map(_link, image.links)
    for buffer in image.buffers:
        symbol = f'sym_name = "{buffer.name}"'
        yield f"%buffer_{buffer.name} = aie.buffer({_tile(buffer.tile)}) {{{symbol}}} : {types.of(buffer)}"
    for worker in image.workers:
        yield from _CorePrinter(worker, types).lines()


def _fifo(fifo: ObjectFifo, channel: Channel | None, with_ports: bool) -> str:
    depth = f"{fifo.depth} : i32"
    depths = [fifo.depth_at(tile) for tile in ends(fifo)]
    if max(depths) > 2 or len(set(depths)) > 1:  # given one number, aiecc gives a core only two buffers
        depth = f"[{', '.join(f'{each} : i32' for each in depths)}]"
    pin = f" {{{_pin(channel, with_ports)}}}" if channel else ""
    tiles = f"{_tile(fifo.producer)}, {{{', '.join(map(_tile, fifo.consumers))}}}"
    return f"aie.objectfifo @{fifo.name}({tiles}, {depth}){pin} : !aie.objectfifo<{_bytes(fifo.nbytes)}>"


def _pin(channel: Channel, with_ports: bool) -> str:
    if with_ports:
        port = f"#aie.end_port<DMA : {channel.number}>"
        return f"prod_port = {port}" if channel.from_host else f"cons_ports = [{port}]"
    if channel.from_host:
        return f"prod_dma_channel = {channel.number} : i32"
    return f"cons_dma_channels = array<i32: {channel.number}>"


def _link(link: Link) -> str:
    def names(fifos: tuple[ObjectFifo, ...]) -> str:
        return f"[{', '.join(f'@{fifo.name}' for fifo in fifos)}]"

    def offsets(fifos: tuple[ObjectFifo, ...]) -> list[int]:
        return [0, *accumulate(fifo.nbytes for fifo in fifos[:-1])] if len(fifos) > 1 else []

    route = f"{names(link.inputs)} -> {names(link.outputs)}"
    return f"aie.objectfifo.link {route}({offsets(link.inputs)} {offsets(link.outputs)})"


class _Constants:
    """Names each constant, and defines it once at the top of its region."""

    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def __call__(self, value: int, kind: str = "index") -> str:
        name = f"%c{value:d}" if kind == "index" else f"%c{value:d}_{kind}"
        self.definitions[name] = f"{name} = arith.constant {value:d} : {kind}"
        return name


class _CorePrinter:
    def __init__(self, worker: Worker, types: _MemrefTypes) -> None:
        self._worker = worker
        self._types = types
        self._constant = _Constants()
        self._values = (f"%{number}" for number in count())
        self._held: dict[str, str] = {}

    def lines(self) -> list[str]:
        worker = self._worker
        rounds = list(self._statement(Loop(_FOR_EVER, worker.body)))
        attributes = f" {{dynamic_objfifo_lowering = true, stack_size = {worker.stack_size} : i32}}"
        body = (*self._constant.definitions.values(), *rounds, "aie.end")
        return _block(f"aie.core({_tile(worker.tile)})", body, attributes)

    def _statement(self, statement: Statement) -> Iterator[str]:
        match statement:
            case Acquire(fifo):
                value = self._held[fifo.name] = next(self._values)
                yield f"{value} = aie.objectfifo.acquire {self._port(fifo)} : {_bytes(fifo.nbytes)}"
            case Release(fifo):
                yield f"aie.objectfifo.release {self._port(fifo)}"
            case Call(kernel, arguments):
                values = ", ".join(map(self._argument, arguments))
                yield f"func.call @{kernel.name}({values}) : {self._types.signature(statement)} -> ()"
            case Loop(times, body):
                start, step = self._constant(0), self._constant(1)
                if isinstance(times, Rtp):
                    word, stop = next(self._values), next(self._values)
                    place = f"%buffer_{times.buffer.name}[{self._constant(times.index)}]"
                    yield f"{word} = memref.load {place} : {self._types.of(times.buffer)}"
                    yield f"{stop} = arith.index_cast {word} : i32 to index"
                else:
                    stop = self._constant(times)
                head = f"scf.for {next(self._values)} = {start} to {stop} step {step}"
                yield from _block(head, (line for inner in body for line in self._statement(inner)))

    def _port(self, fifo: ObjectFifo) -> str:
        return f"@{fifo.name}({'Produce' if fifo.producer == self._worker.tile else 'Consume'}, 1)"

    def _argument(self, argument: ObjectFifo | Buffer | int) -> str:
        if isinstance(argument, ObjectFifo):
            return self._held[argument.name]
        return f"%buffer_{argument.name}" if isinstance(argument, Buffer) else self._constant(argument, "i32")


def _sequence(sequence: RuntimeSequence) -> list[str]:
    lines = []
    for step in sequence.steps:
        match step:
            case Transfer():
                lines.append(_transfer(step, known(sequence.arguments[step.argument])))
            case Wait(fifo):
                lines.append(f"aiex.npu.dma_wait {{symbol = @{fifo.name}}}")
    arguments = ", ".join(f"%arg{i}: {_bytes(known(size))}" for i, size in enumerate(sequence.arguments))
    return _block(f"aie.runtime_sequence({arguments})", lines)


def _transfer(transfer: Transfer, argument_bytes: int) -> str:
    sizes, strides = pattern(transfer)
    shape = f"{[*sizes[:3], WORD * sizes[3]]}{[*(WORD * stride for stride in strides[:3]), 1]}"
    attributes = f"id = {transfer.bd} : i64, metadata = @{transfer.fifo.name}"
    if transfer.token:
        attributes += ", issue_token = true"
    operation = f"aiex.npu.dma_memcpy_nd(%arg{transfer.argument}[0, 0, 0, {transfer.offset}]{shape})"
    return f"{operation} {{{attributes}}} : {_bytes(argument_bytes)}"

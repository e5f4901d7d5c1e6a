"""Checks an image before any compiler sees it: its structure, its cores' bodies and its resources."""

from collections import Counter, defaultdict
from typing import NamedTuple
from weakref import WeakSet

from iron.dataflow.device import (
    COLUMNS,
    CORES_PER_COLUMN,
    FIRST_CORE_ROW,
    GLOBALS_BYTES,
    INT32,
    LIMITS,
    LINKS_DOWN,
    MAX_KERNEL_ARGUMENTS,
    VECTOR_BYTES,
    WORD,
    Device,
    Tile,
)
from iron.dataflow.model import (
    Acquire,
    Buffer,
    Call,
    Image,
    Kernel,
    KernelSource,
    Link,
    Loop,
    ObjectFifo,
    Release,
    Rtp,
    Statement,
    Worker,
)
from iron.dataflow.query import calls, ends, kernel_sources, object_name
from iron.errors import DesignError

_RESERVED = ("main", "sequence")  # symbols that aiecc defines itself


_passed: WeakSet[Image] = WeakSet()


def check_image(image: Image) -> None:
    """Raise DesignError unless the image fits the NPU. It is checked once, however many designs share it."""
    if image not in _passed:
        _check_structure(image)
        _check_bodies(image)
        _check_resources(image)
        _check_ways_down(image)
        _passed.add(image)


def _check_ways_down(image: Image) -> None:
    """All that leaves the cores must cross one row of links. aiecc takes minutes to find that it cannot."""
    from_cores = [fifo for fifo in image.fifos if fifo.producer.kind == "core"]
    leaving = [fifo for fifo in from_cores if any(tile.kind != "core" for tile in fifo.consumers)]
    if len(leaving) > (most := LINKS_DOWN * image.device.columns):
        raise DesignError(
            f"{len(leaving)} fifos leave the cores, but {image.device.columns} columns can route only {most}"
        )


def _check_structure(image: Image) -> None:
    _check_device(image.device)
    _check_tiles(image)
    _check_names(image)
    _check_objects(image)
    for fifo in image.fifos:
        _check_fifo(fifo)
    for link in image.links:
        _check_link(link, image)
    _check_memory_ends(image)
    for buffer in image.buffers:
        _check_size(buffer.tile, f"buffer {buffer.name}", buffer.nbytes)
    for worker in image.workers:
        _check_size(worker.tile, "the stack", worker.stack_size)


def _check_device(device: Device) -> None:
    if device.target not in COLUMNS:
        raise DesignError(f"the target must be one of {', '.join(COLUMNS)}, not {device.target!r}")
    if not 1 <= device.columns <= COLUMNS[device.target]:
        raise DesignError(
            f"num_aie_columns must be from 1 to {COLUMNS[device.target]} on {device.target}, "
            f"not {device.columns}"
        )


def _check_tiles(image: Image) -> None:
    workers = Counter(worker.tile for worker in image.workers)
    tiles = {*workers, *(b.tile for b in image.buffers), *(tile for f in image.fifos for tile in ends(f))}
    columns, rows = image.device.columns, FIRST_CORE_ROW + CORES_PER_COLUMN
    for tile in sorted(tiles):
        if not (0 <= tile.column < columns and 0 <= tile.row < rows):
            raise DesignError(
                f"tile ({tile.column}, {tile.row}) is outside the device, which has {columns} columns of "
                f"{CORES_PER_COLUMN} cores; lower num_channels or num_aie_columns"
            )
        if workers[tile] > 1:
            raise DesignError(f"{tile} has {workers[tile]} workers, but runs one; give each its own core")
        if workers[tile] and tile.kind != "core":
            raise DesignError(f"{tile} cannot run a worker; move it to a core")
        if not workers[tile] and tile.kind == "core":
            raise DesignError(f"{tile} has a fifo or a buffer but no worker; add one, or remove them")
    for buffer in image.buffers:
        if buffer.tile.kind != "core":
            raise DesignError(f"{buffer.tile} cannot hold buffer {buffer.name}; move it to a core")
    if not workers:
        raise DesignError("the image has no worker; it needs at least one")


def _check_names(image: Image) -> None:
    kernels: dict[Kernel, None] = dict.fromkeys(call.kernel for call in calls(image))
    symbols = [part.name for parts in (image.fifos, image.buffers, kernels) for part in parts]
    defines = [name for kernel in kernels for name, _ in kernel.source.defines]
    for name in (*symbols, *defines):
        if not (name.isascii() and name.isidentifier()):
            raise DesignError(f"{name!r} is not a plain identifier; use ASCII letters, digits and _")
    for name, uses in Counter((*symbols, *_RESERVED)).items():
        if uses > 1:
            raise DesignError(
                f"the name {name} is taken; every fifo, buffer and kernel needs its own, "
                f"and aiecc keeps {' and '.join(_RESERVED)}"
            )


def _check_objects(image: Image) -> None:
    seen: dict[str, KernelSource] = {}
    for source in kernel_sources(image):
        other = seen.setdefault(object_name(source), source)
        if other.path != source.path:
            raise DesignError(f"{other.path} and {source.path} would build one object file; rename one")


def _check_size(tile: Tile, what: str, nbytes: int) -> None:
    if nbytes <= 0 or nbytes % VECTOR_BYTES:
        raise DesignError(
            f"{tile}: {what} has {nbytes:,} bytes, but must be a positive multiple of {VECTOR_BYTES}, "
            "or vector loads and stores go wrong silently; round it up"
        )


def _check_fifo(fifo: ObjectFifo) -> None:
    where = f"{fifo.producer}: fifo {fifo.name}"
    if (depth := min(map(fifo.depth_at, ends(fifo)))) < 1:
        raise DesignError(f"{where} has depth {depth}; it needs at least 1")
    if not fifo.consumers:
        raise DesignError(f"{where} has no consumer; it needs at least one")
    if len(set(fifo.consumers)) < len(fifo.consumers):
        raise DesignError(f"{where} names a consumer twice; name each once")
    for consumer in fifo.consumers:
        if consumer.kind == fifo.producer.kind:
            raise DesignError(f"{where} goes to {consumer}; a fifo must join tiles of different kinds")
        if len(fifo.consumers) > 1 and (consumer.kind != "core" or fifo.producer.kind == "core"):
            raise DesignError(f"{where} is broadcast to {consumer}; only cores can share a fifo")
    for tile in ends(fifo):
        if tile.kind == "core":  # an object that no core sees is a sum of these, so it is aligned too
            _check_size(tile, f"an object of fifo {fifo.name}", fifo.nbytes)


def _check_link(link: Link, image: Image) -> None:
    fifos = (*link.inputs, *link.outputs)
    what = f"the link of {', '.join(fifo.name for fifo in fifos)}"
    if min(len(link.inputs), len(link.outputs)) != 1:
        raise DesignError(f"{what} must split one fifo, or join into one")
    for fifo in fifos:
        if fifo not in image.fifos:
            raise DesignError(f"{what} uses fifo {fifo.name}, which is not in the image; add it")
    tile = link.outputs[0].producer
    meet = {*(t for fifo in link.inputs for t in fifo.consumers), *(fifo.producer for fifo in link.outputs)}
    if meet != {tile} or tile.kind != "memory":
        raise DesignError(f"{tile}: the fifos of {what} must all meet on one memory tile")
    outer = [fifo for fifo in fifos if any(end.kind == "shim" for end in ends(fifo))]
    if tuple(outer) not in (link.inputs, link.outputs) or len(outer) != 1:
        raise DesignError(f"{tile}: {what} must have one shim fifo on one side, and cores on the other")
    taken, given = (sum(fifo.nbytes for fifo in side) for side in (link.inputs, link.outputs))
    is_batched = len(fifos) == 2 and tuple(outer) == link.inputs and taken > 0 and taken % given == 0
    if taken != given and not is_batched:
        raise DesignError(f"{tile}: {what} takes {taken:,} bytes and gives {given:,}; make them equal")
    if len({fifo.depth for fifo in fifos}) > 1:
        raise DesignError(f"{tile}: the fifos of {what} share their buffers; give them one depth")


def _check_memory_ends(image: Image) -> None:
    links = Counter(fifo.name for link in image.links for fifo in (*link.inputs, *link.outputs))
    for fifo in image.fifos:
        for tile in ends(fifo):
            if tile.kind == "memory" and links[fifo.name] != 1:
                raise DesignError(
                    f"{tile}: fifo {fifo.name} is in {links[fifo.name]} links; put it in exactly one"
                )


_Signatures = dict[str, tuple[str, ...]]


def _check_bodies(image: Image) -> None:
    signatures: _Signatures = {}
    for worker in image.workers:
        _BodyCheck(worker, image, signatures).check()


class _BodyCheck:
    def __init__(self, worker: Worker, image: Image, signatures: _Signatures) -> None:
        self._worker = worker
        self._signatures = signatures
        self._fifos = {fifo.name: fifo for fifo in image.fifos if worker.tile in ends(fifo)}
        self._buffers = {buffer.name: buffer for buffer in image.buffers if buffer.tile == worker.tile}
        self._used: set[str] = set()
        self._fed = False  # has the round certainly acquired an input by now?

    def check(self) -> None:
        self._check_command()
        self._walk(self._worker.body, set())
        for name in self._fifos.keys() - self._used:
            raise self._error(f"fifo {name} is never acquired, so its other end would hang; use or remove it")
        if not self._fed:
            raise self._error("a round may acquire no input, so the core would never stop; give it one")

    def _check_command(self) -> None:
        if (command := self._worker.command) is None:
            return
        match self._worker.body:
            case (Acquire(fifo), Call(_, arguments), *_) if arguments == (fifo, command):
                if fifo.producer == self._worker.tile or fifo.nbytes < command.nbytes:
                    raise self._error(f"commands need an input of at least {command.nbytes} bytes an object")
            case _:
                raise self._error("the round does not begin by keeping its command; use `commanded`")

    def _walk(self, body: tuple[Statement, ...], outer: set[str]) -> None:
        """A block may use the objects held around it, but must release just what it acquires."""
        held: set[str] = set()
        for statement in body:
            match statement:
                case Acquire(fifo):
                    self._own(fifo)
                    if fifo.name in held or fifo.name in outer:
                        raise self._error(f"fifo {fifo.name} is acquired while held; release it first")
                    held.add(fifo.name)
                    self._used.add(fifo.name)
                    self._fed |= fifo.producer != self._worker.tile
                case Release(fifo):
                    self._own(fifo)
                    if fifo.name not in held:
                        raise self._error(
                            f"fifo {fifo.name} is released but not held; acquire it first, in the same block"
                        )
                    held.remove(fifo.name)
                case Call():
                    self._call(statement, held | outer)
                case Loop():
                    self._loop(statement, held | outer)
        for name in sorted(held):
            raise self._error(
                f"an object of fifo {name} is never released, so the fifo would hang; "
                "release it in the block that acquires it"
            )

    def _loop(self, loop: Loop, held: set[str]) -> None:
        fed = self._fed
        if isinstance(loop.count, Rtp):
            self._read(loop.count)
        elif not 0 < loop.count < INT32.stop:
            raise self._error(f"a loop's count must be from 1 to {INT32[-1]:,}, not {loop.count:,}")
        self._walk(loop.body, held)
        if isinstance(loop.count, Rtp):  # it may not run at all
            self._fed = fed

    def _read(self, rtp: Rtp) -> None:
        self._own(rtp.buffer)
        if rtp.buffer != self._worker.command:
            raise self._error(
                f"a loop reads {_name(rtp)}, which is not in the core's command; use `commanded`"
            )
        words = rtp.buffer.nbytes // WORD
        if not 0 <= rtp.index < words:
            raise self._error(f"{_name(rtp)} is outside its buffer of {words} words; enlarge the buffer")

    def _call(self, call: Call, held: set[str]) -> None:
        name, types = call.kernel.name, []
        if len(call.arguments) > MAX_KERNEL_ARGUMENTS:
            raise self._error(
                f"kernel {name} takes {len(call.arguments)} arguments, but the limit is "
                f"{MAX_KERNEL_ARGUMENTS}; merge buffers, or make constants into defines"
            )
        for argument in call.arguments:
            if isinstance(argument, ObjectFifo | Buffer):
                self._own(argument)
                if isinstance(argument, ObjectFifo) and argument.name not in held:
                    raise self._error(
                        f"kernel {name} uses fifo {argument.name}, which is not held; acquire it first"
                    )
                kind = "bytes of command" if argument == self._worker.command else "bytes"
                types.append(f"{argument.nbytes} {kind}")
            elif isinstance(argument, int) and argument in INT32:
                types.append("int32")
            else:
                raise self._error(f"kernel {name} is given {argument!r}; pass a fifo, a buffer or an int32")
        declared = self._signatures.setdefault(name, tuple(types))
        if declared != tuple(types):
            raise self._error(
                f"kernel {name} is called on ({', '.join(types)}), but elsewhere on ({', '.join(declared)}); "
                "give each signature its own kernel"
            )

    def _own(self, part: ObjectFifo | Buffer) -> None:
        kind, own = ("fifo", self._fifos) if isinstance(part, ObjectFifo) else ("buffer", self._buffers)
        found = own.get(part.name)
        if found is not part and found != part:
            raise self._error(f"the image has no such {kind} as {part.name} on this tile; add it")

    def _error(self, message: str) -> DesignError:
        return DesignError(f"{self._worker.tile}: {message}")


def _name(rtp: Rtp) -> str:
    return f"RTP {rtp.buffer.name}[{rtp.index}]"


_FEWER_FIFOS = {
    "core": "pack two streams into one fifo",
    "memory": "lower num_channels and raise num_aie_columns, or pack two streams into one fifo",
    "shim": "raise num_aie_columns, or pack two streams into one fifo",
}
_SHALLOWER = "lower num_channels or the fifos' depth"


class _FifoEnd(NamedTuple):
    """A fifo's end on one tile, which takes one DMA channel."""

    fifo: ObjectFifo
    depth: int
    outward: bool
    pieces: int  # a linked object moves in one piece for each core
    shared: bool  # does it live in the buffers of another fifo of its link?

    @property
    def descriptors(self) -> int:
        return self.depth * self.pieces


def _check_resources(image: Image) -> None:
    fixed: dict[Tile, dict[str, int]] = defaultdict(dict)
    for buffer in image.buffers:
        fixed[buffer.tile][f"buffer {buffer.name}"] = buffer.nbytes
    for worker in image.workers:
        fixed[worker.tile] |= {"stack": worker.stack_size, "globals": GLOBALS_BYTES}
    # Cores first: their limits have the plainest remedy.
    for tile, tile_ends in sorted(_ends(image).items(), key=lambda item: (item[0].kind, item[0])):
        _check_channels(tile, tile_ends)
        if tile.kind != "shim":  # its descriptors belong to the runtime sequence
            _check_memory(tile, tile_ends, fixed[tile])
            _check_descriptors(tile, tile_ends)


def _ends(image: Image) -> dict[Tile, list[_FifoEnd]]:
    pieces: dict[str, int] = {}
    for link in image.links:
        (whole,), parts = sorted((link.inputs, link.outputs), key=len)
        pieces[whole.name] = len(parts)
    found = defaultdict(list)
    for fifo in image.fifos:
        for tile in ends(fifo):
            linked = tile.kind == "memory"
            count = pieces.get(fifo.name, 1) if linked else 1
            shared = linked and fifo.name not in pieces
            found[tile].append(_FifoEnd(fifo, fifo.depth_at(tile), tile == fifo.producer, count, shared))
    return found


def _require(tile: Tile, used: int, what: str, limit: int, remedy: str) -> None:
    if used > limit:
        raise DesignError(f"{tile} needs {used:,} {what}, but the limit is {limit:,}; {remedy}")


def _check_channels(tile: Tile, tile_ends: list[_FifoEnd]) -> None:
    limits, remedy = LIMITS[tile.kind], _FEWER_FIFOS[tile.kind]
    for outward, direction in ((False, "input"), (True, "output")):
        names = [end.fifo.name for end in tile_ends if end.outward == outward]
        _require(tile, len(names), f"DMA {direction} channels ({', '.join(names)})", limits.channels, remedy)
    locks = sum(2 * end.pieces for end in tile_ends if not end.shared)
    _require(tile, locks, "locks", limits.locks, remedy)


def _check_memory(tile: Tile, tile_ends: list[_FifoEnd], fixed: dict[str, int]) -> None:
    parts = {f"fifo {e.fifo.name}": e.depth * e.fifo.nbytes for e in tile_ends if not e.shared} | fixed
    detail = ", ".join(f"{name} {nbytes:,}" for name, nbytes in parts.items())
    remedy = "lower tile_size" if tile.kind == "core" else "lower tile_size or num_channels"
    _require(tile, sum(parts.values()), f"bytes of memory ({detail})", LIMITS[tile.kind].memory, remedy)


def _check_descriptors(tile: Tile, tile_ends: list[_FifoEnd]) -> None:
    limits = LIMITS[tile.kind]
    longest = max(end.fifo.nbytes for end in tile_ends if end.pieces == 1)
    _require(tile, longest, "bytes in one buffer descriptor", limits.descriptor_bytes, "lower tile_size")
    _require(
        tile, sum(e.descriptors for e in tile_ends), "buffer descriptors", limits.descriptors, _SHALLOWER
    )
    if tile.kind == "memory":
        # Half of them serve the even channels and half the odd. Channels go to fifos in order.
        directions = [[end for end in tile_ends if end.outward == outward] for outward in (False, True)]
        for first, parity in enumerate(("even", "odd")):
            used = sum(end.descriptors for channels in directions for end in channels[first::2])
            what = f"buffer descriptors for its {parity} channels"
            _require(tile, used, what, limits.descriptors // 2, _SHALLOWER)

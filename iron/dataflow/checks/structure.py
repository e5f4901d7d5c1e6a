"""Is the image well formed? Its device, tiles, names, sizes, fifos and links."""

from collections import Counter

from iron.dataflow.checks.hardware import VECTOR_BYTES
from iron.dataflow.device import COLUMNS, CORES_PER_COLUMN, FIRST_CORE_ROW, Device, Tile
from iron.dataflow.model import Image, Kernel, KernelSource, Link, ObjectFifo
from iron.dataflow.query import calls, ends, kernel_sources, object_name
from iron.errors import DesignError

_RESERVED = ("main", "sequence")  # symbols that aiecc defines itself


def check_structure(image: Image) -> None:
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

from dataclasses import replace
from pathlib import Path

import pytest
from support.designs import (
    COPY,
    CORE,
    MEMORY,
    RTP,
    SHIM,
    X,
    Y,
    crowded,
    linked,
    one_core,
    with_command,
    with_image,
)
from support.patterns import SOURCE, gemm, gemv, stream

from iron.dataflow import (
    COLUMNS,
    Acquire,
    Buffer,
    Call,
    Device,
    Kernel,
    KernelSource,
    Link,
    Loop,
    Release,
    Tile,
    Worker,
    check,
)
from iron.dataflow.patterns.wiring import Grid, apply
from iron.errors import DesignError

BODY = apply(COPY, X, Y)
OTHER = Kernel("other", SOURCE)
TWO = linked()
SPLIT, JOIN = TWO.image.links


def with_fifo(**changes):
    return one_core(fifos=(replace(X, **changes), Y))


def calling(kernel, *arguments, **keywords):
    return one_core(body=(*BODY, Call(kernel, arguments)), **keywords)


def resized_whole(**changes):
    whole = replace(SPLIT.inputs[0], **changes)
    return with_image(TWO, fifos=(whole, *TWO.image.fifos[1:]), links=(Link((whole,), SPLIT.outputs), JOIN))


STRUCTURE = {
    "target must be one of npu1, npu2, not 'npu3'": one_core(device=Device("npu3", 1)),
    "num_aie_columns must be from 1 to 4 on npu1, not 5": one_core(device=Device("npu1", 5)),
    r"tile \(1, 0\) is outside the device": with_fifo(producer=Tile.shim(1)),
    r"tile \(0, 6\) is outside .* lower num_channels": stream(Grid("npu2", 1, 5)),
    r"core tile \(0, 2\) has 2 workers": one_core(workers=(Worker(CORE, BODY),) * 2),
    r"memory tile \(0, 1\) cannot run a worker": one_core(workers=(Worker(MEMORY, BODY),)),
    r"core tile \(0, 3\) has a fifo or a buffer but no worker": with_fifo(consumers=(CORE, Tile(0, 3))),
    "cannot hold buffer b": one_core(buffers=[Buffer("b", MEMORY, 64)]),
    "image has no worker": one_core(fifos=(), workers=()),
    "'x y' is not a plain identifier": with_fifo(name="x y"),
    "'é' is not a plain identifier": one_core(buffers=[Buffer("é", CORE, 64)]),
    "'A=B' is not a plain identifier": calling(Kernel("k", KernelSource(Path("k.cc"), (("A=B", 1),)))),
    "the name y is taken": with_fifo(name="y"),
    "the name copy is taken": calling(Kernel("copy", KernelSource(Path("k.cc")))),
    "the name main is taken": calling(Kernel("main", SOURCE)),
    "would build one object file": calling(Kernel("k", replace(SOURCE, path=Path("elsewhere/example.cc")))),
    "fifo x has 96 bytes, but must be a positive multiple of 64": with_fifo(nbytes=96),
    "buffer b has 32 bytes": one_core(buffers=[Buffer("b", CORE, 32)]),
    "the stack has 1,056 bytes": one_core(stack=1056),
    "depth 0": with_fifo(depth=0),
    "has no consumer": with_fifo(consumers=()),
    "names a consumer twice": with_fifo(consumers=(CORE, CORE)),
    "tiles of different kinds": with_fifo(producer=CORE),
    "only cores can share a fifo": with_fifo(consumers=(CORE, MEMORY)),
    "fifo f1 is in 0 links|fifo f1_0 is in 0 links": with_image(TWO, links=(SPLIT,)),
    "is in 2 links": with_image(TWO, links=(SPLIT, SPLIT, JOIN)),
    "must split one fifo, or join into one": with_image(TWO, links=(Link(JOIN.inputs, SPLIT.outputs),)),
    "fifo f0, which is not in the image": with_image(TWO, fifos=TWO.image.fifos[1:]),
    "must all meet on one memory tile": one_core(links=(Link((X,), (Y,)),)),
    "one shim fifo on one side": with_image(TWO, links=(Link(SPLIT.inputs, JOIN.outputs),)),
    "takes 192 bytes and gives 128": resized_whole(nbytes=192),
    "give them one depth": resized_whole(depth=3),
}

BODIES = {
    "fifo y is never released": one_core(body=BODY[:-1]),
    "fifo x is never released": one_core(body=(Loop(2, (Acquire(X),)), *BODY)),
    "fifo x is acquired while held": one_core(body=(Acquire(X), *BODY)),
    "fifo x is released but not held": one_core(body=(Acquire(X), Loop(2, (Release(X),)))),
    "kernel copy uses fifo x, which is not held": calling(COPY, X, Y),
    "fifo y is never acquired": one_core(body=apply(COPY, X)),
    "may acquire no input": one_core(fifos=(Y,)),
    "no such fifo as x": one_core(body=apply(COPY, replace(X, nbytes=128), Y)),
    "no such buffer as b": calling(OTHER, Buffer("b", CORE, 64)),
    "takes 7 arguments, but the limit is 6": calling(OTHER, *range(7)),
    "is given 2147483648": calling(OTHER, 1 << 31),
    "is given 0.5": calling(OTHER, 0.5),
    r"called on \(int32\), but elsewhere on \(64 bytes, 64 bytes\)": calling(COPY, 1),
    "count must be from 1 .* not -1": one_core(body=(Loop(-1, BODY),)),
    r"reads RTP rtp\[0\], which is not in the core's command": one_core(
        body=(*BODY, Loop(RTP, BODY)), buffers=[RTP.buffer]
    ),
    r"rtp\[16\] is outside its buffer": with_command([Loop(replace(RTP, index=16), BODY)]),
}

RESOURCES = {
    r"core tile \(0, 2\) needs 65,600 bytes of memory .* 65,536; lower tile_size": one_core(
        buffers=[Buffer("b", CORE, 65536 - 2048 - 256 + 64)]
    ),
    r"memory tile \(0, 1\) needs 614,400 bytes .* 524,288; lower tile_size or num_channels": crowded(30720),
    r"core tile .* needs 3 DMA input channels \(x, a, b\), but the limit is 2": one_core(
        fifos=(X, replace(X, name="a"), replace(X, name="b"), Y)
    ),
    "core tile .* needs 3 DMA output channels": stream(Grid("npu2", 1, 1), outputs=(64,) * 3),
    "memory tile .* needs 9 DMA output channels .* limit is 6; lower num_channels": linked(4, (64, 64)),
    "memory tile .* needs 7 DMA input channels": linked(3, outputs=(64, 64)),
    "core tile .* needs 17 buffer descriptors, but the limit is 16": with_fifo(depth=15),
    "memory tile .* needs 64 buffer descriptors, but the limit is 48": linked(4, depth=4),
    "needs 36 buffer descriptors for its even channels, but the limit is 24": linked(4, depth=3),
}


@pytest.mark.parametrize("message", [*STRUCTURE, *BODIES, *RESOURCES])
def test_a_broken_image_is_refused(message):
    with pytest.raises(DesignError, match=message):
        check((STRUCTURE | BODIES | RESOURCES)[message])


def test_a_shim_has_two_channels_each_way():
    tiles = [Tile.core(0, i) for i in range(3)]
    fifos = [replace(X, name=f"x{tile.row}", consumers=(tile,)) for tile in tiles]
    workers = tuple(Worker(fifo.consumers[0], apply(COPY, fifo)) for fifo in fifos)
    with pytest.raises(DesignError, match=r"shim tile \(0, 0\) needs 3 DMA output .* raise num_aie_columns"):
        check(one_core(fifos=fifos, workers=workers))


def test_four_fifos_a_column_can_leave_the_cores():
    """The real aiecc finds no routing for a fifth."""
    design = linked(4)
    worker, *others = design.image.workers
    fifth = replace(Y, name="fifth", producer=worker.tile)
    worker = replace(worker, body=(*worker.body, *apply(OTHER, fifth)))
    image = replace(design.image, fifos=(*design.image.fifos, fifth), workers=(worker, *others))
    with pytest.raises(DesignError, match="5 fifos leave the cores"):
        check(replace(design, image=image))


def test_designs_just_within_the_limits_pass():
    check(one_core(buffers=[Buffer("b", CORE, 65536 - 2048 - 256)]))
    check(with_fifo(depth=14))
    check(linked(4))
    check(crowded(26176))
    check(calling(OTHER, *range(6)))


def test_the_patterns_pass_on_every_grid():
    for target, columns in COLUMNS.items():
        for grid in (Grid(target, c, channels) for c in range(1, columns + 1) for channels in (1, 2, 3, 4)):
            for pattern in (gemv, gemm) if grid.channels > 2 else (gemv, gemm, stream):
                check(pattern(grid))


def test_a_refusal_is_not_remembered_as_a_pass():
    design = with_fifo(producer=SHIM, nbytes=96)
    for _ in range(2):
        with pytest.raises(DesignError, match="multiple of 64"):
            check(design)

"""A small unit that takes commands: each core folds runs of objects into one, by `scan` of patterns.cc."""

from functools import cache
from typing import NamedTuple

import numpy as np
from support.host_designs import OBJECT, WORDS, kernel

from iron.dataflow import Design, Image, Link, Loop, ObjectFifo, Rtp, Tile
from iron.dataflow.patterns.script import Script
from iron.dataflow.patterns.wiring import Wiring, apply, commanded
from iron.dataflow.query import command_words


class Folding(NamedTuple):
    image: Image
    columns: list


@cache
def folding(grid, batch=1):
    """Commands are split among a column's cores, and its data is broadcast to them from a deep fifo."""
    wiring, columns = Wiring(grid), []
    for column in range(grid.columns):
        tiles = tuple(Tile.core(column, i) for i in range(grid.channels))
        orders, y = wiring.split("orders", column, OBJECT), wiring.join("y", column, OBJECT)
        deep = ObjectFifo(f"x_{column}", Tile.shim(column), (Tile.memory(column),), batch * OBJECT, 6)
        x = ObjectFifo(f"x_{column}_all", Tile.memory(column), tiles, OBJECT, 6, core_depth=2)
        wiring.fifos += [deep, x]
        wiring.links.append(Link((deep,), (x,)))
        for i, tile in enumerate(tiles):
            command, state = (wiring.buffer(name, tile, OBJECT) for name in ("command", "state"))
            fold = (
                *apply(kernel("clear"), state),
                Loop(Rtp(command, 1), apply(kernel("scan"), x, state)),
                *apply(kernel("salt"), state, command, y.cores[i]),
            )
            wiring.workers.append(commanded(tile, orders.cores[i], command, (Loop(Rtp(command, 0), fold),)))
        columns.append((orders.shim, deep, y.shim))
    return Folding(wiring.image("folding"), columns)


def folds(grid, jobs, batch=1):
    """Column c does jobs[c] = (results, run), from the start of x. Arguments: x, y and the commands."""
    wired, script, start = folding(grid, batch), Script(), 0
    for (orders, x, y), (results, run) in zip(wired.columns, jobs, strict=False):
        script.receive(y, 1, start, results * y.nbytes)
        script.command(orders, *((results, run, core) for core in range(grid.channels)))
        script.send(x, 0, 0, results * run * OBJECT)
        start += results * y.nbytes
    return Design(wired.image, script.sequence(2))


def folded(x, channels, jobs):
    """What `folds` should give."""
    rows = []
    for results, run in jobs:
        for part in x.reshape(-1, WORDS)[: results * run].reshape(results, run, WORDS):
            state = np.zeros(WORDS, np.uint32)
            for each in part:
                state = 3 * state + each
            rows += [state + np.uint32(core) for core in range(channels)]
    return np.array(rows)


def commands_of(design):
    data = np.zeros(design.sequence.arguments[-1] // 4, np.int32)
    for offset, word in command_words(design).items():
        data[offset // 4] = word
    return data

"""The encoder, against streams that aiecc wrote."""

import json
import tarfile
from pathlib import Path

import pytest
from support import fake_firmware
from support.commanded import folds
from support.patterns import gemv

from iron.backends.npu.probe import probe
from iron.dataflow import Device, Tile, encode, instructions, to_mlir
from iron.dataflow.patterns.wiring import Grid
from iron.dataflow.query import Channel

with tarfile.open(Path(__file__).parents[1] / "data" / "instructions.tar.xz") as archive:
    FILES = {member.name: archive.extractfile(member).read() for member in archive}


@pytest.mark.parametrize("name", [name.removesuffix(".json") for name in FILES if name.endswith(".json")])
def test_the_bytes_are_aieccs(name):
    facts, steps = json.loads(FILES[f"{name}.json"]), []
    for step in facts["steps"]:
        if step["op"] == "rtp":  # We write none, but a transfer is queued by just such a write.
            buffer = facts["buffers"][step["buffer"]]
            tile, place = Tile(buffer["column"], buffer["row"]), buffer["address"] + 4 * step["index"]
            steps.append(instructions.write(tile, place, step["value"]))
            continue
        fifo = facts["fifos"][step["fifo"]]
        channel = Channel(fifo["column"], fifo["direction"] == "MM2S", fifo["channel"])
        if step["op"] == "wait":
            steps.append(instructions.sync(channel))
        else:
            where, shape = (step["bd"], step["argument"], step["offset"]), (step["sizes"], step["strides"])
            steps.append(instructions.transfer(facts["target"], channel, *where, shape, step["token"]))
    assert instructions.stream(Device(facts["target"], facts["columns"]), steps) == FILES[f"{name}.insts.bin"]


@pytest.mark.parametrize("device", ["npu1", "npu2"])
def test_the_words_use_the_channels_that_the_text_pins(device):
    grid = Grid(device, 2, 2)
    for design in (gemv(grid, 130), folds(grid, [(1, 2), (3, 4)]), probe(gemv(grid).image)):
        assert memoryview(encode(design)).cast("I").tolist() == fake_firmware.assemble(to_mlir(design))

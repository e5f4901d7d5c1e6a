"""The modelled time of one decoded token of Llama 3.2 1B in int4: the decoder's own program, on zeros."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from iron.bench.llm.steps import verdict
from iron.bench.llm.trials import DECODE, Trial
from iron.bench.targets import LLAMA, POSITIONS, RATES, Subject
from iron.formats import QuantizedWeight
from iron.formats.dtypes import BF16, F32
from iron.llm.config import Config
from iron.llm.decoder import Decoder
from iron.llm.packing import Packer
from iron.llm.rope import Rope
from iron.llm.state import State
from iron.llm.weights import LayerWeights, Projection
from iron.operators import DynamicInt8Matmul, Operator, WeightOnlyMatmul

MATMULS: tuple[type[Operator], ...] = (WeightOnlyMatmul, DynamicInt8Matmul)
_CONFIG = Config(
    family="llama",
    vocabulary=128256,
    hidden=2048,
    intermediate=8192,
    layers=16,
    heads=32,
    kv_heads=8,
    head_size=64,
    eps=1e-5,
    activation="silu",
    biases=frozenset(),
    qk_norm=False,
    sandwich_norms=False,
    embedding_scale=1,
    attention_scale=64**-0.5,
    tied_head=True,
    context=2 * POSITIONS,
    windows=(None,) * 16,
    ropes=(Rope((0.0,) * 32),) * 16,
)


@dataclass(frozen=True)
class Token:
    """After POSITIONS others. All but `blocks_seconds` include `lm_head`."""

    operator: str
    group_size: int
    target: str
    dram_bytes: int
    dispatches: int
    image_switches: int
    blocks_seconds: float
    seconds: float
    limit: str  # that of most of the time
    goal: float | None = None  # tokens/s
    verdict: str | None = None


def token(kind: type[Operator], group_size: int, target: str) -> Token:
    c, place = _CONFIG, dict[str, Any](backend="cpu", target=target)
    packer, norm = Packer(None, group_size, kind is WeightOnlyMatmul, **place), np.ones(c.hidden, F32)

    def zeros(n: int, k: int = c.hidden) -> Projection:
        groups = n, k // group_size
        arrays = np.zeros((n, k // 2), np.uint8), np.zeros(groups, BF16), np.full(groups, 8, np.uint8)
        return Projection(QuantizedWeight((n, k), "int4", *arrays, group_size), None)

    square, key_value, wide = zeros(c.hidden), zeros(c.kv_heads * c.head_size), zeros(c.intermediate)
    layer = LayerWeights(
        norm, square, key_value, key_value, square, norm, wide, wide, zeros(c.hidden, c.intermediate)
    )
    blocks, table = [packer.block(layer)] * c.layers, zeros(c.vocabulary).weight
    decoder = Decoder(c, blocks, norm, packer.head(table, None), "bf16", **place)
    ((program, inputs, _),) = State(decoder, table, c.context, "npu").passes([0], POSITIONS)
    cost, limits = program.cost(*inputs), defaultdict[str, float](float)
    for step in cost.steps:
        limits[step.limit] += step.seconds
    scheme, is_judged = f"int4/{group_size}", (kind, target) == (DynamicInt8Matmul, "npu2")
    goals = RATES.get(Subject(LLAMA, scheme, scheme), {}) if is_judged else {}
    goal = goals.get(Trial(DECODE, 1, POSITIONS).label)
    return Token(
        operator=kind.__name__,
        group_size=group_size,
        target=target,
        dram_bytes=cost.dram_bytes,
        dispatches=cost.dispatches,
        image_switches=cost.image_switches,
        blocks_seconds=cost.seconds - max(cost.steps, key=lambda step: step.dram_bytes).seconds,
        seconds=cost.seconds,
        limit=max(limits, key=limits.__getitem__),
        goal=goal,
        verdict=verdict(1 / cost.seconds, goal, cost.host_steps),
    )

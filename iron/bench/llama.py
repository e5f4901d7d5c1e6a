"""The modelled time of Llama 3.2 1B's linear layers, in int4, for one decoded token."""

from dataclasses import dataclass

from iron.bench.counts import extrapolate, sample_counts
from iron.bench.model import NPUS, estimate, image_switches
from iron.operators import DynamicInt8Matmul, Operator, WeightOnlyMatmul

MATMULS: tuple[type[Operator], ...] = (WeightOnlyMatmul, DynamicInt8Matmul)
_HIDDEN, _KEY_VALUE, _INTERMEDIATE, _VOCABULARY, _BLOCKS = 2048, 512, 8192, 128256, 16
# [N, K] of each dispatch in a block. Layers that read the same input are stacked, as in `iron.nn`.
_BLOCK = (
    (_HIDDEN + 2 * _KEY_VALUE, _HIDDEN),  # q, k and v
    (_HIDDEN, _HIDDEN),  # o
    (2 * _INTERMEDIATE, _HIDDEN),  # gate and up
    (_HIDDEN, _INTERMEDIATE),  # down
)
_HEAD = (_VOCABULARY, _HIDDEN)


@dataclass(frozen=True)
class Token:
    """All but `blocks_seconds` include `lm_head`."""

    operator: str
    group_size: int
    target: str
    dram_bytes: int
    dispatches: int
    image_switches: int
    blocks_seconds: float
    seconds: float
    limit: str


def token(kind: type[Operator], group_size: int, target: str) -> Token:
    op, npu = kind(backend="sim", target=target), NPUS[target]
    variant = {"group_size": group_size}
    *block, head = (op.designs(*op.example(shape, **variant)) for shape in (*_BLOCK, _HEAD))
    sample = sample_counts(op, variant)
    blocks = [extrapolate(sample, design) for layer in block for design in layer] * _BLOCKS
    runs = blocks + [extrapolate(sample, design) for design in head]
    whole, switches = estimate(runs, npu), image_switches(runs)
    return Token(
        operator=kind.__name__,
        group_size=group_size,
        target=target,
        dram_bytes=sum(run.dram_read + run.dram_written for run in runs),
        dispatches=len(runs),
        image_switches=switches,
        blocks_seconds=estimate(blocks, npu).seconds + image_switches(blocks) * npu.switch_seconds,
        seconds=whole.seconds + switches * npu.switch_seconds,
        limit=whole.limit,
    )

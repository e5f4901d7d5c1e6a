"""How tokens are cut into passes over the weights.

A *short* pass has up to 8 tokens. On the NPU it is one dispatch, and a token gets the same bits in any such
pass. A *block* has more, and runs on images of its own, which round in another way. On `cpu` the two agree.
A *narrow* block has one image for all its steps, and the bits of any other block.

Only one token's logits are wanted after a prompt, so its blocks skip the head. That token is *finished* by a
pass of its own over the last layer and the head.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from iron.formats.packing import round_up
from iron.llm.cache import PADDING
from iron.llm.config import Config
from iron.program.timing import NPUS

# "last" and "all" say whose logits are wanted. A "prompt" wants the last, and must not depend on its cuts.
Feed = Literal["last", "all", "prompt"]

# The most tokens in a block. The NPU may switch images twice a layer, and a processor's caches are small.
BLOCKS = {"npu": 1024, "sim": 1024, "cpu": 256}
# Each number of rows is traced once, so passes come in few sizes.
SHORT_ROWS = (1, 2, 4, 8)
MOST_SHORT = SHORT_ROWS[-1]
_SMALL_GRANULE, _LARGE_GRANULE = 16, PADDING
_STEPS_A_LAYER = 12
# A narrow block loses a second for so many multiply-adds of its matmuls, and of attention's scores.
_NARROW_RATES = {"npu1": (1.2e12, 6.9e10), "npu2": (13e12, 1.2e11)}


class PassSize(NamedTuple):
    tokens: int
    rows: int  # These are the tokens and their padding.
    has_logits: bool
    is_narrow: bool = False  # Attention makes do with a few cores, so that the block needs one image.
    is_finished: bool = False  # A pass for its last token follows.

    @property
    def is_block(self) -> bool:
        return self.rows > MOST_SHORT


def short_rows(tokens: int) -> int:
    return next(rows for rows in SHORT_ROWS if rows >= tokens)


def cut_passes(
    tokens: int,
    feed: Feed,
    config: Config,
    backend: str,
    target: str,
    tail: int = 0,
    position: int | None = None,
    shares_cores: bool = False,
    can_finish: bool = True,
) -> Iterator[PassSize]:
    """Plan the passes that append so many tokens. No block holds both the last `tail` and any before them.

    `position` is that of the first, or None if no block may be narrow. With `shares_cores`, every block has
    one image. Without `can_finish`, the last token goes alone through all layers.
    """
    if backend == "cpu" or feed == "all":
        few = MOST_SHORT
    elif feed == "prompt":
        few = 0 if can_finish else 1
    else:
        few = _worth_a_block(config, target, position, shares_cores, can_finish)
    while tokens:
        if tokens <= few:
            count = min(tokens, MOST_SHORT)
            yield PassSize(count, short_rows(count), has_logits=True)
        else:
            count = tokens - tail if tokens > tail else tokens
            # A processor pays for padding, so there a last token that would begin a granule goes alone.
            is_spare = backend == "cpu" and _block_rows(count - 1) < _block_rows(count)
            if count == tokens and feed != "all" and (is_spare or not can_finish):
                count -= 1
            count = min(count, BLOCKS[backend])
            rows, has_logits = _block_rows(count), feed == "all"
            is_narrow = (
                backend != "cpu"
                and not has_logits
                and _narrow_seconds(config, target, rows, position) < _wide_seconds(config, target)
            )
            yield PassSize(count, rows, has_logits, is_narrow, count == tokens and not has_logits)
        tokens -= count
        position = None if position is None else position + count


def _block_rows(tokens: int) -> int:
    return round_up(tokens, _SMALL_GRANULE if tokens <= _LARGE_GRANULE else _LARGE_GRANULE)


def _wide_seconds(config: Config, target: str) -> float:
    """Estimate what a block spends on switching images, twice a layer, if attention has all the cores."""
    npu = NPUS[target]
    return 2 * config.layers * (npu.switch_seconds + npu.dispatch_seconds)


def _narrow_seconds(config: Config, target: str, rows: int, position: int | None) -> float:
    """Estimate what a narrow block spends on two switches, and loses by sharing out the cores."""
    if position is None:
        return math.inf
    for_matmuls, for_attention = _NARROW_RATES[target]
    scores = config.heads * config.head_size * (position + rows / 2)
    lost = config.layers * rows * (_layer_weights(config) / for_matmuls + scores / for_attention)
    return 2 * NPUS[target].switch_seconds + lost


def _layer_weights(config: Config) -> int:
    attention = 2 * (config.heads + config.kv_heads) * config.head_size
    return config.hidden * (attention + 3 * config.intermediate)


def _worth_a_block(
    config: Config, target: str, position: int | None, shares_cores: bool, can_finish: bool
) -> int:
    """Estimate how many tokens the NPU feeds in short passes in the time of one block and its last token.

    A block reads the weights as a short pass does, and switches images. A lone token reads them too.
    """
    npu = NPUS[target]
    layer_seconds = _layer_weights(config) / npu.dram_bytes_per_second + _STEPS_A_LAYER * max(
        npu.step_seconds
    )
    pass_seconds = npu.dispatch_seconds + config.layers * layer_seconds
    switches_seconds = min(
        _wide_seconds(config, target), _narrow_seconds(config, target, _LARGE_GRANULE, position)
    )
    if shares_cores:
        switches_seconds = 2 * npu.switch_seconds
    reads = 1 if can_finish else 2
    return MOST_SHORT * (reads + int(switches_seconds / pass_seconds))

"""Every target for whole models. They hold for these models, in these formats, and for no others."""

from typing import Any, NamedTuple

from iron.bench.llm.trials import DECODE, PREFILL, Trial
from iron.checkpoints import Checkpoint
from iron.llm.config import Config

START_UP, PEAK_MEMORY = "Start-up", "Peak memory"
LLAMA, SMOL = "Llama 3.2 1B", "SmolLM2-135M"
POSITIONS = 1024  # at which the modelled targets hold

# By hidden size, MLP width, layers and vocabulary; and by GGUF's general.file_type.
_SHAPES = {(2048, 8192, 16, 128256): LLAMA, (576, 1536, 30, 49152): SMOL}
_FILE_TYPES = {2: "Q4_0", 7: "Q8_0", 15: "Q4_K_M"}


class Subject(NamedTuple):
    shapes: str | None
    weights: str | None
    head: str | None = None  # if it is quantized anew
    kv: str = "bf16"


def _label(kind: str, count: int = 0) -> str:
    return (Trial(kind, count) if kind == PREFILL else Trial(kind, 1, count)).label


_EACH = {_label(DECODE): 1.0, _label(PREFILL, 256): 1.0, _label(PREFILL, 2048): 1.0, START_UP: 4.0}
_EACH_1B = _EACH | {PEAK_MEMORY: 1.25}
# Ours on `cpu` over llama.cpp's: at least so many times its tokens/s, and at most its time and memory.
RATIOS = {
    Subject(LLAMA, "Q4_0"): _EACH_1B | {_label(DECODE): 1.1, _label(DECODE, 4096): 1.0},
    Subject(LLAMA, "Q4_K_M"): _EACH_1B,
    Subject(LLAMA, "Q8_0"): _EACH_1B,
    Subject(SMOL, "Q4_0"): _EACH,
}

_DECODING = {
    Subject(LLAMA, "int4/128", "int4/128"): 75,
    Subject(LLAMA, "Q4_0"): 64,
    Subject(LLAMA, "Q4_0", "int4/32"): 70,
    Subject(LLAMA, "Q4_0", "int4/128"): 70,
    Subject(LLAMA, "Q4_K_M"): 61,
}
# Tokens/s, modelled for npu2.
RATES = {
    each: {_label(DECODE, POSITIONS): rate, _label(PREFILL, POSITIONS): 2400}
    for each, rate in _DECODING.items()
}


def subject(checkpoint: Checkpoint, config: Config, options: dict[str, Any]) -> Subject:
    """`options` are the keywords of `iron.llm.load`."""
    quantize, head = (
        options[name] and f"{options[name]}/{options['group_size']}" for name in ("quantize", "head")
    )
    stored = _FILE_TYPES.get(checkpoint.config.get("general.file_type", -1)) if checkpoint.gguf else None
    shapes = _SHAPES.get((config.hidden, config.intermediate, config.layers, config.vocabulary))
    return Subject(shapes, quantize or stored, head, options["kv"])

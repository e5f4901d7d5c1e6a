"""The largest inputs that we take. Anything beyond is refused before memory is allocated."""

from iron.errors import IronValueError

MAX_ELEMENTS = 1 << 33  # Llama 3.1 405B's lm_head has 2^31
MAX_K = 1 << 20  # its down_proj has 53,248
MAX_K_INT8 = (1 << 17) - 1  # K * 128 * 128 must fit an int32
MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit; also for JSON configs and shard indexes


def check_limit(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise IronValueError(f"{what} is {value:,}, but the most we take is {limit:,}")

"""What the decoder and the text around it both say of tokens. It needs no tokenizer."""

import operator
from collections.abc import Iterable

from iron.checkpoints.files import brief
from iron.errors import ContextError, IronTypeError, IronValueError


def as_ids(ids: Iterable[int]) -> list[int]:
    try:
        tokens = [operator.index(token) for token in ids]
    except TypeError:
        raise IronTypeError(f"tokens must be a flat list of integers, but are {brief(ids)}") from None
    if outside := [token for token in tokens if not 0 <= token < 1 << 32]:
        raise IronValueError(f"{outside[0]} is not a token")
    return tokens


def context_error(what: str, context: int) -> ContextError:
    return ContextError(
        f"{what}, but the context holds {context} tokens, prompt and answer together; shorten the text, or "
        "raise --context (context= in Python) if the model allows more"
    )

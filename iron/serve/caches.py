"""The KV caches of many conversations, within a budget of memory.

`cached_tokens`, and the time that an answer takes, show how much of a prompt was in a cache. So callers who
name themselves share nothing, and the others can learn only whether a whole message or block was there.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from iron.llm.protocols import DecoderState, shared_length

BLOCK = 128  # Within a message, a cache is reused in multiples of so many tokens.
_MOST_CACHES = 256  # Each request is compared with every cache of its caller.


@dataclass(eq=False)
class _KeptState:
    caller: Sequence[str]
    state: DecoderState
    prompt_length: int = 0  # The state holds a prompt of this length, and then its answer.
    last_turn: int = 0  # The turn that the prompt opens for its answer begins here.
    root: int = 0  # A prompt that has this much of it goes on with the same conversation.
    has_history: bool = False  # It is more than a single request.


class CachePool:
    """Only the model's thread may use it. Each of the `markers` is a token that ends or begins a message."""

    def __init__(self, new_state: Callable[[], DecoderState], budget: int, markers: Collection[int]) -> None:
        self._new_state, self._budget, self._markers = new_state, budget, markers
        self._caches: list[_KeptState] = []  # The least recently used comes first.
        # The latest cache is kept until the next request, even if it is beyond the budget.
        self._spare: _KeptState | None = None

    @contextmanager
    def lend(
        self, caller: Sequence[str], prompt: list[int], is_chat: bool, has_history: bool
    ) -> Iterator[DecoderState]:
        """Give the state on which to answer a prompt. It holds as much of that as may be reused."""
        cache = self._take(caller, prompt, self._last_marker(prompt) if is_chat else len(prompt))
        cache.has_history |= has_history
        try:
            yield cache.state
        finally:
            self._keep(cache)

    def _take(self, caller: Sequence[str], prompt: list[int], last_turn: int) -> _KeptState:
        own = [cache for cache in (self._spare, *reversed(self._caches)) if cache and cache.caller == caller]
        lengths = {cache: self._reusable(cache, prompt) for cache in own}
        best = max(own, key=lambda cache: (lengths[cache], lengths[cache] >= cache.root), default=None)
        self._spare = None
        if best is None or lengths[best] == 0:
            cache = _KeptState(caller, self._new_state(), root=last_turn)
        elif lengths[best] < best.root:
            cache = _KeptState(caller, best.state.copy(lengths[best]), root=last_turn)
        else:
            cache = best
            self._caches = [each for each in self._caches if each is not cache]
            # The next request may take back this one's turn, as after a request for a title. But if this one
            # has just done that, two conversations may be taking turns, and the next gets a cache of its own.
            cache.root = cache.last_turn if lengths[cache] >= cache.last_turn else last_turn
            cache.has_history |= len(prompt) > cache.prompt_length
            cache.state.truncate(lengths[cache])
        cache.prompt_length, cache.last_turn = len(prompt), last_turn
        return cache

    def _reusable(self, cache: _KeptState, prompt: list[int]) -> int:
        """Count the tokens that the prompt shares with a cache, down to a whole message or block."""
        shared = shared_length(cache.state.ids, prompt)
        if shared == len(cache.state.ids):
            return shared
        whole_prompt = cache.prompt_length if shared >= cache.prompt_length else 0
        return max(whole_prompt, self._last_marker(prompt[:shared]), shared - shared % BLOCK)

    def _last_marker(self, tokens: list[int]) -> int:
        """Count the tokens up to and with the last marker."""
        ends = range(len(tokens), 0, -1)
        return next((end for end in ends if tokens[end - 1] in self._markers), 0)

    def _keep(self, cache: _KeptState) -> None:
        """Keep a cache if it fits. A single request, such as for a title, pushes out nobody."""
        room = self._budget - cache.state.nbytes

        def fits() -> bool:
            used = sum(each.state.nbytes for each in self._caches)
            return used <= room and len(self._caches) < _MOST_CACHES

        while cache.has_history and room >= 0 and not fits():
            # Single requests go first, or else the room that they took would cost a conversation its place.
            self._caches.remove(min(self._caches, key=lambda each: each.has_history))
        if fits():
            self._caches.append(cache)
        else:
            self._spare = cache

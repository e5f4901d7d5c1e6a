"""The tokens that an engine is fed, and which of them are timed.

llama.cpp's process imports this module too, so it imports nothing heavy that would count as its memory.
"""

import random
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from iron.errors import IronError
from iron.linux import process_bytes

OURS, PEER = "iron", "llama.cpp"
PREFILL, DECODE = "prefill", "decode"
_COMPARED_LOGITS = 1024


class Feedable(Protocol):
    def feed(self, ids: Sequence[int]) -> np.ndarray: ...

    def truncate(self, length: int) -> None: ...


@dataclass(frozen=True)
class Scenario:
    """Prefill feeds its tokens at once, and decode feeds them one at a time."""

    kind: str
    tokens: int
    depth: int = 0  # The context holds this many tokens already.

    @property
    def label(self) -> str:
        if self.kind == PREFILL:
            return f"Prefill of {self.tokens} tokens"
        return f"Decode after {self.depth} tokens" if self.depth else "Decode"

    @property
    def context(self) -> int:
        return self.depth + self.tokens


class Feeder:
    """Runs one scenario on an engine, with random tokens that are the same for every engine."""

    def __init__(self, engine: Feedable, scenario: Scenario, vocabulary: int, block: int) -> None:
        """Fill the context and warm up. Our engine reads a prompt `block` tokens at a time."""
        self._engine, self._depth = engine, scenario.depth
        ids = random.Random(0).choices(range(vocabulary), k=scenario.context)
        timed = ids[scenario.depth :]
        self._calls = [timed] if scenario.kind == PREFILL else [[token] for token in timed]
        engine.truncate(0)
        if scenario.depth:
            engine.feed(ids[: scenario.depth])
        # One whole block and the last one run all the code that the whole prompt does.
        last_block = len(timed) % block or block
        engine.feed(self._calls[0][: block + last_block])

    def rewind(self) -> None:
        self._engine.truncate(self._depth)

    def run(self) -> np.ndarray:
        """Feed the timed tokens, and return the last logits."""
        for ids in self._calls:
            logits = self._engine.feed(ids)
        return logits


class Lap(NamedTuple):
    seconds: float
    logits: np.ndarray  # These are the first few of the last token's.


class MemoryUse(NamedTuple):
    peak_bytes: int
    anonymous_bytes: int  # These are resident now, and no file backs them.


class Contestant:
    """One engine, as the job of a `ChildProcess`: `child("run")` calls its method `run`."""

    _engine: Feedable

    def __call__(self, method: str, *arguments: Any) -> Any:
        return getattr(self, method)(*arguments)

    def load(self, name: str, path: str, context: int, threads: int, options: dict[str, Any]) -> Any:
        """Load the model, and return what the engine says of itself."""
        if name == PEER:
            import llama_cpp

            from iron.bench.llm.llama_cpp_engine import LlamaCpp, features

            self._engine = LlamaCpp(path, context, threads)
            return {"version": llama_cpp.__version__, "features": features()}
        import iron.llm
        from iron.backends.host import set_num_threads

        set_num_threads(threads)
        self._model = iron.llm.load(path, context=context, **options)
        with suppress(IronError):  # llama.cpp holds its tokenizer too, but a model need not have one.
            self._model.encode("a")
        self._engine = self._model.new_state()
        return {"version": iron.__version__, "backend": self._model.backend}

    def prepare(self, scenario: Scenario, vocabulary: int, block: int) -> None:
        self._feeder = Feeder(self._engine, scenario, vocabulary, block)

    def run(self) -> Lap:
        self._feeder.rewind()
        start = time.perf_counter()
        logits = self._feeder.run()
        return Lap(time.perf_counter() - start, logits[:_COMPARED_LOGITS])

    def memory(self) -> MemoryUse:
        # getrusage's peak would start from that of the parent process.
        return MemoryUse(process_bytes("VmHWM"), process_bytes("RssAnon"))

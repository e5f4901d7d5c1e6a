"""An engine in a process of its own, whose memory and threads are then its alone.

Each line of standard input calls a method of `Session`, and a line of standard output answers, in JSON.
"""

import json
import re
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from iron.bench.llm import OURS
from iron.bench.llm.trials import Engine, Feeder, Trial
from iron.errors import IronError

_COMPARED = 1024  # logits


class Session:
    _engine: Engine

    def load(self, engine: str, path: str, context: int, threads: int, options: dict[str, Any]) -> Any:
        """Returns what the engine says of itself."""
        if engine != OURS:
            import llama_cpp

            from iron.bench.llm.llama_cpp_engine import LlamaCpp, features

            self._engine = LlamaCpp(path, context, threads)
            return {"version": llama_cpp.__version__, "features": features()}
        import iron.llm
        from iron.backends.host import set_num_threads

        set_num_threads(threads)
        self._model = iron.llm.load(path, context=context, **options)
        with suppress(IronError):  # llama.cpp holds its tokenizer too; but a model need not have one
            self._model.encode("a")
        self._engine = self._model.new_state()
        return {"version": iron.__version__, "backend": self._model.backend}

    def prepare(self, trial: dict[str, Any], vocabulary: int, block: int) -> None:
        self._feeder = Feeder(self._engine, Trial(**trial), vocabulary, block)

    def run(self) -> tuple[float, list[float]]:
        """The seconds, and some of the last logits."""
        self._feeder.rewind()
        start = time.perf_counter()
        logits = self._feeder.run()
        return time.perf_counter() - start, logits[:_COMPARED].tolist()

    def memory(self) -> tuple[int, int]:
        """The peak of resident bytes, and those now resident that no file backs."""
        # getrusage's peak would start from that of the parent process.
        sizes = dict(re.findall(r"^(\w+):\s*(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE))
        return int(sizes["VmHWM"]) << 10, int(sizes["RssAnon"]) << 10


def main() -> None:
    session = Session()
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            answer = {"result": getattr(session, method)(*arguments)}
        except IronError as error:
            answer = {"error": str(error)}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()

"""Any build of llama.cpp's `llama-bench`, or of a fork's, as a further peer."""

import json
import shlex
import subprocess
from collections.abc import Sequence

from iron.bench.child import describe_exit
from iron.bench.llm.scenarios import PREFILL, Scenario
from iron.errors import IronError


class LlamaBench:
    """`command` is the program and any options of its own. It loads the model and warms up for each round."""

    def __init__(self, command: Sequence[str], path: str, threads: int) -> None:
        self.command = shlex.join(command)
        self._words = [*command, "-m", path, "-t", str(threads), "-ngl", "0", "-r", "1", "-o", "json"]

    def tokens_per_second(self, scenario: Scenario) -> float:
        prompt, answer = (scenario.tokens, 0) if scenario.kind == PREFILL else (0, scenario.tokens)
        depth = ["-d", str(scenario.depth)] if scenario.depth else []  # Not every fork has this option.
        words = [*self._words, "-p", str(prompt), "-n", str(answer), *depth]
        try:
            done = subprocess.run(
                words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
            )
        except OSError as error:
            raise IronError(f"it cannot be run: {error.strerror}") from error
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            raise IronError(f"it failed ({describe_exit(done.returncode)}). {last_line}")
        try:
            (result,) = json.loads(
                done.stdout[done.stdout.index("[\n") :]
            )  # A fork may first print a banner.
            return float(result["avg_ts"])
        except (ValueError, KeyError, TypeError) as error:
            raise IronError("it did not print one result as llama-bench does") from error

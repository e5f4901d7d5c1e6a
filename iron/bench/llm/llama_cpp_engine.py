"""llama.cpp through its C API, set up as its own llama-bench sets it up.

As a command, it prints the token that follows a prompt. It imports nothing heavy of ours, which would count
against llama.cpp's time and memory.
"""

import ctypes
import logging
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import llama_cpp as api
import numpy as np

from iron.errors import IronError

_POOL_SETTINGS_BYTES = 4096  # more than struct ggml_threadpool_params has


class LlamaCpp:
    """A model and one sequence, with the methods of `iron.llm.State`. It lasts as long as the process."""

    def __init__(self, path: str, context: int, threads: int) -> None:
        logging.getLogger("llama-cpp-python").setLevel(logging.ERROR)
        api.llama_backend_init()
        loading = api.llama_model_default_params()
        loading.n_gpu_layers = 0
        if not (model := api.llama_model_load_from_file(os.fsencode(path), loading)):
            raise IronError(f"it cannot load {path}")
        settings = api.llama_context_default_params()  # with flash attention where it can, and an f16 cache
        settings.n_ctx, settings.swa_full = context, False
        settings.n_threads = settings.n_threads_batch = threads
        if not (handle := api.llama_init_from_model(model, settings)):
            raise IronError(f"it cannot make a context of {context} tokens")
        self._context, self._vocab = handle, api.llama_model_get_vocab(model)
        self._vocabulary, self._batch = api.llama_vocab_n_tokens(self._vocab), api.llama_n_batch(handle)
        _keep_threads(handle, threads)

    def feed(self, ids: Sequence[int]) -> np.ndarray:
        """Return the logits after the last token, which are valid until the next call."""
        for start in range(0, len(ids), self._batch):
            self._decode(ids[start : start + self._batch])
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self._context, -1), (self._vocabulary,))

    def feed_all(self, ids: Sequence[int]) -> np.ndarray:
        """Return the logits after each token."""
        parts = []
        for start in range(0, len(ids), self._batch):
            tokens = ids[start : start + self._batch]
            self._decode(tokens, every_row=True)
            logits = api.llama_get_logits(self._context)
            parts.append(np.ctypeslib.as_array(logits, (len(tokens), self._vocabulary)).copy())
        return np.concatenate(parts)

    def truncate(self, length: int) -> None:
        if not api.llama_memory_seq_rm(api.llama_get_memory(self._context), 0, length, -1):
            raise IronError(f"it cannot go back to {length} tokens")

    def next_piece(self, prompt: str) -> bytes:
        """Return the text of the likeliest token after the prompt."""
        text, piece = prompt.encode(), ctypes.create_string_buffer(1024)
        tokens = (api.llama_token * (len(text) + 8))()
        count = api.llama_tokenize(self._vocab, text, len(text), tokens, len(tokens), True, True)
        token = int(self.feed(tokens[:count]).argmax())
        size = api.llama_token_to_piece(self._vocab, token, piece, len(piece), 0, True)
        return piece.raw[:size]

    def _decode(self, ids: Sequence[int], every_row: bool = False) -> None:
        tokens = (api.llama_token * len(ids))(*ids)  # the batch only points to them
        batch = api.llama_batch_get_one(tokens, len(ids))
        if every_row:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := api.llama_decode(self._context, batch):
            raise IronError(f"llama_decode returned {status}")


def features() -> list[str]:
    """List what the build was compiled with, such as AVX2."""
    return re.findall(r"(\w+) = 1\b", api.llama_print_system_info().decode())


def _keep_threads(context: object, threads: int) -> None:
    """Without a pool, a build that lacks OpenMP starts new threads for each token."""
    library = ctypes.CDLL(str(Path(api.__file__).parent / "lib" / "libllama.so"))
    settings = ctypes.create_string_buffer(_POOL_SETTINGS_BYTES)
    library.ggml_threadpool_params_init(settings, threads)
    library.ggml_threadpool_new.restype = ctypes.c_void_p
    library.llama_attach_threadpool.argtypes = (ctypes.c_void_p,) * 3
    library.llama_attach_threadpool(context, library.ggml_threadpool_new(settings), None)


if __name__ == "__main__":
    file, count, words = sys.argv[1:]
    print(LlamaCpp(file, 256, int(count)).next_piece(words).decode(errors="replace"), flush=True)

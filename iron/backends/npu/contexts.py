"""Hardware contexts, one for each loaded xclbin, and the instruction buffers that belong to them."""

import hashlib
import tempfile
from collections import OrderedDict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from iron.backends.npu.memory import SharedBuffer

DRIVER_CONTEXTS = {"npu1": 6, "npu2": 16}  # for all processes together
INSTRUCTION_BYTES = 16 << 20  # a quarter of the driver's heap, which holds the images too

_HEAP_STEP = 32 << 10
_KERNEL = "MLIR_AIE"
_INSTRUCTIONS_ARGUMENT = 1


@dataclass(frozen=True)
class Binary:
    """An xclbin. We keep its bytes, so what passed the trial is what runs."""

    digest: str
    data: bytes = field(compare=False, repr=False)

    @classmethod
    def read(cls, path: Path) -> "Binary":
        data = path.read_bytes()
        return cls(hashlib.sha256(data).hexdigest(), data)


class _Context:
    def __init__(self, pyxrt: Any, device: Any, uuid: Any) -> None:
        self.handle = pyxrt.hw_context(device, uuid)
        try:
            self.kernel = pyxrt.kernel(self.handle, _KERNEL)
        except BaseException:
            self.handle = None
            raise

    def close(self) -> None:
        """XRT has no close call: an object goes with its last reference, and the kernel must go first."""
        self.kernel = None
        self.handle = None


class _Instructions:
    def __init__(self, buffer: SharedBuffer, words: np.ndarray) -> None:
        self.buffer, self._words = buffer, words.copy()
        buffer.write(0, words.view(np.uint8))

    def update(self, words: np.ndarray) -> None:
        changed = (words != self._words).tobytes()
        if (first := changed.find(1)) >= 0:
            last = changed.rfind(1)
            self.buffer.write(words.itemsize * first, words[first : last + 1].view(np.uint8))
            self._words[first : last + 1] = words[first : last + 1]


class Contexts:
    """Keeps contexts and instruction buffers, and drops the least recently used when there are too many."""

    def __init__(self, pyxrt: Any, device: Any, target: str) -> None:
        self._pyxrt, self._device, self._target = pyxrt, device, target
        self._registered: dict[Binary, Any] = {}
        self._contexts: OrderedDict[Binary, _Context] = OrderedDict()
        self._streams: OrderedDict[tuple[Binary, object], _Instructions] = OrderedDict()

    def load(self, xclbin: Binary) -> None:
        if xclbin in self._contexts:
            self._contexts.move_to_end(xclbin)
            return
        if len(self._contexts) >= DRIVER_CONTEXTS[self._target] - 1:  # one is left for other programs
            if self._target == "npu1":
                self.close()  # there, dropping a single context breaks the next dispatch
            else:
                self._drop(next(iter(self._contexts)))
        self._contexts[xclbin] = _Context(self._pyxrt, self._device, self._register(xclbin).get_uuid())

    def kernel(self, xclbin: Binary) -> Any:
        return self._contexts[xclbin].kernel

    def instructions(self, xclbin: Binary, stream: object, words: np.ndarray) -> SharedBuffer:
        """Each stream has a buffer of its own, to which only the words that changed are sent."""
        key = xclbin, stream
        if key in self._streams:
            self._streams.move_to_end(key)
            self._streams[key].update(words)
            return self._streams[key].buffer
        nbytes = -(-words.nbytes // _HEAP_STEP) * _HEAP_STEP
        held = sum(each.buffer.nbytes for each in self._streams.values())
        while self._streams and nbytes + held > INSTRUCTION_BYTES:
            oldest = self._streams.popitem(last=False)[1].buffer
            held -= oldest.nbytes
            oldest.close()
        group = self.kernel(xclbin).group_id(_INSTRUCTIONS_ARGUMENT)
        buffer = SharedBuffer(self._pyxrt, self._device, nbytes, self._pyxrt.bo.cacheable, group)
        self._streams[key] = _Instructions(buffer, words)
        return buffer

    def close(self) -> None:
        for xclbin in list(self._contexts):
            self._drop(xclbin)

    def _drop(self, xclbin: Binary) -> None:
        for key in [key for key in self._streams if key[0] == xclbin]:
            self._streams.pop(key).buffer.close()
        self._contexts.pop(xclbin).close()

    def _register(self, xclbin: Binary) -> Any:
        if xclbin not in self._registered:
            # pyxrt reads only files, and the cache's copy may have been cleared since.
            with tempfile.NamedTemporaryFile(suffix=".xclbin") as file:
                file.write(xclbin.data)
                file.flush()
                loaded = self._pyxrt.xclbin(file.name)
            self._device.register_xclbin(loaded)
            self._registered[xclbin] = loaded
        return self._registered[xclbin]

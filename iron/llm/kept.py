"""Packed weights that are kept in the cache, so that the next load only maps them."""

import hashlib
import io
import pickle
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from iron.backends.cache.mapped import MappedEntry
from iron.checkpoints import Checkpoint
from iron.operators import Operator

_T = TypeVar("_T")

# The code that decides the bytes of a packed weight, and the classes that hold them.
_PACKAGE = Path(__file__).parents[1]
_PACKING_CODE = (
    *("checkpoints/**/*.py", "formats/*.py", "llm/packing.py", "llm/weights.py"),
    *("operators/common/weights.py", "operators/*matmul/*.py", "operators/experts/*.py"),
)


class KeptWeights:
    """This is one model's entry. `options` also decide its bytes, and `place` is where it runs."""

    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any], place: Mapping[str, Any]) -> None:
        self._place = place
        chosen = "".join(f", {name}={value}" for name, value in options.items() if value)
        self._entry = MappedEntry(
            [checkpoint.identity(), dict(options), _layout()], f"{checkpoint.path.name}{chosen}"
        )
        self.finish, self.close = self._entry.finish, self._entry.close

    def get(self, description: str, make: Callable[[], _T]) -> _T:
        """Return what `make` does, from the cache if it is there. Its arrays then lie in the mapped file."""
        name = hashlib.sha256(description.encode(errors="backslashreplace")).hexdigest()
        buffers = self._entry.find(name)
        if buffers is None:
            made = make()
            buffers = self._entry.keep(name, _taken_apart(made))
            if buffers is None:
                return made
        # The cache holds the kernels that we load too, so it is trusted as the package is.
        loader = _Loader(io.BytesIO(buffers[0]), buffers=buffers[1:])
        loader.place = self._place
        loaded: _T = loader.load()
        return loaded


class _Dumper(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        """An operator is kept without its back end and target, so that one entry serves them all."""
        return (type(value), value._options()) if isinstance(value, Operator) else None


class _Loader(pickle.Unpickler):
    place: Mapping[str, Any]

    def persistent_load(self, key: Any) -> Any:
        kind, options = key
        return kind(**options, **self.place)


def _taken_apart(value: object) -> list[memoryview]:
    """Return a pickle, and then the bytes of each of its arrays."""
    stream, arrays = io.BytesIO(), list[pickle.PickleBuffer]()
    _Dumper(stream, protocol=5, buffer_callback=arrays.append).dump(value)
    return [stream.getbuffer(), *(each.raw() for each in arrays)]


@cache
def _layout() -> str:
    files = sorted(path for pattern in _PACKING_CODE for path in _PACKAGE.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()

"""Tuples, lists and dicts of arguments or results, as their leaves and their structure."""

from collections.abc import Iterator
from typing import Any


def flatten(tree: Any, leaves: list[Any], names: list[str] | None = None, name: str = "") -> Any:
    """Adds to `leaves`, and to `names` what an error would call each. Returns the structure."""
    kind = type(tree)
    if kind is dict or kind is list or kind is tuple or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        items = tree.items() if kind is dict else enumerate(tree)
        if names is None:
            return kind, tuple([(key, flatten(value, leaves)) for key, value in items])
        return kind, tuple((key, flatten(value, leaves, names, f"{name}[{key!r}]")) for key, value in items)
    leaves.append(tree)
    if names is not None:
        names.append(name)
    return None


def unflatten(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind, items = structure
    values = [unflatten(inner, leaves) for _, inner in items]
    if kind is dict:
        return {key: value for (key, _), value in zip(items, values, strict=True)}
    return getattr(kind, "_make", kind)(values)

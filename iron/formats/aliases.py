"""The modules of iron.checkpoints, under the names that they also have in iron.formats."""

import importlib
import sys


def alias(module: str, *children: str) -> None:
    for name in (module, *(f"{module}.{child}" for child in children)):
        sys.modules[name] = importlib.import_module(name.replace("iron.formats", "iron.checkpoints"))

"""The optional packages of the `torch` extra."""

import importlib

from iron.errors import MissingDependencyError


def require(feature: str, *packages: str) -> None:
    """Imports `packages`, or says how to install them for `feature`."""
    for package in packages:
        try:
            importlib.import_module(package)
        except ImportError as error:
            raise MissingDependencyError(
                f"{feature} needs {package}, which cannot be imported ({error}). "
                f"Run `pip install {' '.join(each.removeprefix('google.') for each in packages)}`, "
                'or install the whole extra from the iron-quant checkout: pip install ".[torch]"'
            ) from error

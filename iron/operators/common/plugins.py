"""Operators of other packages, which name their classes in the entry point group `iron.operators`."""

import warnings

from iron.errors import IronWarning
from iron.operators.common.base import Operator

GROUP = "iron.operators"


def add_installed(registry: dict[str, type[Operator]]) -> None:
    """One that is broken is left out with a warning, so that it does not take the others with it."""
    from importlib.metadata import entry_points  # slow to import

    for point in entry_points(group=GROUP):
        try:
            operator = point.load()
            if not (isinstance(operator, type) and issubclass(operator, Operator)):
                raise TypeError("it is no subclass of iron.operators.Operator")
            if registry.setdefault(operator.name, operator) is not operator:
                raise ValueError(f"another operator has the name {operator.name!r}")
        except Exception as error:
            message = f"the operator {point.value} is left out: {type(error).__name__}: {error}"
            warnings.warn(message, IronWarning, stacklevel=2)
